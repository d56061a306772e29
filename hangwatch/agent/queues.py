"""Works out how far a rank's GPU has come through its calls in one NCCL group.

torch's status for a group has only three numbers: those of the work that was enqueued last, of the
highest that has started, and of the one that was last seen to finish. They are not the journal's
numbers. A batch of calls is one work, and messages are numbered apart from collectives but share
the status. So a `CallQueue` numbers the calls as `ProcessGroupNCCL` does, checks that against the
status, and leaves unknown whatever the status does not settle.

A *work* is what torch enqueues under one number: a call or a batch. A *message* is a send or a
receive. A call is *held* while the host is inside it, or inside the batch that it belongs to.
"""

from __future__ import annotations

from _collections import deque  # type: ignore[import-not-found,unused-ignore]
from itertools import repeat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    # A work's series and number. The numbers of each series begin at 1.
    _Work = tuple[int, int]
    # A work, its communicator, and the channel and number of one of its calls.
    _Entry = tuple[int, int, int, int, int]
    # torch's last enqueued, started and completed numbers. Each is -1 at first.
    Status = tuple[int, int, int]
    # A channel, its calls so far, and how many of them have finished and started. None is unknown.
    Row = tuple[int, int, int | None, int | None]

COLLECTIVES, MESSAGES = 0, 1  # The two series.
SHARED = -1  # The group's own communicator. Any other is known by the rank of its peer.
NO_STATUS = (-1, -1, -1)
_REMEMBERED = 2048  # More calls than fit in CUDA's launch queue.


class CallQueue:
    """A rank's recent calls in one NCCL group. `channel` is that of the group's collectives.

    The job's threads tell it of their calls, and the agent's thread reads it. Calls finish in order
    on one communicator, but in any order across communicators.
    """

    def __init__(self, channel: int, timed: bool = False, eager: bool = False) -> None:
        self.channel = channel
        self.timed = timed  # Whether every call has had a start event.
        self.inside: tuple[int, int] | None = None  # The call in which the host stands.
        self.connecting = False  # Whether it seems to stand in the last call, which is unhooked.
        self._unhooked = 0  # The number of the last call if no hook saw it, or else 0.
        self.captured = False  # Whether a graph holds calls, whose replays leave no trace.
        self.batched = False  # Whether it has had a batch.
        self.lost = False  # Whether torch has numbered calls in a way that cannot be followed.
        self.issued = {channel: 0}  # The number of each channel's last call.
        self._communicators: dict[int, set[int]] = {channel: {SHARED}}  # Those used, by channel.
        self._eager = eager  # Whether single messages use the group's communicator too.
        self._peers: dict[int, int] = {}  # By channel.
        self._numbers = [0, 0]  # The last of each series.
        self._entries: deque[_Entry] = deque(maxlen=_REMEMBERED)
        self._batch: set[int] | None = None  # The series that the open batch has drawn on.
        self._doubtful: deque[_Work] = deque(maxlen=_REMEMBERED)  # See `close_batch`.

    def add_pair(self, channel: int, peer: int) -> None:
        """Include the channel of the messages to or from `peer`."""
        self._peers[channel] = SHARED if self._eager else peer
        self._communicators.setdefault(channel, set())
        self.issued.setdefault(channel, 0)

    def enter(self, channel: int, seq: int, capturing: bool = False) -> None:
        """Note that the host enters a call. This runs in every call, so it must stay short."""
        batch = self._batch
        if channel == self.channel:
            series, communicator = COLLECTIVES, SHARED
        else:
            series, communicator = MESSAGES, self._peers[channel] if batch is None else SHARED
            self._communicators[channel].add(communicator)
        if batch is None:
            self._numbers[series] += 1
        elif series not in batch:
            batch.add(series)
            self._numbers[series] += 1
            self.lost |= len(batch) > 1
        self.issued[channel], self._unhooked = seq, 0
        if capturing:
            self.captured = True
        else:
            self.inside = (channel, seq)
            self._entries.append((series, self._numbers[series], communicator, channel, seq))

    def reject(self, channel: int, collectives: int | None) -> None:
        """Forget the call that torch has just rejected, perhaps after it had numbered it.

        `collectives` is torch's own count of them. It keeps none of the messages that can be read.
        """
        self.issued[channel] -= 1
        if self.inside is not None:
            self._entries.pop()
        if channel == self.channel and self._batch is None and collectives is not None:
            self._numbers[COLLECTIVES] = collectives
        else:
            self.lost = True
        self.inside = None

    def open_batch(self) -> None:
        """Note that the calls from now until `close_batch` are one work."""
        self._batch, self.batched = set(), True

    def submit_batch(self) -> None:
        """Note that the host hands the batch to NCCL, which only now connects to new peers."""
        if self._batch and self._entries and self._entries[-1][1] in self._numbers:
            self.inside = self._entries[-1][3:]

    def close_batch(self) -> None:
        """Note that the batch is enqueued. If it has collectives, its number will prove nothing.

        torch 2.7 can report that number as complete before the batch has run. Later releases run a
        synchronous batch on the caller's stream but record its events on another, so it may seem to
        start and finish even before earlier calls.
        """
        if self._batch and COLLECTIVES in self._batch:
            self._doubtful.append((COLLECTIVES, self._numbers[COLLECTIVES]))
        self._batch = self.inside = None

    @property
    def batches_collectives(self) -> bool:
        """Whether a batch has had collectives."""
        return bool(self._doubtful)

    def catch_up(self, calls: int) -> None:
        """Add collectives that torch has numbered and no hook has seen."""
        number = self._numbers[COLLECTIVES] = self._numbers[COLLECTIVES] + calls
        seq = self.issued[self.channel] = self._unhooked = self.issued[self.channel] + calls
        kept = min(calls, _REMEMBERED)
        numbers, seqs = range(number - kept + 1, number + 1), range(seq - kept + 1, seq + 1)
        self._entries.extend(
            zip(repeat(COLLECTIVES), numbers, repeat(SHARED), repeat(self.channel), seqs)
        )
        if self._batch is not None:
            self._batch.add(COLLECTIVES)

    def infer_connecting(self, status: Status | None) -> None:
        """Set `connecting`. torch numbers a call before it connects, and enqueues it afterwards."""
        self.connecting = False
        if self._unhooked and not (self.captured or self.lost):
            last = self._entries[-1][1]
            before = self._entries[-2][1] if len(self._entries) > 1 else -1
            self.connecting = (status or NO_STATUS)[0] == before != last

    @property
    def blocked_in(self) -> tuple[int, int] | None:
        """The channel and number of the call in which the host stands."""
        return (self.channel, self._unhooked) if self.connecting else self.inside

    def rows(self, status: Status | None) -> list[Row]:
        """Return how far each channel has come by `status`, which is None if torch keeps none.

        Raises RuntimeError if the job makes a call meanwhile.
        """
        counts = dict(self.issued)
        held, enqueued = self._held()
        finished: dict[int, int] = {}
        started = None
        if status is not None and not self.lost:
            if status[0] == enqueued or (held and status[0] == held[0][1]):
                finished = self._finished(status[2], held, counts)
                started = self._started(status, held, counts[self.channel])
            elif not (self._peers or held) and status[0] == status[2] > 0:
                finished = dict(counts)  # The numbers have drifted, but the last has finished.
        if self.captured:
            finished = {channel: n for channel, n in finished.items() if n < counts[channel]}
        for channel, before in _before(held).items():
            if channel in finished or not before:
                finished[channel] = min(before, finished.get(channel, before))
        return [
            (channel, count, finished.get(channel), started if channel == self.channel else None)
            for channel, count in counts.items()
            if count
        ]

    def _held(self) -> tuple[list[_Entry], int]:
        """Return the held calls, newest first, and the number of the work before them."""
        held: list[_Entry] = []
        holding = self.blocked_in is not None or bool(self._batch)
        for entry in reversed(self._entries):
            if not holding or (held and entry[:2] != held[0][:2]):
                return held, entry[1]
            held.append(entry)
        return held, -1

    def _finished(self, number: int, held: list[_Entry], counts: dict[int, int]) -> dict[int, int]:
        """Return how many calls have finished on each channel, if the last work to do so is known.

        Each series may have a work of that number. Then only what follows from both is known.
        """
        if number < 0:
            return dict.fromkeys(counts, 0)
        works = {(series, number) for series, last in enumerate(self._numbers) if last >= number}
        if len(works) > 1 and held:
            works.discard(held[0][:2])
        readings = [self._finished_with(work, counts) for work in works] or [{}]
        return dict(readings[0].items() & readings[-1].items())

    def _finished_with(self, work: _Work, counts: dict[int, int]) -> dict[int, int]:
        """Return how many calls have finished on each channel, if `work` was the last to do so.

        That settles only the channels whose calls have all used the same communicator as it.
        """
        if work in self._doubtful:
            return {}
        later: list[_Entry] = []
        for entry in reversed(self._entries):
            if entry[:2] == work:
                break
            later.append(entry)
        else:
            return {}
        open_from = _before(later)
        settled = (channel for channel in counts if self._communicators[channel] == {entry[2]})
        return {channel: open_from.get(channel, counts[channel]) for channel in settled}

    def _started(self, status: Status, held: list[_Entry], count: int) -> int | None:
        """Return how many of the collectives the GPU has reached, if the start events tell."""
        enqueued, started, completed = status
        # Once one call has had a start event, all later ones have.
        if started < 0 and not (self.timed and completed < 0):
            return None
        # The number only rises, so it may be that of any message up to the last.
        if self._numbers[MESSAGES] and started <= self._numbers[MESSAGES]:
            return None
        if not self._numbers[MESSAGES]:
            started = max(started, completed)  # A short call can end between torch's two looks.
        if (COLLECTIVES, started) in self._doubtful:
            return None
        reached = count
        for series, number, _, _, seq in reversed(self._entries):
            if series == COLLECTIVES:
                if number <= started:
                    break
                reached = seq - 1
        else:
            if len(self._entries) == _REMEMBERED:
                return None
        # Nothing shows whether the GPU has reached a call that is not enqueued yet.
        unseen = held and held[0][1] != enqueued and _before(held).get(self.channel) == reached
        return None if unseen or (self.captured and reached == count) else reached


def _before(newest_first: Iterable[_Entry]) -> dict[int, int]:
    """Return how many calls came before these on each of their channels."""
    return {entry[3]: entry[4] - 1 for entry in newest_first}
