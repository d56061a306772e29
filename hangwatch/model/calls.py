"""Places in the code, and the communication calls that ranks make there."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, starmap
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hangwatch.agent.layout import runs
from hangwatch.model.backends import BackendTraits, traits_of

MAX_RANKS = 2**20
# The calls that make a group. They are recorded like collectives.
RENDEZVOUS_OPS = ("init_process_group", "new_group", "split_group", "shrink_group")

# Decoding enforces these bounds, so that a damaged message or journal cannot cause endless work.
Rank = Annotated[int, Meta(ge=0, le=MAX_RANKS)]
Size = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
Runs = tuple[tuple[Rank, Rank, Size], ...]  # a set of ranks, as arguments for `range`
Location = tuple[str, int | None]  # a file's short name, and a line
# The share of a rank's time that the hook takes, and why it stays although that is over its budget.
OverBudget = tuple[
    Annotated[float, Meta(ge=0, le=1)],
    Literal["recorder", "numbering", "threads", "kinds", "timing"],
]


def as_runs(ranks: Iterable[int]) -> Runs:
    """Compress a set of ranks. Most sets, however large, take only a few runs."""
    return tuple(runs(list(ranks)))


def from_runs(compressed: Runs) -> Iterator[int]:
    """Yield the ranks in some runs, but no more than a job can have."""
    return islice(chain.from_iterable(starmap(range, compressed)), MAX_RANKS)


class Frame(Struct, frozen=True, omit_defaults=True, gc=False):
    """One frame of a stack. `user` tells the user's code from a library's."""

    file: str
    line: int | None
    function: str
    user: bool = False
    code: str | None = None

    @property
    def location(self) -> Location:
        """The line, and as much of the file's path as it takes to recognise the file."""
        if not self.user:
            for mark in ("/site-packages/", "/dist-packages/"):
                if mark in self.file:
                    return self.file.rpartition(mark)[2], self.line
        folder, _, name = self.file.rpartition("/")
        if name in ("__init__.py", "__main__.py") or "-packages/" in folder:
            name = f"{folder.rpartition('/')[2]}/{name}"
        return name, self.line


Stack = tuple[Frame, ...]  # outermost first


class Channel(Struct, frozen=True, gc=False):
    """One sequence of calls that all its members must make in the same order."""

    key: str
    # group: a group's collectives. pair: the messages from one rank to another. any: a rank's
    # receives from any source. init: calls of init_process_group. setup: those that make subgroups.
    kind: Literal["group", "pair", "any", "init", "setup"]
    label: str
    backend: str
    runs: Runs  # the members
    epoch: int  # which of the rank's successive default groups it belongs to
    timeout_s: Seconds | None

    @property
    def traits(self) -> BackendTraits:
        return traits_of(self.backend)

    @property
    def members(self) -> list[int]:
        return list(from_runs(self.runs))

    @property
    def size(self) -> int:
        return sum(map(len, starmap(range, self.runs)))


class Count(Struct, array_like=True, gc=False):
    """How many calls a rank has issued on one channel."""

    channel: Channel
    issued: int
    settled: bool = False  # every call is known to have returned
    distrusted: bool = False  # it cannot be compared, as after a CUDA graph's capture
    marks: tuple[int, ...] = ()  # digests of the calls; see the journal's layout


class Call(Struct, frozen=True, omit_defaults=True, gc=False):
    """One collective, send or receive. `seq` is its number on its channel, from 1."""

    channel: str
    seq: int
    op: str
    step: int = 0
    # The user's frame, then the library frame that made the call. In a thread that runs none of the
    # user's code, the first is the line that started the thread.
    site: Stack = ()
    elements: int | None = None
    dtype: str | None = None
    root: int | None = None  # or the peer, as a rank of the world
    reduce_op: str | None = None
    flaw: str | None = None  # how its own arguments contradict each other
    # The name of the thread that made it, or that asked for the backward pass which did. It is None
    # for the main thread, and empty for another whose name was not recorded.
    thread: str | None = None
    recorded: bool = False  # No hook saw it, and Flight Recorder keeps no root or reduce op.
