"""The agent, which runs inside each Python process of a job.

In a rank it records steps, phases and collectives in a journal that the relay reads. In ranks and
their children it answers the relay's requests for stacks. `process` is the place to start reading,
and `frameworks` lists what is hooked.

The agent must never harm the job. It uses only the standard library of Python 3.9, never imports a
framework, and never lets an error of its own reach the job. Every import delays every process, so
it avoids modules such as `typing` and `json`, and loads its own only when they are needed.

It is loaded by path under the name `_hangwatch_agent`, so all its imports are relative. Another
installed version of hangwatch may call the five public functions below, so their names and
arguments must not change.
"""

from __future__ import annotations

import os

from .layout import INTERPRETER_VARIABLE
from .safety import attempt, compiler, note_fault


def install() -> None:
    """Start the agent if this process belongs to a watched job. `sitecustomize` calls this."""
    if INTERPRETER_VARIABLE in os.environ:
        from . import identity, unprefixed

        if unprefixed.applies():
            role, pid = identity.role(), os.getpid()
            if role != identity.WRAPPER:
                unprefixed.sleep(lambda: _wake(role if os.getpid() == pid else identity.CHILD))
            return
    from . import hooks, process

    if process.begin():
        hooks.install()


def _wake(role: str) -> None:
    """Hook a process that is about to import a framework, under `hangwatch env`."""
    from . import hooks, process

    process.await_job(role)
    hooks.install()


def claim() -> None:
    """Treat this process as a rank, whatever its command line and environment suggest."""
    from . import process

    attempt(process.claim)


def _call_tracker(method: str, *args: object) -> object:
    """Call a method of the process's `ProgressTracker`, and turn any error into a warning."""
    if compiler.is_tracing():
        return None
    from . import process

    try:
        return getattr(process.tracker, method)(*args)
    except Exception as error:
        note_fault(error)
        return None


def step() -> None:
    """Count one training step, for `hangwatch.step()`."""
    if compiler.is_tracing():
        compiler.stepped = True
    _call_tracker("declared_step")


def enter_phase(name: str, timeout_s: float | None) -> object:
    """Begin a block of `hangwatch.phase()`, and return the token for `leave_phase`."""
    return _call_tracker("enter_phase", name, timeout_s)


def leave_phase(token: object) -> None:
    """End the block for which `enter_phase` returned `token`."""
    _call_tracker("leave_phase", token)
