"""The reasons that rules give for their findings.

To add one, define it here, return it from a rule in `diagnosis/rules/`, and register a function
for it in `report/wording/`. A reason holds what its wording needs, already worked out, because a
very large job is diagnosed ahead of its deadline and worded only once the deadline has passed.
"""

from typing import Literal

from msgspec import Struct

from hangwatch.model.calls import Call, Channel, Frame
from hangwatch.model.evidence import GpuReading
from hangwatch.model.findings import CallComparison, HardwareFault, Reason
from hangwatch.model.host import NearLimit, OomKill
from hangwatch.model.ports import PortReading
from hangwatch.model.ranks import Ending, Shortfall
from hangwatch.model.snapshot import Absence, Lost
from hangwatch.model.steps import Lag, Trend
from hangwatch.model.suspects import Fate, NumberedCall, Obstacle, Standstill

Ranks = tuple[int, ...]
LoadMeasure = Literal["gpu", "clock", "memory", "collections", "faults", "disk"]  # in Period.vitals


class PendingCall(Struct, frozen=True):
    """A call that `waiters` have made and `laggards` have not."""

    channel: Channel
    seq: int
    op: str | None  # None if no waiter's journal still holds the call
    call: Call | None  # as the first waiter made it
    waiters: Ranks
    laggards: Ranks
    numbered: bool = True  # False if `seq` is not the call's true number


class WaitChain(Struct, frozen=True):
    """Who waits for the suspects, however indirectly, and in which calls."""

    awaited: int  # how many ranks are waited for
    ranks: frozenset[int]
    ended: bool  # all the waiting ranks have died since
    only_call: PendingCall | None  # if they all wait in one call
    calls: tuple[PendingCall, ...]  # the first few, the direct ones first
    more: int  # how many further calls are waited in


class StuckRanks(Struct, frozen=True):
    """Ranks that do not move, and do not wait for another rank."""

    ranks: Ranks
    has_stacks: bool  # False if only their calls are known
    ended: bool  # they have all died since
    standstill: Standstill | None  # None if they are stuck in different ways
    obstacles: tuple[Obstacle, ...]


class Side(Struct, frozen=True):
    """Ranks that made the same call."""

    ranks: Ranks
    call: Call


class TieBreak(Struct, frozen=True):
    """What speaks for one side of a disagreement that has no majority."""

    cleared: Ranks = ()  # other ranks that run the same code made the same calls as these
    changed: Ranks = ()  # only these left the pattern of their earlier steps; merely a hint


class FirstCollective(Struct, frozen=True):
    """The set-up of a job in which no collective has ever finished."""

    nccl: bool
    sharing_gpu: Ranks = ()  # ranks that use one and the same GPU
    several_hosts: bool = False  # also True if the hosts are unknown
    own_gpus: bool = False  # each rank is known to use a GPU of its own


class Mismatch(Reason, frozen=True):
    """Members of a group made calls that cannot match."""

    sides: tuple[Side, ...]  # at most three, the suspects' first
    same_op: bool  # the calls differ only in their arguments
    odd: Call  # a suspect's call
    usual: Call  # the call of a rank on another side
    comparison: CallComparison
    tie_break: TieBreak
    passed: bool = False  # the job went on, with wrong data


class Race(Reason, frozen=True):
    """Two threads share a group, and their calls were made in different orders on its members."""

    mismatch: Mismatch
    background: Call  # a call of another thread than the main one
    other: Call  # the call that it was paired with


class CycleLink(Struct, frozen=True):
    """One step of a cycle: `ranks` wait in `wait` for the ranks in `awaited`."""

    ranks: Ranks
    wait: PendingCall
    call: Call | None  # as the first of `ranks` made it
    awaited: Ranks


class Cycle(Reason, frozen=True):
    """Ranks wait for each other."""

    links: tuple[CycleLink, ...]  # the first few, starting with a suspect's
    length: int
    # Where the ranks wait. stages: one in a send or receive, and one in a collective.
    among: Literal["messages", "stages", "new_group", "groups"]
    replayed: bool  # it was found by replaying NCCL's streams, and not in the counts
    tie_break: TieBreak


class GroupMisnumbered(Reason, frozen=True):
    """Members of a new group have made different numbers of groups, so they cannot meet."""

    sides: tuple[Side, ...]  # the smallest first; each call's `elements` is the group's number


class Misjoined(Reason, frozen=True):
    """Ranks called init_process_group with different addresses, or with the same rank."""

    addresses: tuple[tuple[Ranks, str], ...] = ()  # the rarest first
    claims: tuple[tuple[int, int], ...] = ()  # a rank, and the rank that it gave instead


class LaunchCount(Struct, frozen=True):
    """How often the suspects and the waiting ranks have launched work whose calls go unrecorded."""

    what: Literal["replays", "direct_calls"]
    suspects: int  # the most among them
    others: int  # the least among them


class Lagging(Reason, frozen=True):
    """Others wait for ranks that are stuck outside communication, or that never started."""

    stuck: StuckRanks
    waits: WaitChain
    unheard: Ranks = ()
    waiting_by_stacks: Ranks = ()  # ranks whose wait shows in their stacks, and not in the counts
    on_gpus: bool = False  # those ranks all wait for their GPUs
    launches: tuple[LaunchCount, ...] = ()


class GpuStuck(Reason, frozen=True):
    """By the start events, the GPUs of these ranks stand between two calls."""

    ranks: Ranks
    after: NumberedCall | None  # the last call that they finished, if it is the same for all
    waits: WaitChain  # by the calls that the GPUs have reached
    ended: bool  # the ranks have all died since


class AllStuck(Reason, frozen=True):
    """Nothing moves, and no rank waits for another."""

    stuck: StuckRanks


class EndlessLoop(Reason, frozen=True):
    """Ranks keep making collectives, and never finish a step."""

    ranks: Ranks
    op: str | None


class OpenCall(Struct, frozen=True):
    """The oldest unfinished call of some ranks."""

    ranks: Ranks
    call: NumberedCall
    finished_by: Ranks  # members that did finish it


class CallStalled(Reason, frozen=True):
    """Ranks are blocked in communication, and wait for no member that is known to be behind."""

    ranks: Ranks
    first: FirstCollective | None
    calls: tuple[OpenCall, ...] = ()  # the first few, if the call of every rank is known
    on_gpus: bool = False  # no call is known, only that they all wait for their GPUs
    all_started: bool = False  # by the start events, each GPU is inside its call
    blocked_earlier: Ranks = ()  # their hosts have issued fewer calls than the others
    without_dump: Ranks = ()  # members that may never have made it


class RankEnded(Reason, frozen=True):
    """Ranks crashed or left their script while others needed them."""

    ranks: Ranks
    ending: Ending  # the first rank's
    fate: Fate
    waits: WaitChain
    victims: Ranks  # ranks that then failed with a communication error
    job_over: bool
    extra_callers: Ranks = ()  # ranks that wait in a call which they should not have made
    failed_later: Ranks = ()


class CommunicationError(Reason, frozen=True):
    """The job died of communication errors that no watched rank explains."""

    rank: int  # the first to fail
    fate: Fate
    error: str | None
    first: FirstCollective | None
    never_joined: Ranks = ()  # if it failed in init_process_group, the ranks that it waited for
    aborted: bool = False  # by the backend's watchdog


class NodeLost(Reason, frozen=True):
    """Nodes stopped answering, and the remaining ranks wait or have failed."""

    nodes: tuple[Lost, ...]
    survivors_failed: bool
    last_calls: tuple[Side, ...]  # of the waiting ranks
    outlived: tuple[str, ...] = ()  # the nodes that kept up with the job after they fell silent
    out_of_memory: tuple[NearLimit | OomKill, ...] = ()  # of the nodes on which memory ran out


class NodesAbsent(Reason, frozen=True):
    """Nodes that the launcher waits for have never reported."""

    absence: Absence


class GpuFault(HardwareFault, frozen=True, kw_only=True):
    """The GPUs of these ranks report hardware errors."""

    first: GpuReading  # the one that the headline names


class GpuLinkSlow(GpuFault, frozen=True, kw_only=True):
    """A GPU works, but its PCIe link has narrowed, or its links keep repeating packets."""


class PortFault(HardwareFault, frozen=True, kw_only=True):
    """RDMA ports that have had the same trouble since about the same time."""

    ports: tuple[PortReading, ...]


class LeftEarly(Reason, frozen=True):
    """Some ranks exited with status 0 long before the others had finished."""

    ranks: Ranks
    fate: Fate
    step: int
    furthest_step: int


class DataRanOut(Reason, frozen=True):
    """The job ended with status 0 because its data ran out before its planned steps."""

    shortfall: Shortfall


class LoadChange(Struct, frozen=True):
    """A measure of load that changed as the steps grew slower."""

    what: LoadMeasure
    before: float
    now: float


class SlowSteps(Reason, frozen=True):
    """What the two kinds of slowness below have in common."""

    trend: Trend
    place: Frame | None  # the most common place among the suspects
    changes: tuple[LoadChange, ...]
    crowding: tuple[float, float] | None  # loader workers, and the fewer cores that they share


class Slowdown(SlowSteps, frozen=True):
    """Steps have grown slower on all ranks."""

    part: Literal["data", "communication", "gpu", "compute"]


class Straggler(SlowSteps, frozen=True):
    """Some ranks hold the others back in every step."""

    lag: Lag
    ranks: Ranks
    node: str | None  # set if the late ranks are exactly the ranks of one node
    shown_by: Literal["arrivals", "gpu clock", "gpu waits", "stacks"]
    call: Call | None = None  # for "gpu waits": the call in which the others wait most
