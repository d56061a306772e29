"""The sentences that every report on samples adds: what they cannot show, and how to learn more."""

from hangwatch.diagnosis import gpus, motion
from hangwatch.diagnosis.activity import SampledJob
from hangwatch.model import RankState
from hangwatch.model.samples import ProcessSamples
from hangwatch.report.wording.gaps import describe_gaps
from hangwatch.runtime import words

_MAX_LINES = 6
# What a sleep means, by a part of the name of the kernel function in which the process sleeps.
_SLEEPS = {
    "nanosleep": "in a timed sleep",
    "futex": "waiting for a lock or a collective",
    "pipe": "waiting on a pipe",
    "do_wait": "waiting for a child",
    "lock_inode": "waiting for a file lock",
    "poll": "waiting on a socket or a pipe",
}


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


def evidence(job: SampledJob) -> list[str]:
    """Return the condition of the ranks that have no stack to show, and why nothing is proven."""
    alike: dict[str, list[int]] = {}
    for rank, state in _stackless(job).items():
        alike.setdefault(condition(job, state), []).append(rank)
    lines = [words.sentence(f"{words.ranks(ranks)}: {text}") for text, ranks in alike.items()]
    time = words.duration(job.sampling.duration_s)
    return [*lines[:_MAX_LINES], f"Not proven: {time} cannot tell a hang from one slow call."]


def unknown(job: SampledJob) -> list[str]:
    """Return what the samples leave unknown, whatever the verdict."""
    snapshot = job.snapshot
    found = []
    if stackless := _stackless(job):
        problems = (job.samples(state.process).problem for state in stackless.values())
        why = next(filter(None, problems), "no Python runs")
        found.append(f"the stacks of {words.ranks(stackless)} ({why})")
    if elsewhere := _elsewhere(job):
        found.append(f"everything about {words.ranks(elsewhere)}: not found on this node")
    if not job.sampling.numbered:
        pids = ", ".join(str(state.process.pid) for state in snapshot.ranks.values())
        found.append(f"the ranks' own numbers: here they are in the order of starting (pid {pids})")
    calls = ", and the collectives' groups and sequence numbers" if snapshot.size > 1 else ""
    found.append(f"the step, how long it has been so{calls}")
    return found + describe_gaps(gpus.unread(snapshot))


def advice(job: SampledJob) -> list[str]:
    """Return the ways to learn what the samples leave unknown."""
    found = [job.sampling.remedy] if job.sampling.remedy and _stackless(job) else []
    found += ["Run attach on the job's other nodes too."] if _elsewhere(job) else []
    return [*found, "Look again, or for longer with --duration. Under hangwatch, more is known."]


def _stackless(job: SampledJob) -> dict[int, RankState]:
    return {rank: state for rank, state in job.snapshot.ranks.items() if state.process.main is None}


def _elsewhere(job: SampledJob) -> set[int]:
    return set(range(job.snapshot.size)) - job.snapshot.ranks.keys() - job.exited
