"""A hang and stall detector for multi-GPU training.

The functions here are optional: a job is watched without them. Each is harmless in a job that
hangwatch is not watching.
"""

from __future__ import annotations

import sys
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

__all__ = ["phase", "start", "step"]
__version__ = "0.1.0"


def _agent() -> Any:
    """Return the agent that is loaded in this process, or None."""
    # The wrapper loads the agent from its own installation, which may not be this one.
    return sys.modules.get("_hangwatch_agent")


def start() -> None:
    """Watch this process as a rank, for jobs that cannot be started through `hangwatch`.

    Call it in every rank, before `init_process_group`. Settings come from the `HANGWATCH_*`
    variables. It never raises: if it fails, it warns once and the rank runs unwatched.
    """
    if _agent() is None:
        from .agent import standalone

        standalone.start()
    else:
        _agent().claim()


def step() -> None:
    """Count one training step. From the first call on, optimizer steps are no longer counted."""
    agent = _agent()
    if agent is not None:
        agent.step()


@contextmanager
def phase(name: str, timeout: float | None = None) -> Iterator[None]:
    """Declare the phase of a block, and optionally its timeout in seconds.

    `name` is one of startup, data, train, eval, checkpoint and shutdown.
    """
    agent = _agent()
    if agent is None:
        yield
        return
    token = agent.enter_phase(name, timeout)
    try:
        yield
    finally:
        agent.leave_phase(token)
