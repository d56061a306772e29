"""Explains steps that have grown slower, and ranks that hold the others back."""

from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Literal

from msgspec.structs import replace

from hangwatch.diagnosis import gpus, overheads, slow_gpus, slow_lines
from hangwatch.model import Frame, Lag, Parts, RankState, Snapshot, Trend, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.gaps import Gap
from hangwatch.model.reasons import LoadChange, LoadMeasure, Slowdown, Straggler
from hangwatch.model.suspects import Suspect, TimeShare

# For each measure of load, whether a change from `before` to `now` is large enough to report.
_NOTABLE: dict[LoadMeasure, Callable[[float, float], bool]] = {
    "gpu": lambda before, now: abs(before - now) >= 15,
    "clock": lambda before, now: now < 0.9 * before,
    "memory": lambda before, now: now > max(1.2 * before, before + 2**26),
    "collections": lambda before, now: now > 2 * before + 0.1,
    "faults": lambda before, now: now > 2 * before + 20,
    "disk": lambda before, now: now > 2 * before + 2**20,
}


def explain(snapshot: Snapshot, trend: Trend) -> Finding | None:
    """Return a straggler if some ranks stand out from the others, and otherwise a slowdown.

    Return None if the steps have not risen, and the late ranks turn out to hold nobody up.
    """
    states = [state for _, state in sorted(snapshot.ranks.items()) if state.periods]
    hosts = slow_gpus.Hosts(snapshot, states)
    if trend.loss is not None:
        hidden = trend.before is None and hosts.make_up_for(trend.loss)
        return None if hidden else overheads.by_loss(states, trend, trend.loss, snapshot.size)
    found = _by_lines(states, trend, hosts, gpus.held_back(snapshot))
    return found and (overheads.by_rivals(found, states, snapshot.size) or found)


def _by_lines(
    states: list[RankState], trend: Trend, hosts: slow_gpus.Hosts, throttled: set[int]
) -> Finding | None:
    if lag := trend.lag:
        if (lag.gpu is None or lag.gpu.hosts_late) and (blamed := hosts.to_blame(lag, trend)):
            return _late_hosts(states, replace(trend, lag=blamed), blamed, throttled)
        if lag.gpu and (lag.gpu.explains_growth or not slow_gpus.have_own_role(states, lag)):
            return _late_gpus(states, trend, lag, throttled)
    if trend.since is None:
        return None
    trend = replace(trend, lag=None)
    lag = _slow_clocks(states, trend, throttled)
    if lag is None and (busy := _busy_few(states, trend)):
        lag = hosts.to_blame(busy, trend)
    return _slowdown(states, trend) if lag is None else _late_hosts(states, trend, lag, throttled)


def _slowdown(states: list[RankState], trend: Trend) -> Finding:
    suspects = [suspect for state in states for suspect in slow_lines.by_gain(state, trend, [])]
    before = trend.before or Parts(0, 0, 0.0, 0.0)
    half_s = (trend.now.length_s - before.length_s) / 2
    part: Literal["data", "communication", "gpu", "compute"] = "compute"
    if trend.now.data_s - before.data_s >= half_s:
        part = "data"
    elif slow_gpus.gained_wait_s(states, trend) >= half_s:
        part = "gpu"
    elif any(isinstance(f, TimeShare) and f.communicating for s in suspects for f in s.facts):
        part = "communication"
    untimed = part != "data" and not trend.gpus_timed and slow_gpus.could_be_timed(states)
    return Finding(
        "slowdown",
        Slowdown(trend, _usual_place(suspects), *_load(suspects, states), part),
        tuple(suspects),
        gaps=(*_gaps(suspects), *([gaps.SlowGpu()] if untimed else [])),
        phase="train",
        step=trend.now.last_step,
    )


def _late_gpus(states: list[RankState], trend: Trend, lag: Lag, throttled: set[int]) -> Finding:
    """Blame the ranks' GPUs. Their hosts' lines are left out, since those only wait."""
    late = [state for state in states if state.beat.rank in lag.ranks]
    calls = [slow_gpus.awaited_call(state, lag) for state in late]
    suspects = list(map(slow_gpus.suspect, late, calls))
    peers = [state for state in states if state.beat.rank not in lag.ranks]
    reason = Straggler(
        trend,
        _usual_place(suspects),
        *_load(suspects, states),
        lag=lag,
        ranks=tuple(lag.ranks),
        node=_whole_node(late, peers),
        shown_by="gpu waits",
        call=next(filter(None, calls), None),
    )
    # A GPU that is not throttled may only have more work, so its node is not blamed.
    bad_nodes = sorted({state.beat.host for state in late if state.beat.rank in throttled})
    return _straggler(reason, suspects, peers, bad_nodes)


def _late_hosts(states: list[RankState], trend: Trend, lag: Lag, throttled: set[int]) -> Finding:
    late = [state for state in states if state.beat.rank in lag.ranks]
    if lag.fixed and late:
        # A rank that is late only because it waits in turn, as a later stage does, is a victim.
        least = min(map(_waiting, late))
        late = [state for state in late if _waiting(state) <= least + 0.2]
    peers = [state for state in states if state.beat.rank not in lag.ranks]
    if lag.fixed:
        suspects = [found for state in late for found in slow_lines.by_gain(state, trend, peers)]
    else:
        suspects = slow_lines.by_turns(late, trend, lag)
    node = _whole_node(late, peers)
    slow_gpu = lag.fixed and any(state.beat.rank in throttled for state in late)
    reason = Straggler(
        trend,
        _usual_place(suspects),
        *_load(suspects, states),
        lag=lag,
        ranks=tuple([state.beat.rank for state in late] or lag.ranks),
        node=node,
        shown_by="arrivals" if trend.lag else "gpu clock" if slow_gpu else "stacks",
    )
    # Even if all of a node's ranks are late, it may only have the larger shards.
    hosts = sorted({state.beat.host for state in late if state.beat.rank in throttled})
    return _straggler(reason, suspects, peers, hosts if slow_gpu else [])


def _straggler(
    reason: Straggler, suspects: list[Suspect], peers: list[RankState], bad_nodes: list[str]
) -> Finding:
    return Finding(
        "straggler",
        reason,
        tuple(suspects),
        waiting=frozenset(state.beat.rank for state in peers),
        gaps=() if reason.shown_by == "gpu waits" else _gaps(suspects),
        bad_nodes=tuple(bad_nodes),
        phase="train",
        step=reason.trend.now.last_step,
    )


def _whole_node(late: list[RankState], peers: list[RankState]) -> str | None:
    """Return the host whose ranks are exactly the late ones, if there is one."""
    hosts = {state.beat.host for state in late}
    alone = len(late) > 1 and len(hosts) == 1 and bool(peers)
    return hosts.pop() if alone and all(state.beat.host not in hosts for state in peers) else None


def _usual_place(suspects: list[Suspect]) -> Frame | None:
    """Return the most common place. A slow worker is the cause of its rank's wait, so it wins."""
    deepest = [s for s in suspects if s.role != "rank"] or suspects
    places = Counter(Frame(s.file, s.line, "", True) for s in deepest if s.file)
    return places.most_common(1)[0][0] if places else None


def _gaps(suspects: list[Suspect]) -> tuple[Gap, ...]:
    return (gaps.SlowLine(),) if suspects and all(s.line is None for s in suspects) else ()


def _slow_clocks(states: list[RankState], trend: Trend, throttled: set[int]) -> Lag | None:
    """Find the few ranks whose GPU's clock has dropped. Their stacks look like all others."""

    def slowed(state: RankState) -> bool:
        before, now = (period.vitals.get("clock", 0.0) for period in state.periods)
        return state.beat.rank in throttled and 0 < now < 0.8 * before

    ranks = [state.beat.rank for state in states if slowed(state)]
    if trend.before is None or not 0 < len(ranks) <= len(states) / 2:
        return None
    cost_s = trend.now.length_s - trend.before.length_s
    return Lag(ranks, True, cost_s, cost_s / trend.now.length_s, 0)


def _busy_few(states: list[RankState], trend: Trend) -> Lag | None:
    """Find the few ranks that lose time outside communication, while the rest lose it waiting."""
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
    """Return the share of its time that a rank spends in communication, by default at present."""
    return sum(share.share for share in state.periods[period].own if share.communicating)


def _load(
    suspects: list[Suspect], states: list[RankState]
) -> tuple[tuple[LoadChange, ...], tuple[float, float] | None]:
    """Return the notable changes in the suspects' load, and any crowding of their workers."""
    ranks = {suspect.rank for suspect in suspects}
    blamed = [state for state in states if state.beat.rank in ranks]
    changes = []
    for name, is_notable in _NOTABLE.items():
        measured = [s.periods for s in blamed if all(name in p.vitals for p in s.periods)]
        if measured:
            before, now = (median(periods[i].vitals[name] for periods in measured) for i in (0, 1))
            changes += [LoadChange(name, before, now)] if is_notable(before, now) else []
    return tuple(changes), _crowding(blamed[0], states) if blamed else None


def _crowding(state: RankState, states: list[RankState]) -> tuple[float, float] | None:
    """Return the loader workers and the cores of a rank, if the workers outnumber the cores."""
    vitals = state.periods[1].vitals
    cores = vitals.get("cores", 0)
    pinned = cores < vitals.get("all cores", 0)  # It then shares no cores with its neighbours.
    sharing = [state] if pinned else [s for s in states if s.beat.host == state.beat.host]
    workers = sum(s.periods[1].vitals.get("workers", 0) for s in sharing)
    return (workers, cores) if workers > cores > 0 else None
