"""The agent's state in a rank: its identity, its journal, and the channels that it calls on.

A channel is a sequence of calls that all its members must make in the same order: a group's
collectives, the messages from one rank to another, or the calls that create groups. A site is the
place in the code from which a call was made, together with the thread that made it.
"""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident
from zlib import crc32

from . import backward, callers, exits, identity, layout, places, timeouts
from .frameworks import FRAMEWORKS
from .identity import RankIdentity
from .journal import Journal
from .layout import encode, runs
from .safety import attempt, module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Protocol

    from .endpoint import StackEndpoint
    from .progress import ProgressTracker

    class CallPoller(Protocol):
        """Reads a framework's own call counts, where its collectives are not hooked."""

        def poll(self, rank: RankAgent) -> None: ...
        def anchors(self) -> list[tuple[int, str, str, int]]: ...

    class CallReader(Protocol):
        """Reads the calls that a `CallPoller` has only counted."""

        def backward_begins(self, caller: FrameType) -> None: ...
        def is_in_wait(self, innermost: FrameType | None, flags: set[str]) -> bool: ...
        def sample(self, in_wait: bool) -> dict[str, object]: ...


_MAX_VERSION = 40
_USER, _LIBRARY, _SKIPPED = "user", "library", "passed over"
# These files only pass a call on, so they are never part of a site.
PLUMBING = (
    *(path for row in FRAMEWORKS for path in row.collective_paths + row.plumbing_paths),
    places.AGENT_DIR,
)


class RankAgent:
    """Records a rank's identity, rendezvous, channels and sites in its journal.

    `launched` is the identity that the launcher gave, if any. `identity` starts out the same, and
    is corrected by each rendezvous.
    """

    def __init__(
        self,
        run_dir: str,
        tracker: ProgressTracker,
        endpoint: StackEndpoint,
        launched: RankIdentity | None,
    ) -> None:
        self.run_dir = run_dir
        self.tracker = tracker
        self.endpoint = endpoint
        self.launched = launched
        self.identity = launched
        # The address and the rank that were passed to init_process_group.
        self.asked: tuple[str, int] | None = None
        self.inits: dict[str, int] = {}  # Completed rendezvous, by `RankIdentity.key`.
        self.gpu: str | None = None  # The GPU's UUID, or "" if torch does not provide it.
        self.poller: CallPoller | None = None
        self.recorded: CallReader | None = None  # It is set along with the poller.
        self.unhooked: list[str] = []  # The ops of which some calls have been left to the poller.
        # The hook's share of the time, and why it stays, if that is more than its budget.
        self.over_budget: tuple[float, str] | None = None
        self.code = places.current_code_map()
        self._parent = identity.parent()
        self._channels: dict[str, int] = {}
        self._timeouts: dict[str, float | None] = {}  # The latest of each channel.
        self._of_group: dict[str, list[int]] = {}  # Channels, by their group's name.
        self._groups: dict[int, list[int]] = {}  # The members of each timed channel.
        self._peers: set[int] = set()  # The ranks that this one sends to or receives from.
        self._sites: dict[tuple[object, ...], int] = {}
        self._named_sites = 0  # Those of other threads than the main one.
        self.on_tick: Callable[[], None] | None = None  # It runs before each sample.
        self._site_code: list[object] = []
        self._roles: dict[str, str] = {}  # Keyed by file.
        name = f"{os.getpid()}-{time.monotonic_ns()}.journal"
        self.journal = Journal(f"{run_dir}/{name}", self._identity_record())
        tracker.attach(self.journal)
        self.failed_calls = timeouts.FailedCalls(self.journal, tracker)
        self.exits = exits.ExitRecorder(
            self.journal,
            tracker,
            endpoint.main_thread,
            lambda file: self.code.is_user(file),
            self.publish,
            self.count_calls,
        )

    @property
    def epoch(self) -> int:
        """The number of default groups that this rank has created with its current peers."""
        return self.inits.get(self.identity.key, 0) if self.identity else 0

    def _identity_record(self) -> dict[str, object]:
        own = self.identity
        return {
            "pid": os.getpid(),
            "parent": self._parent,
            "key": own.key if own else None,
            "rank": own.rank if own else 0,
            "size": own.size if own else 1,
            "variable": own.variable if own else None,
            "asked": self.asked,
            "epoch": self.epoch,
            "gpu": self.gpu or None,
            "recovers": _recovers(),
            "on_call": layout.RAY_DRIVER_VARIABLE in os.environ,
            "user": self.code.user,
            "library": self.code.library,
            "frameworks": _imported_frameworks(),
            "versions": _versions(),
            "unhooked": self.unhooked,
            "over_budget": self.over_budget,
        }

    def publish(self) -> None:
        """Rewrite the rank's identity and NCCL variables in the journal."""
        code = places.current_code_map()
        if (code.user, code.library) != (self.code.user, self.code.library):
            self.code, self._roles = code, {}
        self.journal.put(layout.IDENTITY_SLOT, self._identity_record())
        # A script may set these variables itself, and /proc does not show that.
        self.journal.put(layout.VARIABLES_SLOT, identity.nccl_variables(os.environ))

    def count_calls(self) -> None:
        """Bring the journal's counts up to date, if some calls are not hooked."""
        if self.poller is not None:
            self.poller.poll(self)

    def finish(self) -> None:
        """Record the ending and stop the agent's thread, as the interpreter exits."""
        attempt(self.exits.script_over)
        attempt(self.count_calls)
        self.failed_calls.check(ended_well=not self.exits.status)
        self.journal.restore_file()
        self.endpoint.listen(None, 1.0)
        if self.epoch and not self.tracker.counters[layout.CLOSED]:
            exits.let_backends_finish()

    def begin_rendezvous(self, key: str, number: int, size: int, timeout_s: float | None) -> int:
        """Record the start of a rendezvous as a call that can hang, and return its channel."""
        self.asked = (key, number)
        if self.launched is not None and self.launched.size == size:
            # Keep the launcher's identity until the rendezvous succeeds. The rank then stays in one
            # world with a peer that never gets this far, uses another address or claims a duplicate
            # rank.
            key, number = self.launched.key, self.launched.rank
        self.identity = RankIdentity(key, number, size)
        self.tracker.counters[layout.CLOSED] = 0
        self.publish()
        members, epoch = list(range(size)), self.epoch + 1
        channel = self.channel(
            "init", "", members, label="default", timeout_s=timeout_s, epoch=epoch
        )
        op = self.journal.name("init_process_group")
        self.journal.issue(channel, self.site(sys._getframe()), op)
        return channel

    def end_rendezvous(self, channel: int, number: int) -> None:
        """Record that the rendezvous succeeded, and take the rank `number` that it confirmed."""
        self.journal.settle(channel)
        self.tracker.progress()
        if self.identity is not None:
            self.inits[self.identity.key] = self.epoch + 1
            self.identity = RankIdentity(self.identity.key, number, self.identity.size)
            self.publish()

    def channel(
        self,
        kind: str,
        name: str,
        members: list[int],
        *,
        label: str,
        backend: str = "",
        timeout_s: float | None = None,
        epoch: int | None = None,
    ) -> int:
        """Return a channel's number, defining it on first use, or 0 if the journal is full.

        Numbers differ between ranks, so a channel also has a key that is the same on all its
        members.
        """
        epoch = self.epoch if epoch is None else epoch
        ranges = runs(members)
        world = self.identity.key if self.identity else ""
        key = f"{epoch}/{kind}/{name}/{backend}/{crc32(encode([world, ranges])):08x}"
        number = self._channels.get(key)
        channel = {
            "key": key,
            "kind": kind,
            "label": label,
            "backend": backend,
            "runs": ranges,
            "epoch": epoch,
            "timeout_s": timeout_s,
        }
        definition = {"world": world, "channel": channel}
        if number is None:
            number = self.journal.define("channel", definition)
            if number:
                self._channels[key] = number
                self._of_group.setdefault(name.partition(":")[0], []).append(number)
            else:
                self.journal.counters[layout.BROKEN] = 1
        elif timeout_s != self._timeouts.get(key):
            self.journal.redefine("channel", number, definition)
        self._timeouts[key] = timeout_s
        return number

    def note_group(self, channel: int, members: list[int]) -> None:
        """Time the arrivals at a group's collectives, unless it includes a peer of `note_peer`."""
        if len(members) > 1 and self._peers.isdisjoint(members):
            self._groups[channel] = members
            self.journal.timed.add(channel)

    def note_peer(self, peer: int) -> None:
        """Stop timing the groups shared with a rank that this one exchanges messages with.

        Such ranks are stages of a pipeline, which reach a common collective at different times by
        design.
        """
        self._peers.add(peer)
        self.journal.timed -= {c for c, members in self._groups.items() if peer in members}

    def channels_of(self, name: str) -> list[int]:
        """Return the channels of the group with this name."""
        return self._of_group.get(name, [])

    def close_group(self, name: str) -> None:
        """Mark a destroyed or aborted group's calls as returned, since nobody waits in it."""
        for channel in self.channels_of(name):
            self.journal.settle(channel)

    def site(self, frame: FrameType | None) -> int:
        """Return the number of the site for a call from `frame`, or 0 if it has none.

        A site is the user's innermost frame, plus the innermost library frame if a library made the
        call. On autograd's thread, the search goes on in the thread that called `backward`. A
        thread without the user's code gets the line that started it. This runs in every collective,
        so sites are cached by code object and instruction.
        """
        roles = self._roles
        via, joined = None, False
        if frame is None:
            frame, joined = backward.caller_for(None), True
        while frame is not None:
            code = frame.f_code
            role = roles.get(code.co_filename) or self._role(code.co_filename)
            if role is _USER:
                break
            if role is _LIBRARY and via is None:
                via = frame
            outer = frame.f_back
            if outer is None and not joined:
                outer, joined = backward.caller_for(frame), True
            frame = outer
        else:
            if via is None:
                return 0  # A C++ thread has no Python caller.
            frame, code, via = via, via.f_code, None
        key: tuple[object, ...] = (id(code), frame.f_lasti)
        if via is not None:
            key += (id(via.f_code), via.f_lasti)
        thread = origin = None
        if get_ident() != self.endpoint.main_thread:
            thread = callers.name_of(get_ident(), self.endpoint.main_thread)
            if thread is not None:
                origin = (
                    None if self.code.is_user(code.co_filename) else callers.origins.get(thread)
                )
                full = self._named_sites >= callers.MAX_NAMED_SITES
                if full and (*key, thread, origin) not in self._sites:
                    thread = callers.UNNAMED
                key += (thread, origin)
        number = self._sites.get(key)
        if number is None:
            frames = [frame] if via is None else [frame, via]
            stack = [places.row(f) for f in frames]
            stack = stack if origin is None else [origin, *stack]
            number = self.journal.define("site", stack, thread=thread)
            self._named_sites += thread is not None
            attempt(self.exits.call_from_new_site)
            if number:
                self._sites[key] = number
                # Keep the code objects alive, so that the ids in the key are not reused.
                self._site_code += (f.f_code for f in frames)
        return number

    def _role(self, file: str) -> str:
        role = _SKIPPED if any(part in file for part in PLUMBING) else _LIBRARY
        role = _USER if self.code.is_user(file) else role
        if len(self._roles) < 20_000:
            self._roles[file] = role
        return role


class GroupChannels:
    """A rank's channels in one process group, of any framework.

    `channel` is for the group's collectives. It is 0 if they are not recorded.
    """

    def __init__(
        self,
        rank: RankAgent,
        name: str,
        members: list[int],
        label: str,
        backend: str,
        timeout_s: float | None = None,
    ) -> None:
        """Define the group's channel. `members` are world ranks, in the group's own order."""
        self._rank = rank
        self.name, self.members, self.backend = name, members, backend
        self._label, self._timeout_s = label, timeout_s
        self._own = rank.identity.rank if rank.identity else 0
        self._pairs: dict[tuple[str, int], int] = {}
        known = self._own in members and backend != "fake"
        self.channel = self._open("group", name, members) if known else 0
        if self.channel:
            rank.note_group(self.channel, members)

    def _open(self, kind: str, name: str, members: list[int]) -> int:
        return self._rank.channel(
            kind, name, members, label=self._label, backend=self.backend, timeout_s=self._timeout_s
        )

    def pair(self, op: str, peer: int) -> int:
        """Return the channel for sends to, or receives from, `peer`. -1 means any source."""
        channel = self._pairs.get((op, peer))
        if channel is None:
            if peer < 0:
                channel = self._open("any", self.name, [self._own])
            else:
                self._rank.note_peer(peer)
                source, target = (self._own, peer) if op == "send" else (peer, self._own)
                channel = self._open("pair", f"{self.name}:{source}>{target}", [source, target])
            self._pairs[op, peer] = channel
        return channel


def _recovers() -> bool:
    """Return whether the job can recover from a failed rank by itself."""
    allowed = identity.number("TORCHELASTIC_MAX_RESTARTS") or 0
    if allowed > (identity.number("TORCHELASTIC_RESTART_COUNT") or 0):
        return True
    return any(row.name in sys.modules for row in FRAMEWORKS if row.recovers)


def _imported_frameworks() -> list[str]:
    """Return the names that the table asks to have reported, of those imported so far."""
    names = [row.name for row in FRAMEWORKS if row.library]
    names += [name for row in FRAMEWORKS for name in row.reported_modules]
    return [name for name in names if name in sys.modules]


def _versions() -> dict[str, str]:
    """Return the versions of Python and of the frameworks imported so far."""
    names = [row.name for row in FRAMEWORKS if row.versioned]
    found = {name: module_attribute(name, "__version__") for name in names}
    found["cuda"] = module_attribute("torch.version", "cuda")
    found["hip"] = module_attribute("torch.version", "hip")
    # This returns a constant of the build, and does not touch a GPU.
    nccl = module_attribute("torch._C", "_nccl_version")
    if nccl is not None:
        number = nccl()
        found["nccl"] = f"{number >> 32}.{number >> 16 & 0xFFFF}.{number & 0xFFFF}"
    known = {name: text[:_MAX_VERSION] for name, text in found.items() if isinstance(text, str)}
    return {"python": sys.version.split()[0], **known}
