"""Decides from heartbeats whether a deadline has passed. Heartbeats carry ages, not times."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.coordinator.core.pace import Pace
from hangwatch.coordinator.core.worlds import World, Worlds
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat, Stall
from hangwatch.model.settings import Settings

MAX_STRETCH = 5  # Activity without progress stretches a timeout to at most this many times.
_MAX_WORK = 2**18


def timeout_of(beat: RankHeartbeat, settings: Settings, pace: Pace) -> tuple[float, bool]:
    """Return a rank's timeout in seconds, and whether the user has set it.

    A loop without steps may be a warm-up. So it gets at least the timeout of start-up, until it has
    run for that long. Even then only a timeout that the user has set replaces that one, since
    `auto` has learned nothing about this loop's pauses.
    """
    if beat.idle:
        return math.inf, False
    own = _phase_timeout(beat.phase, beat, settings, pace)
    if beat.looped_s is None:
        return own
    startup = _phase_timeout("startup", beat, settings, pace)
    return own if own[1] and beat.looped_s >= startup[0] else max(own, startup)


def _phase_timeout(
    phase: str, beat: RankHeartbeat, settings: Settings, pace: Pace
) -> tuple[float, bool]:
    timeout = beat.timeout_s or settings.timeout_for(phase)
    if timeout == "auto":
        return pace.timeout_s(phase, beat.compiling), False
    return (math.inf if timeout == "off" else float(timeout)), True


def exemption(
    world: World, worlds: Worlds, beats: Mapping[int, RankHeartbeat], now: float
) -> str | None:
    """Return why no deadline applies to the world at present, or None if deadlines do apply."""
    if now < world.healing_until:
        return "a lost node is back, and the job's own connections need time to follow"
    others = [other for other in worlds.all if other is not world and other.alive]
    world.beside_others |= any(other.joined or other.stepped for other in others)
    same_launch = any(other.key == world.key and other.joined for other in others)
    if same_launch and not any(beat.epoch for beat in beats.values()):
        return "its missing ranks are still running the previous script"
    return None


def may_idle(world: World, worlds: Worlds, beats: Mapping[int, RankHeartbeat]) -> bool:
    """Return whether the world may idle for ever: it is a server, or a helper like tensorboard."""
    live = [beat for beat in beats.values() if not beat.dead]
    helper = not world.joined and (world.beside_others or all(beat.aside for beat in live))
    initialised = any(beat.epoch for beat in beats.values())
    server = initialised and bool(worlds.stepped_keys - {world.key})
    server = server or any(beat.on_call for beat in live)
    return (helper or server) and not (world.stepped or any(beat.communicating for beat in live))


def assess(
    beats: Mapping[int, RankHeartbeat],
    graph: Graph,
    settings: Settings,
    pace: Pace,
    idle_is_fine: bool,
) -> tuple[Stall | None, float]:
    """Return the stall if there is one, and the time until the next deadline if nothing moves.

    Each wait is judged together with every rank that it depends on, so ranks that progress
    elsewhere cannot hide it. If nobody waits, the world is judged as a whole.
    """
    stalls: list[Stall] = []
    stalled: set[int] = set()
    soonest_s = math.inf
    timeouts: dict[tuple[object, ...], tuple[float, bool]] = {}

    def timeout(beat: RankHeartbeat) -> tuple[float, bool]:
        key = (beat.timeout_s, beat.phase, beat.compiling, beat.looped_s, beat.idle)
        return timeouts.get(key) or timeouts.setdefault(key, timeout_of(beat, settings, pace))

    for ranks, ends in _waits(graph) if graph.waits else _whole(beats, idle_is_fine):
        stall, left_s = judge(beats, ranks, ends, timeout)
        soonest_s = min(soonest_s, left_s)
        if stall is not None:
            stalls.append(stall)
            stalled |= ranks
    if not stalls:
        return None, soonest_s
    longest = max(stalls, key=lambda stall: stall.stalled_for_s)
    return replace(longest, ranks=tuple(sorted(stalled))), 0.0


class Stretch(NamedTuple):
    """A wait that has outlasted its timeout. `ends` are the ranks in it that wait for nobody."""

    ends: set[int]
    timeout_s: float
    still_s: float


def stretched(
    beats: Mapping[int, RankHeartbeat], graph: Graph, settings: Settings, pace: Pace
) -> Iterator[Stretch]:
    """Yield the waits that would be stalls by now, if activity did not count."""
    for ranks, ends in _waits(graph) if graph.waits else _whole(beats, idle_is_fine=False):
        live = [beats[rank] for rank in ends if rank in beats and not beats[rank].dead]
        timeout_s = max((timeout_of(beat, settings, pace)[0] for beat in live), default=math.inf)
        if timeout_s < math.inf:
            still_s = min(_still_s(beats[rank], timeout_s) for rank in ranks if rank in beats)
            if still_s >= timeout_s:
                yield Stretch({rank for rank in ends if rank not in graph.of}, timeout_s, still_s)


def _waits(graph: Graph) -> Iterator[tuple[set[int], set[int]]]:
    """Yield the ranks involved in each wait, and those of them at the end of the chain."""
    work = 0
    for wait in sorted(graph.waits, key=lambda wait: len(wait.laggards)):
        awaited = graph.downstream(wait.laggards)
        yield awaited.union(wait.waiters), graph.roots(awaited) or awaited
        work += len(awaited)
        if work > _MAX_WORK:  # Thousands of waits all lead through the whole job, so merge them.
            awaited = graph.downstream(graph.of)
            yield awaited, graph.roots(awaited) or awaited
            return


def _whole(
    beats: Mapping[int, RankHeartbeat], idle_is_fine: bool
) -> Iterator[tuple[set[int], set[int]]]:
    live = {rank for rank, beat in beats.items() if not beat.dead}
    if live and (not idle_is_fine or any(beats[r].phase in ("data", "checkpoint") for r in live)):
        yield set(beats), live


def judge(
    beats: Mapping[int, RankHeartbeat],
    ranks: set[int],
    ends: Collection[int],
    timeout: Callable[[RankHeartbeat], tuple[float, bool]],
) -> tuple[Stall | None, float]:
    """Judge one wait, by the phase and the activity of the ranks at its `ends`.

    The caller fills in the ranks of the stall.
    """
    involved = [beats[rank] for rank in ranks if rank in beats]
    live = [beat for beat in involved if not beat.dead]
    deciding = [beats[rank] for rank in ends if rank in beats and not beats[rank].dead] or live
    timeout_s, explicit = max(map(timeout, deciding))
    if timeout_s == math.inf:
        return None, math.inf
    still_s = min([_still_s(beat, timeout_s) for beat in involved])
    # A rank in a collective is only waiting, unless its own GPU has work to finish first.
    ages_s = (b.active_age_s for b in deciding if b.gpu_worked or not b.communicating)
    active_age_s = min((age_s for age_s in ages_s if age_s is not None), default=math.inf)
    stretched_s = min(timeout_s - active_age_s, MAX_STRETCH * timeout_s - still_s)
    if (left_s := max(timeout_s - still_s, stretched_s)) > 0:
        return None, left_s
    looping = all(beat.quiet_s < timeout_s for beat in live)
    stalled_for_s = min(beat.progress_age_s for beat in live) if looping else still_s
    return Stall((), stalled_for_s, timeout_s, explicit, looping), 0.0


def _still_s(beat: RankHeartbeat, timeout_s: float) -> float:
    """Return how long the rank counts as stalled.

    A collective restarts the clock. In a training step it cannot do so for ever, or an endless
    loop of collectives would never be reported.
    """
    if beat.owes_steps:
        return max(beat.quiet_s, beat.progress_age_s - (MAX_STRETCH - 1) * timeout_s)
    return beat.quiet_s
