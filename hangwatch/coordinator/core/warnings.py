"""The one-line warnings about a world that is not hung. Each is given once."""

from hangwatch.coordinator import overrun
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat
from hangwatch.runtime import words
from hangwatch.runtime.secret import HOW_TO_SHARE
from hangwatch.transport import wire

_STRANGERS_S = 2.0


class Cautions:
    def __init__(self, job: Job, world: World) -> None:
        self._job = job
        self._world = world
        self._given: set[str] = set()
        self._joined_at: float | None = None
        self._heard = 0

    def _give(self, topic: str, line: str | None) -> None:
        if line is not None and topic not in self._given:
            self._given.add(topic)
            self._job.output.say(line)

    def check(self, beats: dict[int, RankHeartbeat], now: float) -> None:
        self._give("unwatched", self._unwatched(beats, now))
        self._give("step 0", self._from_nothing(beats))

    def check_waits(self, beats: dict[int, RankHeartbeat], graph: Graph) -> None:
        for wait in graph.waits:
            if wait.channel.key not in self._given:
                self._give(wait.channel.key, overrun.warning(beats, graph, wait))

    def _unwatched(self, beats: dict[int, RankHeartbeat], now: float) -> str | None:
        nodes, world = self._job.nodes, self._world
        if len(beats) > self._heard and any(beat.epoch for beat in beats.values()):
            self._joined_at, self._heard = now, len(beats)  # Thousands of nodes take a while.
        if self._joined_at is None or len(world.members) >= world.size:
            return None
        patience_s = _STRANGERS_S if nodes.strangers(now) else wire.LOST_S
        if now - self._joined_at < patience_s or nodes.apart is not None or nodes.deaf:
            return None  # In the last two cases it has been said.
        missing = set(range(world.size)) - {member.beat.rank for member in world.members.values()}
        remedy = "start every node under hangwatch, and let it reach this one (see --coordinator)"
        if nodes.strangers(now):
            remedy = f"their node shares no secret with this one; {HOW_TO_SHARE}"
        return f"{words.ranks(missing, 'is', 'are')} not watched from here: {remedy}"

    def _from_nothing(self, beats: dict[int, RankHeartbeat]) -> str | None:
        reruns = self._job.plan.reruns
        # Two steps, since some loaders of checkpoints take one to set the optimizer up.
        if not reruns.step or not any(beat.step >= 2 for beat in beats.values()):
            return None
        if len(beats) < self._world.size or any(
            b.loaded_at >= reruns.since for b in beats.values()
        ):
            return None
        return (
            "WARNING: this rerun begins again at step 0: no rank was seen to load a checkpoint, "
            f"and the last run had reached step {reruns.step}. Make the script resume."
        )
