"""Words the findings that rest on stack samples, and the caveats that go with any samples."""

from collections.abc import Sequence, Set

from msgspec.structs import replace

from hangwatch.diagnosis import motion
from hangwatch.diagnosis.activity import SampledJob
from hangwatch.model import Incident, RankState, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.sample_reasons import (
    NotSeenToMove,
    SeenIdle,
    SeenInDifferentCalls,
    SeenLeft,
    SeenStuck,
    SeenWaiting,
    WaitingRanks,
    WaitPlace,
)
from hangwatch.model.samples import ProcessSamples
from hangwatch.report.wording import advice
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at, ended
from hangwatch.report.wording.stalls import are_stuck
from hangwatch.runtime import words

_MAX_IN_HEADLINE = 3
_MAX_CONDITIONS = 6
# What a sleep means, by a part of the name of the kernel function in which the process sleeps.
_SLEEPS = {
    "nanosleep": "in a timed sleep",
    "futex": "waiting for a lock or a collective",
    "pipe": "waiting on a pipe",
    "do_wait": "waiting for a child",
    "lock_inode": "waiting for a file lock",
    "poll": "waiting on a socket or a pipe",
}


@describe.register
def _stuck(reason: SeenStuck, finding: Finding, snapshot: Snapshot) -> Passage:
    stuck = reason.stuck
    headline = are_stuck(stuck)
    if reason.behind_thread:
        headline = words.ranks(stuck.ranks, "is stuck", "are stuck")
        headline += " behind a thread that holds the GIL"
    return Passage(
        headline + _who_waits(finding.waiting, len(stuck.ranks), reason.others_wait),
        [words.sentence(_have_exited(reason.exited))] if reason.exited else [],
        advice.for_obstacles(stuck.obstacles),
    )


@describe.register
def _left(reason: SeenLeft, finding: Finding, snapshot: Snapshot) -> Passage:
    fates = [_have_exited(reason.exited)] if reason.exited else []
    evidence, tries = [], []
    for rank, fate in reason.left.items():
        state = snapshot.ranks[rank]
        assert state.ending is not None
        fates.append(f"rank {rank} {ended(fate)}")
        tries = advice.for_ending(state, state.ending)  # One rank's advice is enough.
        if state.ending.error is not None:
            evidence.append(f"The error is the last that rank {rank} has in the job's log.")
    waits = _who_waits(finding.waiting, len(finding.suspects), reason.others_wait)
    tries += [advice.LEAVE_TOGETHER] if reason.exited else []
    return Passage(", ".join(fates[:_MAX_IN_HEADLINE]) + waits, evidence, tries)


@describe.register
def _different_calls(reason: SeenInDifferentCalls, finding: Finding, snapshot: Snapshot) -> Passage:
    remedy = (
        "Pair every send with a receive, in the same order on both ranks."
        if reason.messages
        else "The ranks took different branches, or left a loop at different times. "
        "Decide it on all ranks together."
    )
    return Passage(f"the ranks are in different calls: {_sides(reason.sides)}", advice=[remedy])


@describe.register
def _waiting(reason: SeenWaiting, finding: Finding, snapshot: Snapshot) -> Passage:
    tries = advice.for_communication(reason.first) if reason.whole_world else []
    return Passage(_sides(reason.sides), advice=tries)


@describe.register
def _idle(reason: SeenIdle, finding: Finding, snapshot: Snapshot) -> Passage:
    return Passage(f"{words.ranks(reason.ranks, 'is idle', 'are all idle')}, at unknown lines")


@describe.register
def _not_moving(reason: NotSeenToMove, finding: Finding, snapshot: Snapshot) -> Passage:
    return Passage("the job is not seen to move")


def _have_exited(ranks: Sequence[int]) -> str:
    return words.ranks(ranks, "has exited", "have exited")


def _place(place: WaitPlace) -> str:
    """Return a place such as `in barrier at train.py:7`."""
    return (f"in {place.call}" if place.call else "on the GPU") + at(place.at)


def _who_waits(waiting: Set[int], awaited: int, place: WaitPlace | None) -> str:
    """Return the end of a headline, such as `; rank 0 waits for it in barrier at train.py:7`."""
    if not waiting:
        return ""
    text = f"; {words.ranks(waiting, 'waits', 'wait')} for {'it' if awaited == 1 else 'them'}"
    return f"{text} {_place(place)}" if place else text


def _sides(sides: Sequence[WaitingRanks]) -> str:
    shown, rest = sides[:_MAX_IN_HEADLINE], sides[_MAX_IN_HEADLINE:]
    parts = [f"{words.ranks(side.ranks, 'waits', 'wait')} {_place(side.place)}" for side in shown]
    return "; ".join(parts) + (f"; and {len(rest)} more places" if rest else "")


def with_caveats(incident: Incident, snapshot: Snapshot) -> Incident:
    """Add how long the job was sampled, what /proc shows without stacks, and how to learn more."""
    job = SampledJob(snapshot)
    time = words.duration(job.sampling.duration_s)
    alike: dict[str, list[int]] = {}
    for rank in job.stackless:
        alike.setdefault(condition(job, snapshot.ranks[rank]), []).append(rank)
    conditions = [words.sentence(f"{words.ranks(ranks)}: {text}") for text, ranks in alike.items()]
    return replace(
        incident,
        headline=f"{incident.headline} (seen for {time})",
        evidence=[
            *incident.evidence,
            *conditions[:_MAX_CONDITIONS],
            f"Not proven: {time} cannot tell a hang from one slow call.",
        ],
        advice=[*incident.advice, *ways_to_learn_more(job)],
    )


def ways_to_learn_more(job: SampledJob) -> list[str]:
    """Return the advice on how to find out what the samples leave unknown."""
    found = [job.sampling.remedy] if job.sampling.remedy and job.stackless else []
    found += ["Run attach on the job's other nodes too."] if job.elsewhere else []
    return [*found, "Look again, or for longer with --duration. Under hangwatch, more is known."]


def resource_use(samples: ProcessSamples) -> str:
    """Describe a process's use of the CPU and of I/O, if either is worth a mention."""
    parts = [f"{samples.use.cpu_share:.0%} CPU"] if motion.is_busy(samples) else []
    if samples.use.bytes_per_s >= 2**16:
        parts.append(f"{samples.use.bytes_per_s / 2**20:.1f} MiB/s")
    return ", ".join(parts)


def condition(job: SampledJob, state: RankState) -> str:
    """Describe a rank by what /proc alone shows, for when it has no stack."""
    process, samples = state.process, job.samples(state.process)
    if process.state == "stopped":
        return "stopped"
    sleep = next((text for part, text in _SLEEPS.items() if part in samples.sleeps_in), "idle")
    own = resource_use(samples) or sleep
    if process.awaited:
        own = f"waiting for {process.awaited.text}"
    busy = sum(map(job.is_busy, state.children))
    return f"{own}; {busy} of its {len(state.children)} children busy" if busy else own
