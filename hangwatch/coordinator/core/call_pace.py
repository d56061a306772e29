"""Learns how long each of a Ray job's methods stays silent, which lengthens its `auto` timeout.

The learners' steps do not tell: a burst of quick ones may be followed by a rollout of minutes.
"""

from hangwatch.coordinator.core.pace import FACTOR, UNTIMED_S
from hangwatch.model import RankHeartbeat
from hangwatch.model.actors import RayTask

_MAX_METHODS = 4096

Method = tuple[str, str]  # its class, which is empty for a function, and its name


class CallPace:
    """The longest pause in the finished calls of each method or function."""

    def __init__(self) -> None:
        self._longest_s: dict[Method, float] = {}
        # By process and task, each running call's method and its longest pause so far.
        self._running: dict[str, dict[str, tuple[Method, float]]] = {}

    def note(self, beat: RankHeartbeat) -> None:
        """Learn from a heartbeat. Time in which a call waits for other work is not its own."""
        before = self._running.pop(beat.id, {})
        if beat.ray is None or beat.dead or beat.debugger:
            return
        for task in beat.ray.tasks:
            method, longest_s = before.pop(task.id, (_method(beat, task), 0.0))
            pause_s = 0.0 if task.awaits else min(task.age_s, beat.progress_age_s)
            self._running.setdefault(beat.id, {})[task.id] = (method, max(longest_s, pause_s))
        for method, pause_s in before.values():
            if len(self._longest_s) < _MAX_METHODS:
                self._longest_s[method] = max(self._longest_s.get(method, 0.0), pause_s)

    def least_timeout_s(self, beat: RankHeartbeat, task: RayTask) -> float:
        """Return the shortest `auto` timeout that this call may have."""
        longest_s = self._longest_s.get(_method(beat, task))
        if longest_s is None:
            return UNTIMED_S if task.untried else 0.0
        return FACTOR * longest_s


def _method(beat: RankHeartbeat, task: RayTask) -> Method:
    return beat.ray.name if beat.ray and beat.ray.kind == "actor" else "", task.name
