"""Reaches a Slurm job from a login node, through one small step beside the job's own.

That needs no port, no key and no shared folder: Slurm itself admits only the job's owner.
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

_MARK = b"hangwatch-sight "  # srun passes whole lines on, and a site's prolog may add its own.
_START_S = 20.0


class RemoteJob:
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
            self._step = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=environment,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for this command. The step ends with its input.
            )
        except OSError as error:
            raise HangwatchError(f"cannot run {self._program}: {error.strerror}") from None

    def look(self, at: wire.Query, patience_s: float | None = None) -> wire.Reply | None:
        """None once the job has ended."""
        source, sink = self._step.stdout, self._step.stdin
        if source is None or sink is None:
            return None
        with contextlib.suppress(BrokenPipeError):
            sink.write(f"{at.topic}\n".encode())
        answer = wire.decode(_read(source, _START_S + (patience_s or local.PATIENCE_S[at.topic])))
        if isinstance(answer, wire.Reply):
            self._answered = True
            return answer
        self.close()
        if self._answered and not any(
            job.state == "RUNNING" for job in self._scheduler.queued(self.name)
        ):
            return None
        self._errors.seek(0)
        said = self._errors.read(4096).decode(errors="replace").strip().partition("\n")[0]
        if self._answered and not said:
            return None
        cause = said or f"{self._program} gave no answer; run this command on the job's first node"
        raise HangwatchError(f"cannot look into job {self.name}: {cause}")

    def close(self) -> None:
        if self._step.stdin is not None:
            self._step.stdin.close()
        try:
            self._step.wait(2)
        except subprocess.TimeoutExpired:
            self._step.terminate()  # It ends its own step, and no other.


def _read(source: IO[bytes], patience_s: float) -> bytes:
    """The next answer. Empty unless all of it comes."""
    data = bytearray()
    while not (data.endswith(b"\n") and _MARK in data) and len(data) < 2 * wire.MAX_MESSAGE_BYTES:
        ready = select.select([source], [], [], patience_s)[0]
        if not (more := source.read(2**20) if ready else b""):
            return b""
        data += more
    try:
        return binascii.a2b_base64(data.partition(_MARK)[2].partition(b"\n")[0])
    except binascii.Error:
        return b""


def main() -> None:
    """In the step: each line of input is a look, and each answer is a line."""
    job = next((job for job in local.jobs() if job.name == sys.argv[1]), None)
    if job is None:
        sys.exit("hangwatch is not watching it; use `hangwatch attach PID` on one of its nodes")
    looks: dict[str, wire.Query] = {at: wire.Query(at) for at in wire.TOPICS}
    try:
        for line in sys.stdin:
            if (sight := job.look(looks[line.strip()])) is None:
                break
            sys.stdout.buffer.write(_MARK + binascii.b2a_base64(wire.encode(sight)))
            sys.stdout.buffer.flush()
    except HangwatchError as error:
        sys.exit(str(error))
