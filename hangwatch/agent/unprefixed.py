"""Decides which processes are watched under `hangwatch env`, where every Python loads the agent.

A process sleeps until it imports a framework, and has no hooks until then. Even afterwards it has
no thread, file or helper until it turns out to be a launcher or a rank.
"""

from __future__ import annotations

import os
import sys
from _frozen_importlib import _find_spec  # type: ignore[attr-defined]

from . import discovery, identity, layout
from .frameworks import FRAMEWORKS
from .safety import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_WAKING = frozenset(row.name for row in FRAMEWORKS if row.library or row.steps)


def applies() -> bool:
    """Return whether `hangwatch env` is in force, and the process belongs to no job yet."""
    if layout.INTERPRETER_VARIABLE not in os.environ:
        return False
    if text := os.environ.get(layout.JOB_VARIABLE):
        job = discovery.JobLocation(text)
        here = (job.host, job.step) == (discovery.host_name(), discovery.ANY_STEP)
        if not (discovery.is_foreign(job) or (here and not os.path.isdir(job.run_dir))):
            return False
    # They are inherited from a job that has ended, or from one that has submitted this one.
    for name in (layout.JOB_VARIABLE, layout.RUN_DIR_VARIABLE, layout.PARENT_VARIABLE):
        os.environ.pop(name, None)
    return True


def launched_rank() -> identity.RankIdentity | None:
    """Return the identity from a launcher's variables, if they say which job the rank is in."""
    launched = identity.rank_from_environment()
    if launched is None or launched.size < 2:
        return None
    # The shell of `srun --pty` has the variables of a first task, and the others run nothing.
    in_shell = launched.variable == "SLURM_PROCID" and "SLURM_PTY_PORT" in os.environ
    complete = launched.key and launched.key == launched.key.strip(":")
    return launched if complete and not in_shell else None


def is_interactive() -> bool:
    """Return whether this is a prompt, a notebook or a test run, which may train and then idle."""
    in_notebook = hasattr(sys.modules["builtins"], "__IPYTHON__")
    return in_notebook or hasattr(sys, "ps1") or "PYTEST_VERSION" in os.environ


def sleep(wake: Callable[[], None]) -> None:
    """Call `wake` once, just before the first framework is loaded."""
    if _WAKING.isdisjoint(sys.modules):
        sys.meta_path.insert(0, _WakingFinder(wake))
    else:
        wake()


class _WakingFinder:
    """An entry of `sys.meta_path` that gives each framework a `_WakingLoader`, until one loads."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wakes = [wake]
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WAKING or self._searching or not self._wakes:
            return None
        self._searching = True  # The import lock is held, so no other thread sees this.
        try:
            spec = _find_spec(name, path, target)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _WakingLoader(spec.loader, self._wakes)
        return spec


class _WakingLoader:
    """Wakes the agent, and then steps aside.

    The finder cannot do that, since it holds the global import lock and also answers mere queries.
    """

    def __init__(self, loader: Any, wakes: list[Callable[[], None]]) -> None:
        self._loader, self._wakes = loader, wakes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: Any) -> Any:
        if self._wakes:
            attempt(self._wakes.pop())
        spec.loader = getattr(_find_spec(spec.name, None), "loader", self._loader)  # with its hook
        return spec.loader.create_module(spec)
