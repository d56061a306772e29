"""Words the findings about time that is lost to compiling, to garbage or to a rival thread."""

import re

from hangwatch.model import Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.overhead_reasons import TimeLost
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at
from hangwatch.runtime import words
from hangwatch.runtime.words import brief_duration as _time

_CHANGED_SHAPE = re.compile("size mismatch|stride mismatch|size\\(\\)")


@describe.register
def _time_lost(reason: TimeLost, finding: Finding, snapshot: Snapshot) -> Passage:
    trend, loss = reason.trend, reason.trend.loss
    where = "every rank" if reason.everyone and snapshot.size > 1 else words.ranks(reason.ranks)
    where += " in turn" if loss is not None and loss.in_turns else ""
    cause, evidence, advice = {"compile": _compiling, "gc": _garbage, "gil": _rival}[reason.kind](
        reason, f"on {where}{at(reason.place)}"
    )
    share = min(1.0, reason.cost_s / trend.now.length_s)
    headline = f"{cause} costs {_time(reason.cost_s)} a step, or {share:.0%} of the job's time"
    now = f"{_time(trend.now.length_s)} (steps {trend.now.first_step}-{trend.now.last_step})"
    pace = f"A step takes {now}."
    if trend.before is not None:
        since = "" if trend.since is None else f" before step {trend.since}"
        pace = f"A step took {_time(trend.before.length_s)}{since}, and now takes {now}."
    return Passage(headline, [pace, *evidence], [advice])


def _pauses(reason: TimeLost, what: str) -> list[str]:
    loss = reason.trend.loss
    if loss is None:
        return []
    steps = f"steps {loss.steps.first_step}-{loss.steps.last_step}"
    return [f"Of {steps}, {loss.pauses} {what}, usually for {_time(loss.pause_s)}."]


def _compiling(reason: TimeLost, where: str) -> tuple[str, list[str], str]:
    evidence = _pauses(reason, "stopped to compile")
    advice = "See what changes between calls. For torch.compile, TORCH_LOGS=recompiles tells."
    if reason.detail:
        why = re.sub(r"^\d+/\d+: ", "", reason.detail).partition("  #")[0]
        evidence.append(f"Dynamo's latest reason: {why}")
        advice = "Keep that value constant, or pass it as a tensor."
    if _CHANGED_SHAPE.search(reason.detail):
        advice = "Pad the inputs to a few fixed shapes, or compile with dynamic=True."
    return f"recompilation {where}", evidence, advice


def _garbage(reason: TimeLost, where: str) -> tuple[str, list[str], str]:
    evidence = _pauses(reason, "stopped for Python's garbage collector")
    advice = (
        "Call gc.freeze() once the data is loaded, or call gc.disable() and then gc.collect() "
        "now and then, in the same step on all ranks."
    )
    if reason.explicit:
        advice = "Call gc.collect() less often, and in the same step on all ranks."
    elif reason.place is not None:
        evidence.append("That line sets it off; how long it takes depends on all live objects.")
    return f"garbage collection {where}", evidence, advice


def _rival(reason: TimeLost, where: str) -> tuple[str, list[str], str]:
    evidence = (
        f"Other threads, above all {reason.detail}, hold the GIL for about "
        f"{reason.own_share:.0%} of the time. Training needs it back after every operator, so the "
        "training lines are only victims."
    )
    advice = "Move that thread's work to another process, or to calls that release the GIL."
    return f"a thread that holds the GIL {where}", [evidence], advice
