"""`hangwatch demo`: runs `train.py`, a real torchrun job with a fault, under the real wrapper."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from hangwatch.launch import wrapper
from hangwatch.model.settings import Settings
from hangwatch.runtime import words
from hangwatch.runtime.errors import EXIT_HUNG, HangwatchError
from hangwatch.runtime.stderr import say

KINDS = {
    "mismatch": "one rank runs out of batches, and calls a barrier while the others train",
    "loader": "one rank's DataLoader worker waits for a file lock",
    "crash": "one rank raises, and a thread keeps its process alive",
    "startup": "one rank never reaches init_process_group",
}
_SCRIPT = Path(__file__).with_name("train.py")
_TIMEOUT_S = 4.0


def run(kind: str, settings: Settings) -> None:
    """Run the demo of this kind until hangwatch has reported the hang and ended the job."""
    if kind not in KINDS:
        raise HangwatchError(f"{kind!r} is no demo; {words.suggestion(kind, KINDS)}")
    if importlib.util.find_spec("torch") is None:
        raise HangwatchError("the demo needs torch; install it with: pip install torch numpy")
    say(f"demo: 3 ranks train on the CPU, until {KINDS[kind]}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    timeout = {"default": _TIMEOUT_S, "startup": _TIMEOUT_S if kind == "startup" else "auto"}
    settings = replace(
        settings, timeout={**timeout, **settings.timeout}, on_hang="kill", quiet=True
    )
    # torchrun's own stderr would bury the verdict under its complaints about being ended.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    job = ["sh", "-c", 'exec "$@" 2>/dev/null', "sh", *torchrun, str(_SCRIPT), kind]
    # The job is killed, so it cannot remove its own temporary files.
    with tempfile.TemporaryDirectory(prefix="demo-") as scratch:
        status = wrapper.run(["env", f"TMPDIR={scratch}", *job], settings)
    if status != EXIT_HUNG:
        command = " ".join([*torchrun, str(_SCRIPT), kind])
        raise HangwatchError(f"the demo ended with status {status}; to see why, run: {command}")
