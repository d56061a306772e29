"""Makes records from a job's own folder, for a job that has left none, as in earlier versions."""

import contextlib
import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from hangwatch.model import Incident, history
from hangwatch.model.history import HISTORY_FORMAT, Fault, Outcome, Place, Run
from hangwatch.model.record import Record
from hangwatch.model.saved import DamagedFileError, UnreadableFileError
from hangwatch.report import loading
from hangwatch.runtime.errors import HangwatchError

_MAX_RANKS = 2**31


def is_incident(name: str) -> bool:
    return loading.INCIDENT_NAME.fullmatch(name) is not None


def read(path: str, names: list[str], skip: Callable[[str, str], None]) -> list[Run]:
    """Return the runs of the job whose folder has these files, in order.

    Only the last run is in `job.json`. The incidents that it does not list make an earlier run.
    """
    incidents: dict[int, Incident] = {}
    for match in filter(None, map(loading.INCIDENT_NAME.fullmatch, sorted(names))):
        try:
            incidents[int(match[1])] = incident = loading.load_incident(Path(path, match[0]))
            _unix_time(incident.time, path)
        except (HangwatchError, UnreadableFileError) as error:
            incidents.pop(int(match[1]), None)
            skip(f"{path}/{match[0]}", _reason(error))
    runs, record_path = [], f"{path}/{loading.RECORD_NAME}"
    try:
        if record := loading.load_record(record_path):
            runs.append(_last_run(path, record, incidents, names))
            incidents = {n: one for n, one in incidents.items() if n not in record.incidents}
    except UnreadableFileError as error:
        skip(record_path, str(error))
    if incidents:
        runs.insert(0, _earlier_run(path, list(incidents.values()), runs[0] if runs else None))
    return runs


def _reason(error: Exception) -> str:
    return str(error.__context__ if isinstance(error, HangwatchError) else error)


def _unix_time(text: str, path: str) -> float:
    """Return the time in a timestamp. A file that has none is as old as its folder."""
    try:
        moment = datetime.fromisoformat(text).timestamp() if text else os.stat(path).st_mtime
    except (ValueError, OverflowError, OSError):
        moment = -1.0
    if not 0 <= moment <= 2**33:
        raise DamagedFileError(f"{text[:40]!r} is no time")
    return moment


def _fault(path: str, incident: Incident) -> Fault:
    return Fault(
        kind=incident.kind,
        effect=history.effect_of(incident.crashed, incident.advisory),
        time=_unix_time(incident.time, path),
        open=not (incident.resolved or incident.advisory),
        places=history.places_of(
            (one.rank, one.role != "rank", Place(one.file, one.line, one.function))
            for one in incident.suspects
            if one.file is not None and one.line is not None
        ),
        bad_nodes=incident.bad_nodes,
    )


def _last_run(path: str, record: Record, incidents: dict[int, Incident], names: list[str]) -> Run:
    if not (0 <= record.size < _MAX_RANKS and all(0 <= s < 1e9 for s in record.phases_s.values())):
        raise DamagedFileError("its size or its times are out of range")
    own = {number: one for number, one in incidents.items() if number in record.incidents}
    faults = [_fault(path, incident) for incident in own.values()]
    started = _unix_time(record.started, path)
    ended = _unix_time(record.ended, path) if record.ended else None
    updated = ended or max([started + sum(record.phases_s.values()), *(f.time for f in faults)])
    gpu_s = dict.fromkeys(history.USES, 0.0)
    for phase, spent_s in record.phases_s.items():
        gpu_s[history.use_of(phase)] += spent_s * record.size
    for (number, incident), fault in zip(own.items(), faults, strict=True):
        # A launcher may have restarted the ranks, which then trained on to the end.
        went_on = incident.step is not None and record.steps > incident.step + 1
        fault.open &= not (went_on and ended and not record.failed and fault is faults[-1])
        fault.open &= not any(other.world > incident.world for other in own.values())
        if fault.effect == "hang":
            lost_s = (incident.stalled_for_s or 0.0) + (updated - fault.time if fault.open else 0.0)
            history.reassign(gpu_s, lost_s * record.size, incident.phase, "stalls")
        elif incident.kind in ("slowdown", "straggler"):
            lost_s = _slowness_s(Path(path, f"snapshot-{number:04}.json"), incident, record)
            history.reassign(gpu_s, lost_s * record.size, incident.phase, "slowness")
    stopped = any(name.startswith("standing-") for name in names)
    plain: Outcome = "crashed" if record.failed else "finished" if ended else "unknown"
    return Run(
        format=HISTORY_FORMAT,
        id=path,
        job=record.name,
        scope="slurm" if record.slurm else path,
        host=record.host,
        started=started,
        updated=updated,
        outcome=_outcome(faults, "interrupted" if stopped and plain != "finished" else plain),
        ended=ended is not None,
        script=record.setup.get("script"),
        ranks=record.size,
        hosts=list(record.nodes) or [record.host],
        gpu_s=gpu_s,
        faults=faults,
    )


def _slowness_s(snapshot_path: Path, incident: Incident, record: Record) -> float:
    """Return the time that slow steps have lost. When they became quick again was not saved."""
    with contextlib.suppress(UnreadableFileError):
        snapshot = loading.load_snapshot(snapshot_path)
        if snapshot is not None and (trend := snapshot.trend) is not None:
            last_step = max(trend.now.last_step, 0 if incident.resolved else record.steps)
            return history.lost_s(trend, last_step)
    return 0.0


def _outcome(faults: list[Fault], otherwise: Outcome) -> Outcome:
    effects = {fault.effect for fault in faults if fault.open}
    return "hung" if "hang" in effects else "crashed" if effects else otherwise


def _earlier_run(path: str, incidents: list[Incident], later: Run | None) -> Run:
    """Return a run of which only its incidents are known, and so not its length."""
    faults = [_fault(path, incident) for incident in incidents]
    suspects = [suspect for incident in incidents for suspect in incident.suspects]
    named = [*incidents[-1].waiting, *(one.rank for one in suspects if one.rank is not None)]
    started = min(fault.time for fault in faults)
    ranks = 1 + max((rank for rank in named if 0 <= rank < _MAX_RANKS), default=-1)
    return Run(
        format=HISTORY_FORMAT,
        id=f"{path} before",
        job=later.job if later else Path(path).absolute().name,
        scope=later.scope if later else path,
        host="",
        started=min(started, later.started) if later else started,
        updated=max(fault.time for fault in faults),
        outcome=_outcome(faults, "unknown"),
        ended=True,
        ranks=0 if later else ranks,
        hosts=sorted({suspect.host for suspect in suspects if suspect.host}),
        faults=faults,
    )
