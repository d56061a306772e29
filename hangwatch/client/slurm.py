"""Reaches a Slurm job from a login node, through one small step beside the job's own.

That needs no port, no key and no shared folder: Slurm itself admits only the job's owner.
"""

import binascii
import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
from typing import IO, NamedTuple

from hangwatch.agent.discovery import helper_command, helper_environment
from hangwatch.client import local
from hangwatch.runtime.errors import HangwatchError
from hangwatch.transport import wire

_MARK = b"hangwatch-sight "  # srun passes whole lines on, and a site's prolog may add its own.
_SLURM_S = 20.0
_OWN_STEP = ("--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--gres=none")
_QUIET = ("--quiet", "--job-name=hangwatch", "--mpi=none", "--export=ALL")


class Queued(NamedTuple):
    id: str
    shown_id: str  # as squeue shows a task of an array
    state: str
    host: str


def queued(job: str | None = None, hurried: bool = False) -> list[Queued]:
    """This user's jobs. Empty where there is no Slurm, or no time to wait for it."""
    if shutil.which("squeue") is None:
        return []
    command = ["squeue", "--noheader", "--array", "--format=%A %i %T %B", f"--user={os.getuid()}"]
    # Users set these to shape squeue's output for themselves.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            [*command, *([f"--jobs={job}"] if job else [])],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=0.7 if hurried else _SLURM_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        if hurried:
            return []
        raise HangwatchError("squeue does not answer; is Slurm up?") from None
    rows = (line.split() for line in done.stdout.splitlines())
    return [Queued(*row) for row in rows if len(row) == len(Queued._fields)]


class SlurmJob:
    def __init__(self, job: Queued) -> None:
        self.name = job.id
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._answered = False
        # Those of an allocation around this command would be taken for the step's options.
        environment = {
            name: value
            for name, value in helper_environment().items()
            if name.startswith("SLURM_CONF") or not name.startswith(("SLURM_", "SRUN_"))
        }
        step = ["srun", f"--jobid={job.id}", f"--nodelist={job.host}", *_OWN_STEP, *_QUIET]
        try:
            self._step = subprocess.Popen(
                [*step, "--chdir=/", *helper_command(__name__, job.id)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=environment,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for this command. The step ends with its input.
            )
        except OSError as error:
            raise HangwatchError(f"cannot run srun: {error.strerror}") from None

    def look(self, at: wire.Query, patience_s: float | None = None) -> wire.Reply | None:
        """None once the job has ended."""
        source, sink = self._step.stdout, self._step.stdin
        if source is None or sink is None:
            return None
        with contextlib.suppress(BrokenPipeError):
            sink.write(f"{at.topic}\n".encode())
        answer = wire.decode(_read(source, _SLURM_S + (patience_s or local.PATIENCE_S[at.topic])))
        if isinstance(answer, wire.Reply):
            self._answered = True
            return answer
        self.close()
        if self._answered and not any(job.state == "RUNNING" for job in queued(self.name)):
            return None
        self._errors.seek(0)
        said = self._errors.read(4096).decode(errors="replace").strip().partition("\n")[0]
        if self._answered and not said:
            return None
        cause = said or "srun gave no answer; run this command on the job's first node"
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
