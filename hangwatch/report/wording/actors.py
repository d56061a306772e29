"""Words the findings about the driver, the actors and the tasks of a Ray job."""

from collections import Counter
from collections.abc import Iterable

from hangwatch.model import Snapshot
from hangwatch.model.actor_reasons import ActorsHeld, Hop, WorkerDied
from hangwatch.model.actors import Shortage, Work
from hangwatch.model.findings import Finding
from hangwatch.model.suspects import RayName
from hangwatch.report.wording import advice
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at, ended, ray_name, ray_names
from hangwatch.report.wording.stalls import doing
from hangwatch.runtime import words

_MAX_WORK = 3
_WITHIN = {"node": "on the best node", "cluster": "in the cluster", "group": "in its bundle"}
_READ_LOG = "Read that worker's log in Ray's session folder, and dmesg for an OOM kill."
_ADVICE = {
    "cycle": (
        "An actor runs one call at a time, so it cannot answer while it waits. Pass the reference "
        "on instead of waiting for it, or give the actor a max_concurrency above 1."
    ),
    "uncalled": (
        "Call the method on every rank first, and then wait for all of them in one ray.get."
    ),
    "returned": "Find the branch by which it has returned, and decide it on all ranks together.",
    "raised": "Wait for all ranks in one ray.get, which raises the first error at once.",
    "unseen": (
        "Install hangwatch at the same path on every node, and leave it on the PYTHONPATH of each "
        "runtime_env. An actor that another job has created is never watched."
    ),
}


@describe.register
def _held(reason: ActorsHeld, finding: Finding, snapshot: Snapshot) -> Passage:
    evidence = [words.sentence(_hop(hop, reason)) for hop in reason.hops]
    evidence += _queued_lines(reason.work)
    evidence += ["Proven: none of these waits has a timeout."] if finding.proven else []
    tries = [_ADVICE[reason.how]] if reason.how in _ADVICE else []
    if reason.how == "queued":
        tries = [_queued_advice(reason.work)]
    elif reason.how == "stuck":
        tries = advice.for_obstacles(reason.stuck.obstacles)
    return Passage(_headline(reason), evidence, tries)


@describe.register
def _died(reason: WorkerDied, finding: Finding, snapshot: Snapshot) -> Passage:
    return Passage(
        f"{ray_name(reason.name)} {ended(reason.fate)}; the driver failed for that",
        advice=[_READ_LOG] if reason.fate.how in ("killed", "unknown") else [],
    )


def _headline(reason: ActorsHeld) -> str:
    who, one = ray_names(reason.names), len(reason.names) == 1
    waits, it = ("waits", "it") if one else ("wait", "them")
    if reason.how == "cycle":
        return f"{who} {waits} for {'itself' if one else 'each other'}"
    if reason.how == "queued":
        return f"{who} {waits} for {works(reason.work)}, which Ray cannot schedule{_short(reason)}"
    if reason.how == "unseen":
        return f"{who} {waits} for {works(reason.work)}, which no watched process runs"
    if reason.how in ("uncalled", "absent"):
        missing = f"{ray_names(reason.idle)} has" if len(reason.idle) == 1 else "its peers have"
        return f"{who} {waits} for a rank in {reason.hops[-1].call}, but {missing} not been called"
    waiters = tuple(dict.fromkeys(hop.waiter for hop in (*reason.hops[:1], *reason.hops[-1:])))
    waiting = "; nothing else in the job makes progress"
    if reason.work:
        waiting = f"; {works(reason.work)} cannot start until resources are free"
    elif waiters:
        if reason.guessed and (awaited := reason.hops[-1].target):
            it = ray_name(awaited)
        waiting = f"; {ray_names(waiters)} {'wait' if waiters[1:] else 'waits'} for {it}"
    if reason.how == "raised":
        return f"a task of {who} has raised an exception{waiting}"
    if reason.how == "returned":
        last = reason.hops[-1]
        return f"{who} returned from {last.waiter.task} without calling {last.call}{waiting}"
    how = doing(reason.stuck.standstill) if reason.stuck.standstill else ""
    return f"{who} {'is' if one else 'are'} stuck{how}{waiting}"


def _hop(hop: Hop, reason: ActorsHeld) -> str:
    target = _with_task(hop.target) if hop.target else works(reason.work) or "its peers"
    idle = ", which is idle" if hop.target in reason.idle else ""
    call = "an await" if hop.call == "await" else hop.call
    return f"{ray_name(hop.waiter)} waits in {call}{at(hop.place)} for {target}{idle}"


def _with_task(name: RayName) -> str:
    return ray_name(name) + (
        f" to finish {name.task}" if name.task and name.kind == "actor" else ""
    )


def _work(work: Work) -> str:
    if work.kind == "group":
        return "a placement group"
    noun = "actor" if work.kind == "actor" else "call" if work.actor else "task"
    return f"{noun} {work.name}" if work.name else f"{'an' if noun == 'actor' else 'a'} {noun}"


def works(awaited: Iterable[Work]) -> str:
    """Name a few kinds of the awaited work, such as `task score, actor Rollout`."""
    return ", ".join(list(dict.fromkeys(map(_work, awaited)))[:_MAX_WORK])


def _short(reason: ActorsHeld) -> str:
    lacking = dict.fromkeys(lack.resource for work in reason.work for lack in work.lacks)
    return f" for lack of {' and '.join(list(lacking)[:_MAX_WORK])}" if lacking else ""


def _amounts(needs: dict[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in needs.items())


def _lack(lack: Shortage) -> str:
    there = f"{lack.free:g} of {lack.total:g} free {_WITHIN[lack.within]}"
    return f"{lack.needed:g} {lack.resource} ({there if lack.total else 'the cluster has none'})"


def _queued_lines(works: tuple[Work, ...]) -> list[str]:
    lines: Counter[str] = Counter()
    for work in {(w.actor or w.id): w for w in works if w.queued}.values():
        whose = "" if work.kind == "group" else "the placement group of "
        name = f"{whose}{_work(work)} with {work.bundles} bundles" if work.bundles else _work(work)
        needs = " and ".join(map(_lack, work.lacks)) or f"{_amounts(work.needs)}, and that is free"
        lines[f"Pending: {name.replace('1 bundles', '1 bundle')}, which needs {needs}"] += 1
    return [
        f"{line}{f' ({count} of them)' * (count > 1)}."
        for line, count in lines.most_common(_MAX_WORK)
    ]


def _queued_advice(works: tuple[Work, ...]) -> str:
    if any(work.is_infeasible for work in works):
        return "Ask for less, or add a node that has it. `ray status` shows what the cluster has."
    if any(work.lacks for work in works):
        return (
            "Other actors, placement groups or jobs hold those resources. End some, or add nodes."
        )
    return "Check its labels, node affinity and placement strategy, and the log of its runtime_env."
