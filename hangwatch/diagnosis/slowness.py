"""Explains steps that have grown slower, and a rank that holds the others back."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from hangwatch.diagnosis import advice, gpus, lines
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import where
from hangwatch.model import Frame, Lag, Parts, RankState, Snapshot, Suspect, Trend
from hangwatch.runtime import words

_time = words.brief_duration


def explain(snapshot: Snapshot, trend: Trend) -> Finding:
    states = [state for _, state in sorted(snapshot.ranks.items()) if state.periods]
    hot = {rank for rank, gpu in gpus.by_rank(snapshot).items() if gpu.throttled}
    lag = trend.lag or _slow_gpus(states, trend, hot) or _busy_few(states, trend)
    finding = _slowdown(states, trend) if lag is None else _straggler(states, trend, lag, hot)
    finding.phase, finding.step = "train", trend.now.last_step
    blamed = {suspect.rank for suspect in finding.suspects}
    suspects = [state for state in states if state.beat.rank in blamed]
    if trend.before is not None:
        finding.evidence.insert(0, _split(trend.before, trend.now, trend.lag))
    if moved := list(_moved(suspects, states)):
        finding.evidence.append(f"What moved with it: {'; '.join(moved)}.")
    if any(suspect.process != "rank" for suspect in finding.suspects):
        finding.advice.append("More loader workers only hide a cost that grows. Mend that line.")
    if finding.suspects and all(suspect.line is None for suspect in finding.suspects):
        finding.unknown.append(
            "the line: none of the user's stands out in the samples of the stack"
        )
    return finding


def _slowdown(states: list[RankState], trend: Trend) -> Finding:
    before = trend.before or trend.now
    suspects = [suspect for state in states for suspect in lines.by_gain(state, trend, [])]
    growth = f"{_time(before.length_s)} to {_time(trend.now.length_s)}"
    growth = f"since step {trend.since}, from {growth}"
    ratio = trend.now.length_s / before.length_s
    grew = "waiting for data" if _is_data(trend) else "computing"
    if not _is_data(trend) and any("in communication" in "".join(s.details) for s in suspects):
        grew = "in communication or the backward pass"
    return Finding(
        "slowdown",
        f"steps have grown {ratio:.1f}x {growth}, {grew}{_at(suspects)}",
        suspects,
        advice=[advice.for_slowness(grew)],
    )


def _is_data(trend: Trend) -> bool:
    before = trend.before or Parts(0, 0, 0.0, 0.0)
    return trend.now.data_s - before.data_s >= (trend.now.length_s - before.length_s) / 2


def _at(suspects: list[Suspect]) -> str:
    """The commonest place. A worker's is the cause of its rank's."""
    deepest = [s for s in suspects if s.process != "rank"] or suspects
    places = Counter(Frame(s.file, s.line, "", True) for s in deepest if s.file)
    return f" at {where(places.most_common(1)[0][0])}" if places else ""


def _straggler(states: list[RankState], trend: Trend, lag: Lag, hot: set[int]) -> Finding:
    late = [state for state in states if state.beat.rank in lag.ranks]
    if lag.fixed and late:
        # A rank that is late only because it waits in turn, as a later stage does, is a victim.
        least = min(map(_waiting, late))
        late = [state for state in late if _waiting(state) <= least + 0.2]
    ranks = [state.beat.rank for state in late] or lag.ranks
    peers = [state for state in states if state.beat.rank not in lag.ranks]
    if lag.fixed:
        suspects = [suspect for state in late for suspect in lines.by_gain(state, trend, peers)]
    else:
        suspects = lines.by_turns(late, trend, lag)
    cost = f"by {_time(lag.cost_s)} a step, which costs {lag.share:.0%} of the job's time"
    hosts = {state.beat.host for state in late}
    whole_node = len(late) > 1 and len(hosts) == 1 and all(s.beat.host not in hosts for s in peers)
    who = words.nodes(hosts, f"({words.ranks(ranks)}) holds") if whole_node and peers else ""
    who = who or words.ranks(ranks, "holds", "hold")
    finding = Finding(
        "straggler",
        f"{who if lag.fixed else 'a different rank each time holds'} the others back {cost}",
        suspects,
        waiting={state.beat.rank for state in peers},
    )
    finding.headline += _at(suspects).replace(" at ", "; it is slow at ", 1)
    throttled = lag.fixed and any(state.beat.rank in hot for state in late)
    if trend.lag is None and not throttled:
        finding.evidence.append("By their stacks, the others have gained their time in waiting.")
    elif trend.lag is None:
        finding.evidence.append(
            "Only its GPU has slowed down, so the steps' growth is put down to it."
        )
    else:
        how = words.ranks(ranks, "came").capitalize() if lag.fixed else "Each in turn came"
        finding.evidence.append(f"{how} late to the collectives of the last {lag.steps} steps.")
    if lag.fixed and ((whole_node and peers) or throttled):
        finding.bad_nodes = sorted(hosts)
        finding.advice = ["Check that node's cooling, disks and other users, or run without it."]
    elif lag.fixed:
        finding.advice = ["See what that rank alone has to do: its shard, its logging, its cores."]
    else:
        finding.advice = [
            "Even out the ranks' batches, and run the garbage collector on all at once."
        ]
    return finding


def _slow_gpus(states: list[RankState], trend: Trend, hot: set[int]) -> Lag | None:
    """With a slow GPU every CPU waits alike, so only its clock tells."""

    def slowed(state: RankState) -> bool:
        before, now = (period.vitals.get("clock", 0.0) for period in state.periods)
        return state.beat.rank in hot and 0 < now < 0.8 * before

    ranks = [state.beat.rank for state in states if slowed(state)]
    if trend.before is None or not 0 < len(ranks) <= len(states) / 2:
        return None
    cost_s = trend.now.length_s - trend.before.length_s
    return Lag(ranks, True, cost_s, cost_s / trend.now.length_s, 0)


def _busy_few(states: list[RankState], trend: Trend) -> Lag | None:
    """Most ranks have gained their time in communication, and a few elsewhere."""
    if trend.before is None:
        return None
    now_s, then_s = trend.now.length_s, trend.before.length_s
    waited = {
        s.beat.rank: (_waiting(s) * now_s - _waiting(s, 0) * then_s) / (now_s - then_s)
        for s in states
    }
    ranks = [rank for rank, share in waited.items() if share < 0.2]
    if not 0 < len(ranks) <= sum(share > 0.7 for share in waited.values()):
        return None
    return Lag(ranks, True, now_s - then_s, 1 - then_s / now_s, 0)


def _waiting(state: RankState, period: int = 1) -> float:
    return sum(share.share for share in state.periods[period].own if share.communicating)


def _split(before: Parts, now: Parts, lag: Lag | None) -> str:
    waited_s = lag.cost_s if lag else 0.0
    data = [f"data from {_time(before.data_s)} to {_time(now.data_s)}"] if now.data_s else []
    rest_s = max(0.0, now.length_s - max(now.data_s, waited_s))
    rest = f"the rest from {_time(before.length_s - before.data_s)} to {_time(rest_s)}"
    parts = [*data, *([f"{_time(waited_s)} of waiting for a late rank"] if lag else []), rest]
    spans = f"steps {before.first_step}-{before.last_step} and {now.first_step}-{now.last_step}"
    whole = f"A step took {_time(before.length_s)}, and now {_time(now.length_s)}"
    return f"{whole} ({spans}): {', '.join(parts)}." if parts[1:] else f"{whole} ({spans})."


def _moved(suspects: list[RankState], states: list[RankState]) -> Iterator[str]:
    def change(name: str) -> tuple[float, float] | None:
        pairs = [
            [p.vitals[name] for p in s.periods]
            for s in suspects
            if all(name in p.vitals for p in s.periods)
        ]
        return (median(p[0] for p in pairs), median(p[1] for p in pairs)) if pairs else None

    if (use := change("gpu")) and abs(use[0] - use[1]) >= 15:
        yield f"GPU use from {use[0]:.0f}% to {use[1]:.0f}%"
    if (clock := change("clock")) and clock[1] < 0.9 * clock[0]:
        yield f"the GPU's clock from {clock[0]:.0f} to {clock[1]:.0f} MHz"
    if (memory := change("memory")) and memory[1] > max(1.2 * memory[0], memory[0] + 2**26):
        yield f"memory from {memory[0] / 2**20:.0f} to {memory[1] / 2**20:.0f} MiB"
    if (full := change("collections")) and full[1] > 2 * full[0] + 0.1:
        yield f"full garbage collections from {60 * full[0]:.0f} to {60 * full[1]:.0f} a minute"
    if (faults := change("faults")) and faults[1] > 2 * faults[0] + 20:
        yield f"major page faults from {faults[0]:.0f} to {faults[1]:.0f} a second"
    if (disk := change("disk")) and disk[1] > 2 * disk[0] + 2**20:
        yield f"disk reads from {disk[0] / 2**20:.0f} to {disk[1] / 2**20:.0f} MiB/s"
    for state in suspects[:1]:
        neighbours = [s.periods[1].vitals for s in states if s.beat.host == state.beat.host]
        workers = sum(vitals.get("workers", 0) for vitals in neighbours)
        own, cores = (state.periods[1].vitals.get(name, 0) for name in ("workers", "cores"))
        # Ranks that are pinned to cores of their own do not share them.
        workers = own if cores < state.periods[1].vitals.get("all cores", 0) else workers
        if workers > cores > 0:
            yield f"{workers:.0f} loader workers share {cores:.0f} cores"
