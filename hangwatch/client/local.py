"""Lists and queries the watched jobs that have ranks on this node."""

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
TIMEOUTS_S = {"status": 10.0, "record": 10.0, "stacks": 30.0, "native stacks": 45.0}
_RESTART_S = 60.0


class LocalJob:
    """A job that has a run folder on this node."""

    def __init__(self, run_dir: RunDir, plan: JobPlan) -> None:
        self._run_dir = run_dir
        self.plan = plan
        self.name = plan.name

    def ask(self, query: wire.Query, timeout_s: float | None = None) -> wire.Reply | None:
        """Return the coordinator's reply, or None if the job has ended.

        If another node is the job's head, the query is sent on to that one.
        """
        timeout_s = timeout_s or TIMEOUTS_S[query.topic]
        reply = link.query(self._run_dir, query, timeout_s)
        if reply is None and self._run_dir.is_claimed():
            raise HangwatchError(
                f"the coordinator of job {self.name} does not answer; if it is stopped, resume it. "
                "`hangwatch attach PID` needs none"
            )
        if reply is None and self._follow_restart():
            return self.ask(query, timeout_s)
        return _ask_the_head(reply.head, query, timeout_s) if reply and reply.head else reply

    def _follow_restart(self) -> bool:
        """Wait for the job's next run, and switch to its run folder. Return whether one came."""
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

    def contains(self, lineage: list[int]) -> bool:
        """Return whether a process belongs to the job, given its pid and its ancestors' pids."""
        if self.plan.wrapped:
            return self.plan.owner in lineage
        return not journal_owners(self._run_dir.path).isdisjoint(lineage)

    def close(self) -> None:
        """Do nothing: unlike a remote job, a local one holds no connection between queries."""


def jobs() -> list[LocalJob]:
    """Return this user's jobs, ordered by their owner's pid.

    A job may have several run folders here, such as one for each task. Its head's is chosen.
    """
    found = sorted(_all(), key=lambda job: (job.plan.wrapped, _is_head(job.plan), -job.plan.owner))
    return sorted(
        {(job.name, job.plan.out): job for job in found}.values(), key=lambda job: job.plan.owner
    )


def _is_head(plan: JobPlan) -> bool:
    return plan.meeting is None or bool(plan.meeting.hosting)


def _all() -> Iterator[LocalJob]:
    for root in dict.fromkeys((scratch_root(), "/tmp")):
        for run_dir, plan in claimed(root):
            yield LocalJob(run_dir, plan)


def _ask_the_head(meeting: Meeting, query: wire.Query, timeout_s: float) -> wire.Reply:
    """Connect to the head node's coordinator as a relay would, and send it the query."""
    name = f"client {os.urandom(8).hex()}"
    connection = head_connection.HeadConnection(replace(meeting, hosting=False), name)
    began, asked = time.monotonic(), False
    try:
        while (now := time.monotonic() - began) < timeout_s and connection.problem is None:
            if not asked:
                connection.tick(now)
            zmq.select(connection.sockets, [], [], 0.01)
            for message in connection.receive(now):
                if isinstance(message, wire.Reply):
                    return message
            if connection.socket is not None and not asked:
                # The goodbye keeps the coordinator from counting this client as a node.
                socket = connection.socket
                asked = link.send(socket, wire.Goodbye(name)) and link.send(socket, query)
    finally:
        connection.close()
    head = meeting.hosts[0]
    cause = connection.problem or "it does not answer, or shares no secret with this node"
    raise HangwatchError(f"cannot ask the job's head node {head}: {cause}; run this command there")
