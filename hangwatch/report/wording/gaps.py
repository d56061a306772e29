"""Words what a verdict could not find out. Each text follows "Unknown:" in the report."""

from collections.abc import Iterable

from hangwatch.model import gaps
from hangwatch.model.gaps import Gap
from hangwatch.report.wording.phrases import group_name
from hangwatch.runtime import words

# `{}` stands for the gap's ranks.
_TEXTS: dict[type[Gap], str] = {
    gaps.Tie: "which side is at fault: neither has a majority, so each is named",
    gaps.CallsToCome: "the call of {}, still to come",
    gaps.MayTimeOut: "whether the job would go on once the call of {} has timed out",
    gaps.MayAbort: "whether the job would go on: the code of {} can abort a process group",
    gaps.HiddenWait: "whether one of them holds up the others by other means than a collective",
    gaps.UnawaitedTask: "whether the job needs each suspect: no wait through Ray leads to it",
    gaps.UnseenWorker: "whether that work is starting, makes progress unwatched, or is stuck",
    gaps.LoopCondition: "which rank keeps the loop's condition from coming true",
    gaps.ThreadOrder: "the order of the calls that two threads have open on the GPUs of {}",
    gaps.WhichLink: "which link or device is at fault",
    gaps.WhichEnd: "which of the two nodes is at fault, or whether it is the path between them",
    gaps.WhichSwitch: "which switch or link of the fabric is at fault",
    gaps.GpuOrLink: "whether it is the GPU or its link",
    gaps.WhichKernel: "which kernel the GPU is stuck in",
    gaps.UncountedCall: (
        "whether that GPU waits for a peer inside a CUDA graph, or in a call made without torch"
    ),
    gaps.CallWithoutDump: "whether that call was made there: a stuck or dead rank often dumps none",
    gaps.GuessedGpu: "which rank uses that GPU: none has told its UUID",
    gaps.NoFirstCause: "the cause: no watched rank had failed, left or fallen behind",
    gaps.CauseOfDeath: "how it died: it raised nothing, and its status was not seen",
    gaps.ExitLine: "the return or raise SystemExit by which it left",
    gaps.WhyNodeLost: "whether the node is down, cut off or frozen, or its processes were killed",
    gaps.WhyNodeAbsent: "whether it is down, or only cannot reach the coordinator",
    gaps.OtherArrivals: "which other nodes have arrived: only the head node counts them",
    gaps.AbsentNames: "the name of what is missing: no list of hosts was given",
    gaps.SlowLine: "the line: none of the user's stands out in the samples of the stack",
    gaps.SlowGpu: "whether one GPU is slower than the others: `--gpu-timing on` would tell",
    gaps.WhyLeft: "where and why {} left: see the job's log",
    gaps.EqualSides: "which side is wrong: neither is the larger",
    gaps.SameGroup: (
        "whether these calls are in one group; the ranks that differ from most are named"
    ),
    gaps.HiddenByGpu: (
        "which rank is at fault: with NCCL a rank waits at some later line, such as .item(), "
        "and not in the call that hangs"
    ),
    gaps.WhyAllWait: (
        "which rank is at fault: they may be in different groups or steps, or have made "
        "different calls earlier, or the network may have failed"
    ),
    gaps.WhichIdleRank: "which rank holds up the others",
    gaps.GpuProgress: (
        "which calls of {} the GPU has finished: Flight Recorder's status does not tell"
    ),
    gaps.Unanswered: "the state of {}: no answer came in time",
    gaps.NoStack: "a stack in {}: the process does not answer, and py-spy could not read it",
    gaps.NoNativeFrames: (
        "the C frames of {}: py-spy could not read them; `hangwatch doctor` there tells why"
    ),
    gaps.CallsNotRecorded: "some collectives of {}: not recorded",
    gaps.CallsUnread: (
        "the last calls of {}, and whether they match the others': Flight Recorder was not read "
        "there; `--collectives hook` would tell"
    ),
    gaps.SameRoot: (
        "whether all ranks named the same root: Flight Recorder keeps none; `--collectives hook` "
        "would tell"
    ),
}
_READINGS = {  # by the name of the probe
    "gpu": "GPU state",
    "connections": "the state of TCP connections",
    "ports": "the RDMA ports",
    "oom": "kills by the out-of-memory killer",
    "pressure": "memory and I/O pressure",
    "cores": "waits for a core",
    "space": "free space",
    "mount": "waits on mounts",
}
_WHY_MISSING = {
    "unheard": "no agent has reported",
    "no dump": "no dump",
    "elsewhere": "not found on this node",
}


def describe_gaps(found: Iterable[Gap]) -> list[str]:
    """Return one text for each gap."""
    return list(map(_text, found))


def _text(gap: Gap) -> str:
    match gap:
        case gaps.DivergenceNotRecorded():
            return (
                f"where the ranks parted: they are already out of line at call #{gap.seq} of "
                f"{group_name(gap.channel)}, and earlier calls have left the journal"
            )
        case gaps.NoStartEvents():
            switch = "`--gpu-timing on`" if gap.watched else "TORCH_NCCL_ENABLE_TIMING=1"
            return f"whether one GPU is stuck before the call: {switch} would tell"
        case gaps.MayRunUnwatched():
            return f"whether {words.ranks(gap.ranks)} did start, but without hangwatch's agent"
        case gaps.NotInSnapshot():
            return f"everything about {words.ranks(gap.ranks)}: {_WHY_MISSING[gap.why]}"
        case gaps.SameCause():
            still = words.ranks(gap.ranks, "stands still and waits", "stand still and wait")
            return f"whether {still} for the same cause"
        case gaps.NotSampled():
            return f"the stacks of {words.ranks(gap.ranks)} ({gap.problem or 'no Python runs'})"
        case gaps.RankNumbers():
            pids = ", ".join(map(str, gap.pids))
            return f"the ranks' own numbers: here they are in the order of starting (pid {pids})"
        case gaps.NoHistory():
            calls = ", and the collectives' groups and sequence numbers" if gap.collectives else ""
            return f"the step, how long it has been so{calls}"
        case gaps.NoReading():
            what = _READINGS.get(gap.probe, f"the {gap.probe} readings")
            return f"{what} ({gap.why} on {words.node_names(gap.hosts)})"
    return _TEXTS[type(gap)].format(words.ranks(gap.ranks))
