"""The jobs that run on this node, wholly or in part."""

import os
import time
from collections.abc import Iterator

import zmq
from msgspec.structs import replace

from hangwatch.agent.discovery import scratch_root
from hangwatch.model.plan import JobPlan, Meeting
from hangwatch.node import head_connection
from hangwatch.probes import procfs
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.rundir import RunDir, claimed, journal_owners
from hangwatch.transport import link, wire

# A coordinator answers a status at once, unless it is diagnosing a very large job.
PATIENCE_S = {"status": 10.0, "record": 10.0, "stacks": 30.0, "native stacks": 45.0}
_RESTART_S = 60.0


class LocalJob:
    def __init__(self, run_dir: RunDir, plan: JobPlan) -> None:
        self._run_dir = run_dir
        self.plan = plan
        self.name = plan.name

    def look(self, at: wire.Query, patience_s: float | None = None) -> wire.Reply | None:
        """None once the job has ended."""
        patience_s = patience_s or PATIENCE_S[at.topic]
        sight = link.query(self._run_dir, at, patience_s)
        if sight is None and self._run_dir.is_claimed():
            raise HangwatchError(
                f"the coordinator of job {self.name} does not answer; if it is stopped, resume it. "
                "`hangwatch attach PID` needs none"
            )
        if sight is None and self._follow_restart():
            return self.look(at, patience_s)
        return _ask_the_head(sight.head, at, patience_s) if sight and sight.head else sight

    def _follow_restart(self) -> bool:
        """Each run has a folder of its own."""
        owner, limit = self.plan.owner, time.monotonic() + _RESTART_S
        while self.plan.settings.on_hang == "restart" and procfs.alive(owner):
            if time.monotonic() > limit:
                break
            for job in _all():
                if job.plan.owner == owner and job._run_dir.path != self._run_dir.path:
                    self._run_dir, self.plan = job._run_dir, job.plan
                    return True
            time.sleep(0.2)
        return False

    def holds(self, lineage: list[int]) -> bool:
        """Whether the first of these processes, whose ancestors follow, is one of the job's."""
        if self.plan.wrapped:
            return self.plan.owner in lineage
        return not journal_owners(self._run_dir.path).isdisjoint(lineage)

    def close(self) -> None:
        pass


def jobs() -> list[LocalJob]:
    """The oldest first. Of a job that has several folders here, the one that leads it."""
    found = sorted(_all(), key=lambda job: (job.plan.wrapped, _leads(job.plan), -job.plan.owner))
    return sorted(
        {(job.name, job.plan.out): job for job in found}.values(), key=lambda job: job.plan.owner
    )


def _leads(plan: JobPlan) -> bool:
    return plan.meeting is None or bool(plan.meeting.hosting)


def _all() -> Iterator[LocalJob]:
    for root in dict.fromkeys((scratch_root(), "/tmp")):
        for run_dir, plan in claimed(root):
            yield LocalJob(run_dir, plan)


def _ask_the_head(meeting: Meeting, at: wire.Query, patience_s: float) -> wire.Reply:
    name = f"visitor {os.urandom(8).hex()}"
    connection = head_connection.HeadConnection(replace(meeting, hosting=False), name)
    began, asked = time.monotonic(), False
    try:
        while (now := time.monotonic() - began) < patience_s and connection.problem is None:
            if not asked:
                connection.tick(now)
            zmq.select(connection.sockets, [], [], 0.01)
            for message in connection.receive(now):
                if isinstance(message, wire.Reply):
                    return message
            if connection.socket is not None and not asked:
                asked = link.send(connection.socket, wire.Goodbye(name)) and link.send(
                    connection.socket, at
                )
    finally:
        connection.close()
    head = meeting.hosts[0]
    cause = connection.problem or "it does not answer, or shares no secret with this node"
    raise HangwatchError(f"cannot ask the job's head node {head}: {cause}; run this command there")
