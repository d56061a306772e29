"""What a verdict could not find out. Each gap becomes one "Unknown:" line of the report."""

from msgspec import Struct

from hangwatch.model.calls import Channel
from hangwatch.model.snapshot import MissingRank


class Gap(Struct, frozen=True, tag=True):
    """Something unknown, about `ranks` if it has any. `report/wording/gaps.py` words each kind."""

    ranks: tuple[int, ...] = ()


# Gaps in one finding.


class Tie(Gap, frozen=True):
    """Neither side of a disagreement has a majority, so both are suspects."""


class CallsToCome(Gap, frozen=True):
    """These members have not reached the mismatched call yet."""


class MayTimeOut(Gap, frozen=True):
    """These ranks are in calls that may time out, after which they could go on."""


class MayAbort(Gap, frozen=True):
    """These ranks have code to abort a process group, after which they could go on."""


class DivergenceNotRecorded(Gap, frozen=True, kw_only=True):
    """The ranks are out of step at call `seq`, and the journals hold no earlier calls."""

    channel: Channel
    seq: int


class MayRunUnwatched(Gap, frozen=True):
    """These ranks never reported, but may be running without an agent."""


class HiddenWait(Gap, frozen=True):
    """One stuck rank may hold up the others by some means that is not a collective."""


class UnawaitedTask(Gap, frozen=True):
    """No wait is known to lead to a suspect of a Ray job, which is only where the job rests."""


class UnseenWorker(Gap, frozen=True):
    """What the worker is doing that runs the awaited task of Ray's."""


class LoopCondition(Gap, frozen=True):
    """Which rank keeps an endless loop of collectives going."""


class ThreadOrder(Gap, frozen=True):
    """In which order these ranks' GPUs got the open calls that several threads have enqueued."""


class WhichLink(Gap, frozen=True):
    """Which link or device keeps a call from finishing."""


class WhichEnd(Gap, frozen=True):
    """Which of two nodes is at fault, when only the connections between them fail."""


class WhichSwitch(Gap, frozen=True):
    """Which part of the fabric is at fault, when the failing connections share no node."""


class GpuOrLink(Gap, frozen=True):
    """Whether a suspect's GPU or its link keeps its call from finishing."""


class NoStartEvents(Gap, frozen=True, kw_only=True):
    """Whether every GPU has reached the call. The start events that would tell are off."""

    watched: bool  # the job runs under hangwatch, which can switch them on


class WhichKernel(Gap, frozen=True):
    """Which kernel keeps a suspect's GPU from going on."""


class UncountedCall(Gap, frozen=True):
    """Whether a suspect's GPU waits for a peer inside a graph, or in a call made without torch."""


class CallWithoutDump(Gap, frozen=True):
    """Whether the members that left no dump made the call."""


class GuessedGpu(Gap, frozen=True):
    """Which rank uses the faulty GPU. No rank has named it."""


class NoFirstCause(Gap, frozen=True):
    """Why communication failed, when no watched rank had failed, left or fallen behind."""


class CauseOfDeath(Gap, frozen=True):
    """How a suspect died. It left no exception, signal or status."""


class ExitLine(Gap, frozen=True):
    """The line at which a suspect returned from its script."""


class WhyNodeLost(Gap, frozen=True):
    """What happened to a node that stopped answering."""


class WhyNodeAbsent(Gap, frozen=True):
    """Whether a node that never reported is down, or cannot reach the coordinator."""


class OtherArrivals(Gap, frozen=True):
    """Which other nodes have arrived. Only the head node counts them."""


class AbsentNames(Gap, frozen=True):
    """The names of the nodes that have not arrived."""


class SlowLine(Gap, frozen=True):
    """The line at which the time is lost."""


class SlowGpu(Gap, frozen=True):
    """Whether one GPU holds the others back. Only start events tell."""


# Gaps in a finding that rests on stack samples alone.


class SameCause(Gap, frozen=True):
    """Whether these ranks, which make no progress either, are held up by the same cause."""


class WhyLeft(Gap, frozen=True):
    """Where and why these ranks left their script."""


class EqualSides(Gap, frozen=True):
    """Which of the ranks in different calls are wrong, when no side is the largest."""


class SameGroup(Gap, frozen=True):
    """Whether the different calls are made in one group."""


class HiddenByGpu(Gap, frozen=True):
    """Which rank is at fault. A rank that waits for its GPU has moved past the call that hangs."""


class WhyAllWait(Gap, frozen=True):
    """Which rank is at fault, when all of them wait and their stacks show no cause."""


class WhichIdleRank(Gap, frozen=True):
    """Which rank holds up the others, when all are idle and none has a stack."""


# Gaps in the snapshot, whatever the finding.


class GpuProgress(Gap, frozen=True):
    """Which of these ranks' calls the GPU has finished."""


class NotInSnapshot(Gap, frozen=True, kw_only=True):
    """Nothing is known of these ranks."""

    why: MissingRank


class Unanswered(Gap, frozen=True):
    """The relays of these ranks did not answer in time."""


class NoStack(Gap, frozen=True):
    """The stack of a process of these ranks could not be read."""


class NoNativeFrames(Gap, frozen=True):
    """The C frames of these ranks could not be read."""


class CallsNotRecorded(Gap, frozen=True):
    """The agent failed to record some collectives of these ranks."""


class CallsUnread(Gap, frozen=True):
    """Only Flight Recorder has these ranks' last calls, and it could not be read."""


class SameRoot(Gap, frozen=True):
    """Whether all members named the same root, which Flight Recorder does not keep."""


class NoReading(Gap, frozen=True, kw_only=True):
    """A probe could not take its reading on these hosts."""

    probe: str
    hosts: tuple[str, ...]
    why: str


class NotSampled(Gap, frozen=True, kw_only=True):
    """py-spy read no stack of these ranks."""

    problem: str | None  # None if it had nothing to report


class RankNumbers(Gap, frozen=True, kw_only=True):
    """The ranks' real numbers. No launcher set them, so they are inferred."""

    pids: tuple[int, ...]


class NoHistory(Gap, frozen=True, kw_only=True):
    """What only an agent records: the step, the time since progress, and the calls."""

    collectives: bool  # False for a world of one rank
