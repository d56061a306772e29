"""Queries a job from a login node, by having the scheduler run `main` on the job's first node.

This needs no open port, key or shared folder, because the scheduler admits only the job's owner.
"""

import binascii
import contextlib
import select
import subprocess
import sys
import tempfile
from typing import IO

from hangwatch.agent.discovery import helper_command, helper_environment
from hangwatch.client import local
from hangwatch.runtime.errors import HangwatchError
from hangwatch.schedulers.base import QueuedJob, Scheduler
from hangwatch.transport import wire

# A reply is one marked line, since srun forwards whole lines and a site's prolog may add others.
_MARK = b"hangwatch-reply "
_START_S = 20.0  # for the scheduler to start the remote process


class RemoteJob:
    """A job on other nodes. One remote process answers all queries, until `close` is called."""

    def __init__(self, scheduler: Scheduler, job: QueuedJob) -> None:
        self.name = job.id
        self._scheduler = scheduler
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._answered = False
        command, environment = scheduler.remote_command(
            job, helper_command(__name__, job.id), helper_environment()
        )
        self._program = command[0]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=environment,
                bufsize=0,
                start_new_session=True,  # Keep Ctrl-C from it. It ends when its input closes.
            )
        except OSError as error:
            raise HangwatchError(f"cannot run {self._program}: {error.strerror}") from None

    def ask(self, query: wire.Query, timeout_s: float | None = None) -> wire.Reply | None:
        """Return the coordinator's reply, or None if the job has ended."""
        source, sink = self._process.stdout, self._process.stdin
        if source is None or sink is None:
            return None
        with contextlib.suppress(BrokenPipeError):
            sink.write(f"{query.topic}\n".encode())
        answer = wire.decode(_read(source, _START_S + (timeout_s or local.TIMEOUTS_S[query.topic])))
        if isinstance(answer, wire.Reply):
            self._answered = True
            return answer
        self.close()
        if self._answered and not self._is_running():
            return None
        self._errors.seek(0)
        complaint = self._errors.read(4096).decode(errors="replace").strip().partition("\n")[0]
        if self._answered and not complaint:
            return None
        cause = (
            complaint or f"{self._program} gave no answer; run this command on the job's first node"
        )
        raise HangwatchError(f"cannot look into job {self.name}: {cause}")

    def _is_running(self) -> bool:
        return any(job.state == "RUNNING" for job in self._scheduler.queued(self.name))

    def close(self) -> None:
        """End the remote process. The job itself goes on."""
        if self._process.stdin is not None:
            self._process.stdin.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.terminate()  # srun then ends only the step that it started.


def _read(source: IO[bytes], timeout_s: float) -> bytes:
    """Return the next encoded reply, or nothing if it does not arrive complete."""
    data = bytearray()
    while not (data.endswith(b"\n") and _MARK in data) and len(data) < 2 * wire.MAX_MESSAGE_BYTES:
        ready = select.select([source], [], [], timeout_s)[0]
        if not (more := source.read(2**20) if ready else b""):
            return b""
        data += more
    try:
        return binascii.a2b_base64(data.partition(_MARK)[2].partition(b"\n")[0])
    except binascii.Error:
        return b""


def main() -> None:
    """Answer queries on the job's node: read a topic from each line, and print a line in reply."""
    job = next((job for job in local.jobs() if job.name == sys.argv[1]), None)
    if job is None:
        sys.exit("hangwatch is not watching it; use `hangwatch attach PID` on one of its nodes")
    queries: dict[str, wire.Query] = {topic: wire.Query(topic) for topic in wire.TOPICS}
    try:
        for line in sys.stdin:
            if (reply := job.ask(queries[line.strip()])) is None:
                break
            sys.stdout.buffer.write(_MARK + binascii.b2a_base64(wire.encode(reply)))
            sys.stdout.buffer.flush()
    except HangwatchError as error:
        sys.exit(str(error))
