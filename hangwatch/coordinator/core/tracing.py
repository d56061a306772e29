"""What the debug log says about a world between its transitions.

These lines answer the question "why was nothing reported?", so they give the ranks that decide the
deadline, with their ages and their timeouts. Without `--debug` none of this is computed.
"""

import math
from collections.abc import Mapping
from heapq import nlargest

from hangwatch.coordinator.core import deadlines
from hangwatch.coordinator.core.job import Job
from hangwatch.coordinator.core.requests import SnapshotRequest
from hangwatch.coordinator.core.worlds import World
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat, Snapshot, Stall
from hangwatch.model.findings import Verdict

_REPEAT_S = 10.0
_SHOWN_RANKS = 4


class WorldLog:
    """Writes one world's observations. Those that hold for a while repeat every ten seconds."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        self._written_at: dict[str, float] = {}

    @property
    def subject(self) -> str:
        return f"world {self._world.key} (size {self._world.size})"

    def _is_due(self, topic: str, now: float) -> bool:
        last_at = self._written_at.get(topic, -math.inf)
        if not self._job.settings.debug or now - last_at < _REPEAT_S:
            return False
        self._written_at[topic] = now
        return True

    def report_progress(
        self,
        beats: Mapping[int, RankHeartbeat],
        graph: Graph,
        deadline_at: float,
        exempt: str | None,
        now: float,
    ) -> None:
        """Log the next deadline, and the awaited ranks or else the quietest ones."""
        if not self._is_due("progress", now):
            return
        job, world = self._job, self._world
        text = f"hung in {deadline_at - now:.1f} s if nothing moves"
        if deadline_at == math.inf:
            text = f"no deadline: {exempt or 'the timeout of this phase is off'}"
        elif deadline_at <= now:
            text = "the deadline has passed"
        job.log(self.subject, text, ranks_heard=len(beats), ranks_waiting=len(graph.of))
        awaited = graph.roots(graph.downstream(graph.of)) & beats.keys()
        for rank in nlargest(_SHOWN_RANKS, awaited or beats, key=lambda r: beats[r].progress_age_s):
            beat = beats[rank]
            timeout_s, explicit = deadlines.timeout_of(beat, job.settings, world.pace)
            job.log(
                self.subject,
                f"rank {rank} is awaited" if awaited else f"rank {rank}",
                phase=beat.phase,
                step=beat.step,
                place=beat.place and f"{beat.place.file}:{beat.place.line}",
                since_progress_s=beat.progress_age_s,
                since_call_s=beat.call_age_s,
                since_activity_s=beat.active_age_s,
                timeout_s=timeout_s,
                timeout_from="setting" if explicit else "auto",
                dead=beat.dead,
            )

    def report_unchecked(self, now: float) -> None:
        if self._is_due("unchecked", now):
            self._job.log(self.subject, "not checked, since a node with live ranks is silent")

    def report_no_action(
        self,
        proven: bool,
        quiet_s: float,
        stall: Stall | None,
        recovers: bool,
        lost: bool,
        now: float,
    ) -> None:
        """Log the facts on which the policy has declined to act."""
        if self._is_due("action", now):
            self._job.log(
                self.subject,
                "too early for the --on-hang action",
                proven=proven,
                quiet_s=quiet_s,
                past_deadline=stall is not None,
                timeout_from="setting" if stall and stall.explicit else "auto",
                job_can_recover=recovers,
                node_lost=lost,
            )

    def report_snapshot(self, request: SnapshotRequest, snapshot: Snapshot) -> None:
        self._job.log(
            self.subject,
            f"snapshot for {request.purpose}",
            stacks=request.stacks,
            ranks=len(snapshot.ranks),
            unanswered=len(snapshot.unanswered),
            lost_nodes=len(snapshot.lost),
        )

    def report_verdict(self, verdict: Verdict | None, snapshot: Snapshot) -> None:
        if verdict is None:
            self._job.log(self.subject, "no verdict", past_deadline=snapshot.stall is not None)
            return
        self._job.log(
            self.subject,
            f"verdict {verdict.kind}",
            proven=verdict.proven,
            crashed=verdict.crashed,
            tie=verdict.is_tie,
            suspects=[suspect.rank for suspect in verdict.suspects[:_SHOWN_RANKS]],
        )
