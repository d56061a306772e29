"""Warns when no rank has registered, so that nobody believes an unwatched job to be watched."""

import logging

from hangwatch.agent import layout
from hangwatch.agent.discovery import SITE_DIR
from hangwatch.probes import procfs
from hangwatch.runtime.rundir import RunDir, mark
from hangwatch.runtime.stderr import say

log = logging.getLogger(__name__)

_SCAN_S = 2.0
_SURE_S = 10.0  # A Python process that lives this long without an agent is taken for the job.
_WARN_AFTER_S = 300.0
_CONTAINERS = ("docker", "podman", "singularity", "apptainer", "starter", "enroot", "ch-run")
_REMOTE_LAUNCHERS = ("srun", "mpirun", "mpiexec", "orterun", "prterun", "pdsh", "ssh")
_NO_PYTHON = (
    "the command ran no Python 3.9 or later, or replaced PYTHONPATH; see --shell-hooks for that"
)


class NoRanksWarning:
    """Looks among the wrapper's descendants for the likely cause, and prints it once."""

    def __init__(self, run_dir: RunDir, wrapper: int) -> None:
        self._run_dir = run_dir
        self._wrapper = wrapper
        self._scanned_at = 0.0
        self._cause = _NO_PYTHON
        self._agentless: dict[int, float] = {}  # when each was first seen, by pid

    def check(self, now: float, ended: bool, failed: bool, launching: bool) -> None:
        """Print the warning if it is clear by now that no rank will register.

        `ended` and `failed` describe the command. `launching` says that a launcher with an agent is
        running, so any Python without one is only a tool that it uses.
        """
        if not ended and now - self._scanned_at < _SCAN_S:
            return
        self._scanned_at = now
        if self._run_dir.registered.exists() or self._run_dir.nested.exists():
            return
        self._scan(now)
        sure = not launching and now - min(self._agentless.values(), default=now) >= _SURE_S
        # A command that fails at once has printed its own error, which is enough.
        if sure or now >= _WARN_AFTER_S or (ended and (not failed or now >= _SURE_S)):
            mark(self._run_dir.registered)
            when = "registered, so nothing was watched" if ended else "has registered so far"
            log.warning("no rank after %.0f s; the likely cause: %s", now, self._cause)
            say(f"no rank {when}. The likely cause: {self._cause}")

    def _scan(self, now: float) -> None:
        agentless = {}
        for pid in procfs.descendants(self._wrapper):
            environment, argv = procfs.environment(pid), procfs.read(pid, "cmdline").split("\0")
            name = argv[0].rpartition("/")[2]
            if layout.HELPER_VARIABLE in environment:
                continue
            if name.startswith("python") and not (self._run_dir.path / f"{pid}.launch").exists():
                if cause := _why_no_agent(argv, environment):
                    agentless[pid], self._cause = self._agentless.get(pid, now), cause
            elif name in _CONTAINERS and not agentless:
                self._cause = f"the job runs under {name}; put the prefix inside the container"
            elif name in _REMOTE_LAUNCHERS and self._cause == _NO_PYTHON:
                self._cause = (
                    f"the tasks of {name} ran no Python, lost PYTHONPATH, or cannot see "
                    f"{SITE_DIR}; install or mount hangwatch at that path on every node"
                )
        self._agentless = agentless


def _why_no_agent(argv: list[str], environment: dict[str, str]) -> str | None:
    """Return why this Python process cannot have loaded the agent, or None if it can have."""
    if environment.get(layout.DISABLE_VARIABLE) == "1":
        return f"the job sets {layout.DISABLE_VARIABLE}"
    if layout.SITE_VARIABLE not in environment:
        return f"{argv[0]} was started with a cleared environment; put the prefix right before it"
    if SITE_DIR not in environment.get("PYTHONPATH", ""):
        return "the job replaces PYTHONPATH; add to it instead, as in PYTHONPATH=DIR:$PYTHONPATH"
    for word in argv[1:]:
        if not word.startswith("-") or word in ("-m", "-c"):
            break
        if not word.startswith(("--", "-X", "-W")) and set(word) & set("EIS"):
            return f"python {word} shuts the agent out; drop it, or call hangwatch.start()"
    return None
