"""Adds up the records: joins the runs of each job, and counts outcomes, hours and places."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import get_args

from msgspec.structs import replace

from hangwatch.history import nodes
from hangwatch.model.history import USES, JobSummary, Outcome, Overview, PlaceSummary, Run

# In these faults the ranks merely happened to be at their lines when the hardware failed.
_NOT_THE_LINE = ("node_lost", "communication_stall")
# A fault that blames more nodes lies in something that they share, such as a switch or an address.
_MOST_BAD_NODES = 2
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def summarise(runs: Iterable[Run], since: float = 0.0) -> Overview:
    """Return the overview of the jobs that still ran at or after the Unix time `since`."""
    by_job: defaultdict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in _with_witnesses(sorted(runs, key=lambda run: run.started)):
        by_job[run.scope, run.job].append(run)
    chosen = [own for own in by_job.values() if any(run.updated >= since for run in own)]
    jobs = [_job(own) for own in chosen]
    outcomes = Counter(job.outcome for job in jobs)
    spent = [run.gpu_s for own in chosen for run in own]
    judged = nodes.judge(jobs)
    # The names go into a shell, and records may come from anyone.
    suspects = sorted(n.host for n in judged if n.suspect and _PLAIN_NAME.fullmatch(n.host))
    return Overview(
        jobs=jobs,
        outcomes={outcome: outcomes[outcome] for outcome in get_args(Outcome)},
        gpu_hours={use: _hours(sum(gpu_s.get(use, 0.0) for gpu_s in spent)) for use in USES},
        places=_places(chosen),
        nodes=judged,
        too_few_to_tell=nodes.too_few_to_tell(jobs, judged),
        exclude=f"--exclude={','.join(suspects)}" if suspects else None,
    )


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 6)


def _with_witnesses(runs: list[Run]) -> list[Run]:
    """Complete the records of lost head nodes from what the other nodes saw. `runs` are in order.

    A node that is itself cut off also misses its head. So a witness is believed only if the head
    had stopped writing by then, and had found no fault of its own.
    """
    heads = [run for run in runs if not run.witness]
    by_meeting = defaultdict(list)
    for index, head in enumerate(heads):
        by_meeting[head.meeting].append(index)
    for witness in (run for run in runs if run.witness and run.faults and run.meeting):
        fault, met = witness.faults[-1], by_meeting[witness.meeting]
        for index in [i for i in met if heads[i].started <= fault.time][-1:]:
            head = heads[index]
            if head.outcome == "unknown" and not head.ended and head.updated <= fault.time:
                # The witness may know the head only by its address.
                faults = [*head.faults, replace(fault, bad_nodes=[head.host])]
                heads[index] = replace(head, outcome=witness.outcome, faults=faults)
    return heads


def _job(runs: list[Run]) -> JobSummary:
    faults = [fault for run in runs for fault in run.faults]
    named = [fault.bad_nodes for fault in faults]  # A node that never came is in no run's hosts.
    # A batch script may end with a lone helper, which says nothing of how the training went.
    last = max(runs, key=lambda run: (min(run.ranks, 2), run.updated))
    return JobSummary(
        job=last.job,
        outcome=last.outcome,
        ranks=max(run.ranks for run in runs),
        script=last.script,
        started=runs[0].started,
        updated=max(run.updated for run in runs),
        runs=len(runs),
        hangs=sum(fault.effect == "hang" for fault in faults),
        gpu_hours=_hours(sum(sum(run.gpu_s.values()) for run in runs)),
        hosts=sorted(set().union(*named, *(run.hosts for run in runs))),
        bad_nodes=sorted({host for few in named if len(few) <= _MOST_BAD_NODES for host in few}),
    )


def _places(jobs: list[list[Run]]) -> list[PlaceSummary]:
    found: dict[tuple[str, int], PlaceSummary] = {}
    for runs in jobs:
        in_this_job = set()
        for fault in (fault for run in runs for fault in run.faults):
            if fault.effect != "hang" or fault.kind in _NOT_THE_LINE:
                continue
            for (file, line), function in {
                (p.file, p.line): p.function for p in fault.places
            }.items():
                new = PlaceSummary(file=file, line=line, function=function, count=0, jobs=0, last=0)
                place = found.setdefault((file, line), new)
                place.count += 1
                place.jobs += (file, line) not in in_this_job
                place.last = max(place.last, fault.time)
                in_this_job.add((file, line))
    return sorted(found.values(), key=lambda place: (-place.count, -place.last))
