"""`hangwatch.start()`: sets up in a rank what the wrapper would have set up around it."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys

from . import discovery, identity, layout
from .safety import warn


def start() -> None:
    try:
        _start()
    except Exception as error:
        warn(f"process {os.getpid()} runs unwatched: {error}")


def _start() -> None:
    agent = sys.modules[__name__.rpartition(".")[0]]
    described = layout.JOB_VARIABLE in os.environ  # a wrapper's PYTHONPATH did not get here
    if not described:
        run_dir = _shared_run_dir()
        # The keeper detaches itself once it has checked the settings. All but the first then leave.
        daemon = subprocess.run(
            discovery.helper_command("hangwatch.launch.node_daemon", run_dir, str(os.getpid())),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=discovery.helper_environment(),
            timeout=60,
        )
        if daemon.returncode:
            return
        os.environ[layout.RUN_DIR_VARIABLE] = run_dir
        os.environ[layout.COLLECTIVES_VARIABLE] = daemon.stdout.decode().rpartition("\n")[2]
    os.environ[layout.SITE_VARIABLE] = discovery.SITE_DIR
    os.environ["PYTHONPATH"] = discovery.with_agent(os.environ.get("PYTHONPATH", ""))
    sys.modules["_hangwatch_agent"] = agent
    agent.install()
    agent.claim()


def _shared_run_dir() -> str:
    """The same folder in every rank of this job on this node."""
    launched = identity.rank_from_environment()
    if launched is not None:
        job = f"{launched.key} {os.environ.get('TORCHELASTIC_RUN_ID')}"
    else:
        spawned = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
        job = str(os.getppid() if spawned else os.getpid())
    digest = hashlib.sha256(os.fsencode(f"{job} {discovery.node_name()}")).hexdigest()[:12]
    folder = f"{discovery.scratch_root()}/hangwatch-{os.getuid()}-{digest}"
    return discovery.private_folder(folder)
