"""Words the findings about slow steps."""

from hangwatch.model import Lag, Parts, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import Slowdown, SlowSteps, Straggler
from hangwatch.model.steps import GpuLag
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at
from hangwatch.runtime import words
from hangwatch.runtime.words import brief_duration as _time

# For each part of a step: how the headline names it, and the advice.
_PARTS = {
    "data": (
        "waiting for data",
        "Look for reads that cost more as the index grows, a full cache, or a busy disk.",
    ),
    "communication": (
        "in communication or the backward pass",
        "No late rank was seen, so check the network: other traffic, and the links' errors.",
    ),
    "gpu": (
        "waiting for the GPU",
        "That line only waits. Look for GPU work that has grown, a slow GPU, or a slow network.",
    ),
    "compute": (
        "computing",
        "Look for what grows with each step at that line, such as a list or a cache.",
    ),
}
# For each measure of load: the text, and the factor that converts to the unit in it.
_MEASURES = {
    "gpu": ("GPU use from {:.0f}% to {:.0f}%", 1),
    "clock": ("the GPU's clock from {:.0f} to {:.0f} MHz", 1),
    "memory": ("memory from {:.0f} to {:.0f} MiB", 2**-20),
    "collections": ("full garbage collections from {:.0f} to {:.0f} a minute", 60),
    "faults": ("major page faults from {:.0f} to {:.0f} a second", 1),
    "disk": ("disk reads from {:.0f} to {:.0f} MiB/s", 2**-20),
}


@describe.register
def _slowdown(reason: Slowdown, finding: Finding, snapshot: Snapshot) -> Passage:
    trend, (part, advice) = reason.trend, _PARTS[reason.part]
    before_s, now_s = (trend.before or trend.now).length_s, trend.now.length_s
    growth = f"since step {trend.since}, from {_time(before_s)} to {_time(now_s)}"
    headline = f"steps have grown {now_s / before_s:.1f}x {growth}, {part}{at(reason.place)}"
    if trend.long_steps is not None:
        headline = f"frequent long steps have raised the mean {now_s / before_s:.1f}x {growth}"
        headline += f", {part}{at(reason.place)}"
        if reason.part in ("data", "compute"):
            advice = "See what that line does in the long steps alone, such as a retry or a flush."
    return _passage(reason, finding, headline, [], advice)


@describe.register
def _straggler(reason: Straggler, finding: Finding, snapshot: Snapshot) -> Passage:
    lag, ranks = reason.lag, words.ranks(reason.ranks)
    if reason.shown_by == "gpu waits" and lag.gpu is not None:
        return _slow_gpu(reason, lag.gpu, finding)
    if not lag.fixed:
        who = "a different rank each time holds"
        advice = "Even out the ranks' batches, and whatever else they do in turns."
    else:
        who = words.ranks(reason.ranks, "holds", "hold")
        who = who if reason.node is None else words.nodes([reason.node], f"({ranks}) holds")
        advice = "See what that rank alone has to do: its shard, its logging, its cores."
    if finding.bad_nodes or (lag.fixed and reason.node):
        advice = "Check that node's cooling, disks and other users, or run without it."
    came = f"{ranks.capitalize()} came" if lag.fixed else "Each in turn came"
    late_in = "the long steps" if reason.trend.long_steps else f"the last {lag.steps} steps"
    shown = {
        "arrivals": f"{came} late to the collectives of {late_in}.",
        "gpu clock": "Only its GPU has slowed down, so the steps' growth is put down to it.",
        "stacks": "By their stacks, the others have gained their time in waiting.",
    }[reason.shown_by]
    if reason.trend.long_steps:
        who = f"in frequent long steps, {who}"
    there = f"; it is slow{at(reason.place)}" if reason.place else ""
    return _passage(reason, finding, f"{who} the others back {_cost(lag)}{there}", [shown], advice)


def _slow_gpu(reason: Straggler, seen: GpuLag, finding: Finding) -> Passage:
    lag, ranks, one = reason.lag, words.ranks(reason.ranks), len(reason.ranks) == 1
    whose = ranks if reason.node is None else words.nodes([reason.node], f"({ranks})")
    who = (
        f"the GPU of {whose} is slow, and holds"
        if one
        else f"the GPUs of {whose} are slow, and hold"
    )
    call = f"; the others wait longest in {reason.call.op}{at(reason.place)}" if reason.call else ""
    shown = (
        f"In the last {lag.steps} steps, the other GPUs spent {seen.others_share:.0%} of their "
        f"time inside collectives, and {'this one' if one else 'these'} {seen.own_share:.0%}."
    )
    host = "late only by waiting for the GPU" if seen.hosts_late else "on time"
    cleared = f"{'Its host was' if one else 'Their hosts were'} {host}."
    advice = (
        "Check the GPU's clock, its other users, and whether the rank has more work than others."
    )
    if finding.bad_nodes:
        advice = "Check that node's cooling and power supply, or run without it."
    headline = f"{who} the job back {_cost(lag)}{call}"
    return _passage(reason, finding, headline, [f"{shown} {cleared}"], advice)


def _cost(lag: Lag) -> str:
    least = "at least " if lag.gpu is not None and lag.gpu.at_least else ""
    return f"by {least}{_time(lag.cost_s)} a step, which costs {lag.share:.0%} of the job's time"


def _passage(
    reason: SlowSteps, finding: Finding, headline: str, evidence: list[str], advice: str
) -> Passage:
    """Add what both kinds of slowness say: the parts of a step, the load, and slow workers."""
    trend, tries = reason.trend, [advice]
    if trend.before is not None:
        evidence = [_step_parts(trend.before, trend.now, trend.lag), *evidence]
    if long := trend.long_steps:
        of = f"Of steps {trend.now.first_step}-{trend.now.last_step}, {long.count}"
        took = f"took about {_time(long.length_s)}, and the others {_time(long.others_s)}"
        evidence = [*evidence, f"{of} {took}."]
    moved = []
    for change in reason.changes:
        text, factor = _MEASURES[change.what]
        moved.append(text.format(change.before * factor, change.now * factor))
    if reason.crowding is not None:
        moved.append("{:.0f} loader workers share {:.0f} cores".format(*reason.crowding))
    if moved:
        evidence = [*evidence, f"What moved with it: {'; '.join(moved)}."]
    if any(suspect.role != "rank" for suspect in finding.suspects):
        tries.append("More loader workers only hide a cost that grows. Mend that line.")
    return Passage(headline, evidence, tries)


def _step_parts(before: Parts, now: Parts, lag: Lag | None) -> str:
    waited_s = lag.cost_s if lag else 0.0
    data = [f"data {_change(before.data_s, now.data_s)}"] if now.data_s else []
    rest_s = max(0.0, now.length_s - max(now.data_s, waited_s))
    rest = f"the rest {_change(before.length_s - before.data_s, rest_s)}"
    parts = [*data, *([f"{_time(waited_s)} of waiting for a late rank"] if lag else []), rest]
    spans = f"steps {before.first_step}-{before.last_step} and {now.first_step}-{now.last_step}"
    whole = f"A step took {_time(before.length_s)}, and now {_time(now.length_s)}"
    return f"{whole} ({spans}): {', '.join(parts)}." if parts[1:] else f"{whole} ({spans})."


def _change(before_s: float, now_s: float) -> str:
    before, now = _time(before_s), _time(now_s)
    return f"unchanged at {now}" if before == now else f"from {before} to {now}"
