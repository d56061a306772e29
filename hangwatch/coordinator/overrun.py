"""Foresees a process group's own timeout, which ends healthy jobs that prepare data for long."""

from collections.abc import Mapping

from hangwatch.diagnosis import advice
from hangwatch.diagnosis.waits import Graph, Wait
from hangwatch.model import RankHeartbeat
from hangwatch.runtime import words

_WORKING_S = 5.0
# A bar's estimate is trusted after this share of the timeout. Without one, the wait itself warns.
_ESTIMATE_AFTER = 0.1
_WARN_AFTER = 0.6


def warning(beats: Mapping[int, RankHeartbeat], graph: Graph, wait: Wait) -> str | None:
    limit_s = wait.channel.timeout_s
    waited_s = max(beats[rank].quiet_s for rank in wait.waiters)
    if limit_s is None or not min(_ESTIMATE_AFTER * limit_s, 60.0) <= waited_s < limit_s:
        return None
    roots = graph.roots(graph.downstream(wait.laggards))
    working = [beats[r] for r in sorted(roots) if r in beats and _is_working(beats[r], waited_s)]
    if not working:
        return None
    beat = max(working, key=lambda beat: beat.bar.left_s if beat.bar else 0.0)
    if beat.bar is not None and waited_s + beat.bar.left_s > limit_s:
        bar = f"{beat.bar.label} {beat.bar.n}/{beat.bar.total}".strip()
        doing = f"needs about {words.duration(beat.bar.left_s)} more ({bar})"
    elif beat.bar is None and waited_s > _WARN_AFTER * limit_s:
        doing = "is still at work"
    else:
        return None
    name = advice.setting(beats[wait.waiters[0]].frameworks, "timeout")
    name = name if wait.channel.label == "default" else "new_group(timeout=...)"
    return (
        f"WARNING: rank {beat.rank} {doing}, but {words.ranks(wait.waiters)} will give up waiting "
        f"for it in {words.duration(limit_s - waited_s)}, at the process group's timeout of "
        f"{words.duration(limit_s)}. Raise {name}."
    )


def _is_working(beat: RankHeartbeat, waited_s: float) -> bool:
    ages = (beat.progress_age_s, beat.active_age_s)
    return any(age is not None and age < min(_WORKING_S, waited_s / 2) for age in ages)
