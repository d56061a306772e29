"""The reasons for findings that rest on stack samples alone. See `diagnosis/rules/sampled.py`."""

from msgspec import Struct

from hangwatch.model.calls import Location
from hangwatch.model.findings import Reason
from hangwatch.model.reasons import FirstCollective, Ranks, StuckRanks
from hangwatch.model.suspects import Fate


class WaitPlace(Struct, frozen=True):
    """Where a rank's stack shows it waiting."""

    call: str | None  # the function, such as "barrier"; None if it waits for its GPU
    at: Location | None


class WaitingRanks(Struct, frozen=True):
    """Ranks that wait at the same place, and came there by the same lines of the user's code."""

    ranks: Ranks
    place: WaitPlace


class SeenStuck(Reason, frozen=True):
    """Ranks made no progress, and were not waiting for another rank."""

    stuck: StuckRanks
    behind_thread: bool  # in one of them, a thread other than the main one holds the GIL
    others_wait: WaitPlace | None  # if the waiting ranks are all at one place
    exited: Ranks


class SeenLeft(Reason, frozen=True):
    """Ranks have exited or left their script, and the others still need them."""

    exited: Ranks
    left: dict[int, Fate]  # the ranks whose process still lives
    others_wait: WaitPlace | None  # if the waiting ranks are all at one place


class SeenInDifferentCalls(Reason, frozen=True):
    """Every rank of the world is in a call that needs the others, but not in the same one."""

    sides: tuple[WaitingRanks, ...]  # the smallest first
    messages: bool  # some are in a send, a receive or new_group


class SeenWaiting(Reason, frozen=True):
    """Ranks wait, and no rank was seen that holds them up."""

    sides: tuple[WaitingRanks, ...]  # the smallest first
    whole_world: bool = False  # all of several ranks wait, which points to the network
    first: FirstCollective | None = None  # set if they all wait in init_process_group


class SeenIdle(Reason, frozen=True):
    """No rank has a stack, and none uses the CPU."""

    ranks: Ranks


class NotSeenToMove(Reason, frozen=True):
    """No rank showed progress. This only makes a finding together with a hardware fault."""
