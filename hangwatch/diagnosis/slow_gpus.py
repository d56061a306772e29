"""Tells a slow host from a slow GPU, and from a host whose lateness does no harm.

With NCCL a host only queues its calls. One that reaches them late holds up nobody for as long as
its GPU has work, and it may be late only because it waits for that GPU, as with
`if rank == 0: print(loss.item())`.
"""

from collections import Counter, defaultdict
from itertools import groupby
from statistics import median

from msgspec.structs import replace

from hangwatch.diagnosis import gpus
from hangwatch.diagnosis.reading import place
from hangwatch.model import Call, Frame, Lag, Period, RankState, Snapshot, Trend
from hangwatch.model.backends import traits_of
from hangwatch.model.steps import Loss, channel_code
from hangwatch.model.suspects import Called, Suspect

_IDLE_WHEN_FED, _IDLE_WHEN_STARVED = 0.1, 0.2  # shares of a GPU's time
_LEAST_WAIT = 0.1
_PEERS = 16

# The share of its time that a host spends not awaiting its GPU, by line and by whether it fetches.
_Work = dict[tuple[Frame, bool], float]


class Hosts:
    """Judges whether late hosts are what keeps their GPUs from working."""

    def __init__(self, snapshot: Snapshot, states: list[RankState]) -> None:
        self._states = states
        readings = gpus.by_rank(snapshot)
        users = Counter(gpu.uuid for gpu in readings.values())
        # The use of a GPU that several ranks share says nothing about any one of them.
        self._sole_users = {rank for rank, gpu in readings.items() if users[gpu.uuid] == 1}

    def to_blame(self, lag: Lag, trend: Trend) -> Lag | None:
        """Return the part of a lag that may be the hosts' fault, or None if they are cleared."""
        late, peers = _split(self._states, lag)
        if not late or not all(map(_uses_nccl, late)):
            return lag
        if not lag.fixed:
            # Each turn idles one GPU, too briefly to show. But hosts that never wait for their GPUs
            # are far enough ahead to make up for their turns.
            ahead = median(_gpu_wait(state.periods[1]) for state in late) < _LEAST_WAIT
            return None if ahead and (self._idle_share(late) or 0.0) < _IDLE_WHEN_FED else lag
        theirs = [_host_work(peer) for peer in peers[:_PEERS]]
        guilty = [state for state in late if not self._is_cleared(state, theirs, lag)]
        if not guilty:
            return None
        ranks = lag.ranks if len(guilty) == len(late) else [state.beat.rank for state in guilty]
        # The other hosts may be whole steps ahead, which overstates the cost.
        growth = 1 - trend.before.length_s / trend.now.length_s if trend.before else None
        share = min(s for s in (lag.share, growth, self._idle_share(guilty)) if s is not None)
        return replace(lag, ranks=ranks, cost_s=lag.cost_s * share / lag.share, share=share)

    def make_up_for(self, loss: Loss) -> bool:
        """Return whether the GPUs may have had queued work all through their hosts' pauses."""
        paused = [s for s in self._states if loss.ranks is None or s.beat.rank in loss.ranks]
        if not any(_uses_nccl(state) or "gpu" in state.periods[1].vitals for state in paused):
            return False
        idle = self._idle_share(paused)
        if idle is None:  # A host is seldom ahead by more than a step.
            return loss.pause_s < loss.steps.length_s - loss.cost_s
        turns = len(loss.ranks or paused) if loss.in_turns else 1
        return idle < loss.cost_s / loss.steps.length_s / turns / 2

    def _is_cleared(self, state: RankState, theirs: list[_Work], lag: Lag) -> bool:
        """Return whether a rank's GPU always has work, or its host only waits more than others."""
        idle = self._idle_share([state])
        if idle is not None and not _IDLE_WHEN_FED <= idle < _IDLE_WHEN_STARVED:
            return idle < _IDLE_WHEN_FED
        own = _host_work(state)
        usual = {key: median([work.get(key, 0.0) for work in theirs] or [0.0]) for key in own}
        extra = sum(max(0.0, own[key] - usual[key]) for key in own)
        return _gpu_wait(state.periods[1]) >= _LEAST_WAIT and extra < lag.share / 2

    def _idle_share(self, states: list[RankState]) -> float | None:
        """Return the share of the time in which these ranks' GPUs ran no kernel, if it is known."""
        known = (state for state in states if state.beat.rank in self._sole_users)
        uses = [use for s in known if (use := s.periods[1].vitals.get("gpu")) is not None]
        return 1 - median(uses) / 100 if uses else None


def gained_wait_s(states: list[RankState], trend: Trend) -> float:
    """Return how much longer in each step a usual rank now waits for its GPU."""
    then_s, now_s = (trend.before or trend.now).length_s, trend.now.length_s
    return median(
        _gpu_wait(s.periods[1]) * now_s - _gpu_wait(s.periods[0]) * then_s for s in states
    )


def could_be_timed(states: list[RankState]) -> bool:
    """Return whether start events would let the GPUs be compared. Those of a pipeline are not."""
    channels = {count.channel for state in states for count in state.beat.counts}
    in_pipeline = any(channel.kind == "pair" for channel in channels)
    has_events = any(traits_of(channel.backend).has_start_events for channel in channels)
    return len(states) > 1 and has_events and not in_pipeline


def awaited_call(state: RankState, lag: Lag) -> Call | None:
    """Return the call in which the others' GPUs wait most, as this rank last made it."""
    if lag.gpu is None:
        return None
    keys = {
        c.channel.key for c in state.beat.counts if channel_code(c.channel.key) == lag.gpu.channel
    }
    calls = (call for call in state.calls if call.channel in keys)
    # The oldest step may have lost its first calls.
    steps = [list(made) for _, made in groupby(calls, key=lambda call: call.step)][1:]
    position = lag.gpu.position
    return next((made[position] for made in reversed(steps) if len(made) > position), None)


def have_own_role(states: list[RankState], lag: Lag) -> bool:
    """Return whether the late ranks make the awaited call from other lines than all who wait.

    They then run other code, as a learner does beside its actors, and may be meant to take longer.
    """
    late, peers = (
        {place(call.site) for state in side if (call := awaited_call(state, lag))}
        for side in _split(states, lag)
    )
    return bool(late and peers) and late.isdisjoint(peers)


def suspect(state: RankState, call: Call | None) -> Suspect:
    """Return a rank whose GPU is slow, placed at the call that it reaches late."""
    beat = state.beat
    if call is None:
        return Suspect(beat.rank, "slow gpu", beat.host, beat.pid)
    return Suspect(beat.rank, "slow gpu", beat.host, beat.pid, place(call.site), (Called(call),))


def _split(states: list[RankState], lag: Lag) -> tuple[list[RankState], list[RankState]]:
    late = set(lag.ranks)
    return [s for s in states if s.beat.rank in late], [
        s for s in states if s.beat.rank not in late
    ]


def _uses_nccl(state: RankState) -> bool:
    return any(traits_of(count.channel.backend).uses_nccl for count in state.beat.counts)


def _gpu_wait(period: Period) -> float:
    return sum(share.share for share in period.own if share.awaits_gpu)


def _host_work(state: RankState) -> _Work:
    work: _Work = defaultdict(float)
    for share in state.periods[1].own:
        if not share.awaits_gpu:
            work[share.frame, share.fetching] += share.share
    return work
