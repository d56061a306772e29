"""What `attach` and `analyze` print when the diagnosis finds no fault."""

from hangwatch.diagnosis import gpus
from hangwatch.diagnosis.activity import SampledJob
from hangwatch.diagnosis.reading import place
from hangwatch.diagnosis.verdict import missing_readings
from hangwatch.model import RankState, Snapshot
from hangwatch.model.logs import Log
from hangwatch.report.text import columns, wrapped
from hangwatch.report.wording import logs, sampled
from hangwatch.report.wording.gaps import describe_gaps
from hangwatch.report.wording.hardware import gpu_lines
from hangwatch.report.wording.phrases import where
from hangwatch.runtime import words

_MAX_ROWS = 16
_ACTIVITIES = {
    "moves": "moves",
    "gpu": "waits for its GPU",
    "left": "has left its script",
    "polls": "polls",
    "stuck": "stands still",
}


def render(snapshot: Snapshot) -> str:
    """Say what the snapshot shows instead of a fault, and what it leaves unknown."""
    if snapshot.coverage.samples:
        return _of_samples(SampledJob(snapshot))
    if snapshot.log is not None:
        return _of_log(snapshot.log)
    line = f"No fault in the dumps of {words.ranks(snapshot.ranks)}: their calls match and finish."
    missing = set(range(snapshot.size)) - set(snapshot.ranks)
    return f"{line}\n" + (f"Unknown: {words.ranks(missing)}, with no dump.\n" if missing else "")


def remark(snapshot: Snapshot) -> str | None:
    """Return a line to go with a JSON `null`, where that may also mean "cannot tell"."""
    if snapshot.log is not None:
        return _log_headline(snapshot.log)
    return _headline(SampledJob(snapshot)) if snapshot.coverage.samples else None


def _log_headline(log: Log) -> str:
    if len(log.files) == 1 and log.last_line is None:
        return "the log is empty"
    ending = logs.end_from_outside(log)
    where = "the log's last run" if log.earlier else "the log"
    return f"no fault in {where}" + (f": the job {ending}" if ending else "")


def _of_log(log: Log) -> str:
    evidence = list(logs.outside_claims(log))
    unknown = "whether the job has finished, still runs or hangs: a hang prints nothing"
    if evidence:
        unknown = "whether the job was still making progress"
        if log.silence is None:
            unknown += ": its last lines carry no time"
        elif log.silence.may_be_zone:
            unknown += ": that silence is whole hours, so it may be only a difference of time zones"
    elif log.last_line:
        evidence = logs.claim(log, "It ends with", log.last_line)
    lines = [*evidence, *logs.earlier_run(log)], [f"Unknown: {unknown}.", f"Try: {logs.NEXT_TIME}"]
    sections = [[f"hangwatch: {_log_headline(log)}"], *(list(wrapped(part)) for part in lines)]
    return "\n\n".join("\n".join(section) for section in sections if section) + "\n"


def _headline(job: SampledJob) -> str:
    time = words.duration(job.sampling.duration_s)
    moving = job.ranks("moves")
    if not job.snapshot.ranks:
        return "no hang: the job's ranks have ended while they were looked at"
    if not moving and job.sampling.exited_meanwhile:
        return f"no hang yet: a rank has exited during these {time}, so look again"
    if not moving:
        busy = words.ranks(job.ranks("busy"), "is busy", "are busy")
        return f"cannot tell without stacks: {busy}, which may be work or a spin (seen for {time})"
    text = words.ranks(moving, "moves", "move")
    if waiting := job.ranks("calls", "gpu", "polls"):
        text = words.ranks(moving, "works", "work")
        text += f" while {words.ranks(waiting, 'waits', 'wait')}"
    if still := job.ranks("stuck"):
        text += f", though {words.ranks(still, 'stands still', 'stand still')}"
    return f"no hang: {text} (seen for {time})"


def _of_samples(job: SampledJob) -> str:
    sections = [[f"hangwatch: {_headline(job)}"]]
    if job.snapshot.ranks:
        unknown = describe_gaps([*job.gaps(), *missing_readings(job.snapshot)])
        if moving := job.ranks("moves"):
            endless = f"whether {words.ranks(moving)} will finish: an endless loop moves too"
            unknown.insert(0, endless)
        sections += [
            _table(job),
            [
                *wrapped(gpu_lines(gpus.overview(job.snapshot, set()), job.snapshot)),
                *wrapped([f"Unknown: {item}." for item in unknown]),
                *wrapped([f"Try: {item}" for item in sampled.ways_to_learn_more(job)]),
            ],
        ]
    return "\n\n".join("\n".join(words.plain(t).rstrip() for t in s) for s in sections) + "\n"


def _table(job: SampledJob) -> list[str]:
    """Return a row for each set of ranks that do the same at one place, the smallest sets first."""
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, state in job.snapshot.ranks.items():
        alike.setdefault(_place_and_activity(job, rank, state), []).append(rank)
    if job.exited:
        alike["-", "exited"] = sorted(job.exited)
    groups = sorted(alike.items(), key=lambda item: len(item[1]))
    rows = [[words.ranks(ranks), *map(words.plain, row)] for row, ranks in groups[:_MAX_ROWS]]
    more = [f"  and {len(groups) - _MAX_ROWS} more places"] if groups[_MAX_ROWS:] else []
    return [*(f"  {line}" for line in columns(rows)), *more]


def _place_and_activity(job: SampledJob, rank: int, state: RankState) -> tuple[str, str]:
    if state.process.main is None:
        return f"pid {state.process.pid}", sampled.condition(job, state)
    activity, frame = job.activities[rank], place(state.process.stack)
    doing = f"waits in {activity.call}" if activity.call else _ACTIVITIES.get(activity.kind, "")
    use = sampled.resource_use(job.samples(state.process))
    doing += f", {use}" if use and job.ranks("moves") == {rank} else ""
    doing += ", holding the GIL" if state.process.holds_gil else ""
    return f"{where(frame)} {frame.function}" if frame else "no line of the user's", doing
