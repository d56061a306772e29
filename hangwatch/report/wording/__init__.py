"""Puts a verdict into words. Every sentence about a finding is written in this package.

The modules in `__all__` register one function for each reason with `passage.describe`. `causes`,
`suspects`, `gaps` and `stacks` word the parts that all verdicts share.
"""

from msgspec import UNSET

from hangwatch.model import INCIDENT_FORMAT, Incident, Snapshot
from hangwatch.model.findings import Verdict
from hangwatch.model.incident import INCIDENT_REVISION
from hangwatch.report.wording import (
    actors,
    advice,
    calls,
    exits,
    hardware,
    host,
    logs,
    network,
    overheads,
    ports,
    sampled,
    slowness,
    stalls,
    threads,
)
from hangwatch.report.wording.causes import with_cause
from hangwatch.report.wording.gaps import describe_gaps
from hangwatch.report.wording.passage import describe
from hangwatch.report.wording.stacks import describe_stacks
from hangwatch.report.wording.suspects import describe_suspects
from hangwatch.runtime import words

# Importing a module registers its functions.
__all__ = [
    "actors",
    "calls",
    "exits",
    "hardware",
    "host",
    "logs",
    "network",
    "overheads",
    "ports",
    "render",
    "sampled",
    "slowness",
    "stalls",
    "threads",
]


def render(verdict: Verdict, snapshot: Snapshot) -> Incident:
    """Return the incident for a verdict on this snapshot. The caller adds its times and notes.

    The text is about the finding that describes the job. A hardware fault that explains it leads
    the headline and gives the advice instead.
    """
    symptom = verdict.findings[-1]
    passage = with_cause(describe(symptom.reason, symptom, snapshot), symptom, snapshot)
    machine = hardware.describe_faults(verdict, snapshot)
    gave_up = words.ranks(symptom.gave_up, "gave up waiting, and failed only for that")
    incident = Incident(
        format=INCIDENT_FORMAT,
        revision=INCIDENT_REVISION,
        world=snapshot.world,
        kind=verdict.kind,
        phase=verdict.phase,
        step=verdict.step,
        proven=verdict.proven,
        crashed=verdict.crashed,
        advisory=verdict.advisory,
        headline="; ".join(filter(None, (machine.headline, passage.headline))),
        suspects=describe_suspects(verdict.suspects),
        waiting=sorted(verdict.waiting),
        calls=passage.calls,
        parting=calls.divergence_table(symptom.divergence),
        evidence=[
            *calls.divergence_lines(symptom.divergence),
            *threads.thread_wait_lines(symptom.thread_waits),
            *passage.evidence,
            *([words.sentence(gave_up)] if symptom.gave_up else []),
            *machine.evidence,
            *hardware.gpu_lines(verdict.gpus, snapshot),
        ],
        stacks=describe_stacks(verdict.stacks),
        unknown=describe_gaps((*verdict.findings[0].gaps, *verdict.gaps)),
        advice=list(machine.advice)
        or [*threads.order_advice(symptom), *passage.advice, *hardware.gpu_advice(verdict.gpus)],
        bad_nodes=verdict.bad_nodes,
        odd_readings=hardware.odd_readings(verdict, snapshot) or UNSET,
    )
    incident.advice.extend(advice.for_unseen_work(snapshot))
    if snapshot.log is not None:
        incident = logs.with_log(incident, symptom, snapshot.log)
    return sampled.with_caveats(incident, snapshot) if snapshot.coverage.samples else incident
