"""What the diagnosis concludes, as data. `hangwatch.report.render` puts it into words.

These types are not exported by `hangwatch.model`, because the wrapper never needs them and its
start-up time counts.
"""

from typing import Literal

from msgspec import Struct

from hangwatch.model.calls import Call, Channel, Frame, Runs, Stack
from hangwatch.model.causes import Cause
from hangwatch.model.evidence import GpuReading
from hangwatch.model.gaps import Gap, Tie
from hangwatch.model.incident import Kind
from hangwatch.model.suspects import Fate, ProcessRole, RayName, Suspect


class Reason(Struct, frozen=True, tag=True):
    """Why a rule reached its finding. `model/reasons.py` has the kinds."""


# What a fault can do to a job. cuts: the calls of its ranks, and so of their peers, cannot finish.
# stops, kills, slows: it does that to each of its ranks, in or out of communication.
# delays: their transfers take longer, which excuses no time that a rank loses on its host.
Effect = Literal["cuts", "stops", "kills", "slows", "delays"]


class HardwareFault(Reason, frozen=True, kw_only=True):
    """A reason that blames a machine. `diagnosis/ranking.py` decides whether it is the cause."""

    hosts: tuple[str, ...]  # where it is; none if it is somewhere in the fabric
    ranks: tuple[int, ...]  # those that use the faulty part; none if the job does not
    effects: tuple[Effect, ...]  # none if it can only be a line of evidence
    blames_node: bool  # False if it is usually the job's own doing, or the node may be innocent
    age_s: float | None = None  # as in `NodeReading`
    first_age_s: float | None = None


class CallComparison(Struct, frozen=True):
    """The calls that some sides made on one channel, up to number `seq`."""

    channel: Channel
    seq: int
    sides: tuple[tuple[int, ...], ...]
    rows: tuple[tuple[int, tuple[Call | None, ...]], ...]  # a number, and each side's call


class OddCall(Struct, frozen=True):
    """A call that only some ranks made."""

    call: Call
    made_by: tuple[int, ...]
    not_made_by: tuple[int, ...]
    extra: bool  # the minority made it; otherwise the others are taken to have skipped it


class Divergence(Struct, frozen=True):
    """The earlier call at which the ranks' sequences stopped agreeing."""

    comparison: CallComparison
    calls: dict[int, Call]  # by rank
    odd_call: OddCall | None
    crossed: bool = False  # the calls come from sites that do not belong together


class ThreadWait(Struct, frozen=True):
    """The main threads of these ranks wait at `place` for a thread that is in a call."""

    ranks: tuple[int, ...]
    thread: str  # as it is named on the first of them
    place: Frame | None


class Finding(Struct, frozen=True):
    """What one rule concludes. It holds no sentences."""

    kind: Kind
    reason: Reason
    suspects: tuple[Suspect, ...] = ()
    proven: bool = False
    waiting: frozenset[int] = frozenset()
    gaps: tuple[Gap, ...] = ()
    divergence: Divergence | None = None
    cause: Cause | None = None
    gave_up: frozenset[int] = frozenset()  # ranks that failed only because their wait timed out
    bad_nodes: tuple[str, ...] = ()  # the hosts that the evidence blames, rather than the code
    phase: str | None = None  # by default, that of the suspects
    step: int | None = None  # by default, that of the suspects
    thread_waits: tuple[ThreadWait, ...] = ()


class StackOwner(Struct, frozen=True, gc=False):
    """Which process and thread of a rank a stack belongs to, and what that is doing."""

    role: ProcessRole = "rank"
    name: str = ""  # of the process, if its role is "child"
    thread: str | None = None  # None for the main thread, the only one that has a state
    state: (
        Literal["waiting", "idle", "gil", "running", "sleeping", "disk", "stopped", "dead"]
        | Fate
        | None
    ) = None
    stack: Literal["current", "last seen", "missing"] = "current"
    ray: RayName | None = None  # the name that the processes have in a Ray job, without a rank


class MergedStack(Struct, frozen=True):
    """One stack that several ranks have in common."""

    ranks: Runs
    repeats: int | None  # how many threads have it, if some rank has several of them
    owner: StackOwner
    stack: Stack
    notable: bool  # it belongs in the short report


class GpuOutlier(Struct, frozen=True):
    """The one GPU whose utilisation or power differs from its peers', and their range."""

    rank: int
    measure: Literal["utilisation", "power_w"]
    peers: tuple[float, float]


class GpuOverview(Struct, frozen=True):
    """The GPU readings that accompany a verdict: a few in full, and the rest in summary."""

    notable: tuple[GpuReading, ...] = ()
    others: Runs = ()  # the remaining ranks whose utilisation is known
    utilisation: tuple[int, int] = (0, 0)  # the least and the most among those
    idle: Runs = ()
    throttled: Runs = ()
    outlier: GpuOutlier | None = None
    program_error: bool = False  # some GPU reports an Xid that a faulty kernel usually causes


class Verdict(Struct, frozen=True, kw_only=True):
    """The ranked findings about one snapshot, the most likely cause first."""

    # The last describes the job. Any before it are the hardware faults that explain it.
    findings: tuple[Finding, ...]
    asides: tuple[Finding, ...] = ()  # the other hardware faults, which are only evidence
    phase: str
    step: int | None
    crashed: bool = False  # the job is ending by itself, and does not hang
    advisory: bool = False  # the job neither hangs nor fails, so nothing is done about it
    stacks: tuple[MergedStack, ...] = ()
    gpus: GpuOverview = GpuOverview()
    gaps: tuple[Gap, ...] = ()  # what the snapshot lacks; each finding has its own gaps besides

    @property
    def kind(self) -> Kind:
        return self.findings[0].kind

    @property
    def proven(self) -> bool:
        return self.findings[0].proven

    @property
    def waiting(self) -> frozenset[int]:
        return self.findings[0].waiting

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        """The suspects of the first finding that names any."""
        return next((finding.suspects for finding in self.findings if finding.suspects), ())

    @property
    def bad_nodes(self) -> list[str]:
        causes = self.findings[:-1] or self.findings
        return list(dict.fromkeys(host for f in causes for host in f.bad_nodes))

    @property
    def is_hang(self) -> bool:
        return not (self.crashed or self.advisory)

    @property
    def is_tie(self) -> bool:
        """Whether both sides of a disagreement are suspects, for lack of a majority."""
        return any(isinstance(gap, Tie) for gap in self.findings[0].gaps)

    @property
    def divergence(self) -> Divergence | None:
        return self.findings[0].divergence
