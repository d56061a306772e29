"""Implements `hangwatch.start()`: sets up from inside a rank what the wrapper normally does."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys

from . import discovery, identity, layout
from .safety import warn


def start() -> None:
    """Start the node daemon if necessary, and then the agent. A failure only causes a warning."""
    try:
        _start()
    except Exception as error:
        warn(f"process {os.getpid()} runs unwatched: {error}")


def _start() -> None:
    agent = sys.modules[__name__.rpartition(".")[0]]
    # If this is set there is a wrapper, but its PYTHONPATH did not reach this process.
    described = layout.JOB_VARIABLE in os.environ
    if not described:
        run_dir = _shared_run_dir()
        # The daemon checks the settings and then detaches. Every rank starts one, and all but the
        # first on the node exit.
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
        discovery.apply_settings(daemon.stdout.decode().rpartition("\n")[2])
    os.environ[layout.SITE_VARIABLE] = discovery.SITE_DIR
    os.environ["PYTHONPATH"] = discovery.with_agent(os.environ.get("PYTHONPATH", ""))
    sys.modules["_hangwatch_agent"] = agent
    agent.install()
    agent.claim()


def _shared_run_dir() -> str:
    """Return a run folder whose path is the same for all of this job's ranks on this node."""
    launched = identity.rank_from_environment()
    if launched is not None:
        job = f"{launched.key} {os.environ.get('TORCHELASTIC_RUN_ID')}"
    else:
        spawned = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
        job = str(os.getppid() if spawned else os.getpid())
    digest = hashlib.sha256(os.fsencode(f"{job} {discovery.node_name()}")).hexdigest()[:12]
    folder = f"{discovery.scratch_root()}/hangwatch-{os.getuid()}-{digest}"
    return discovery.private_folder(folder)
