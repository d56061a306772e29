"""The agent: runs inside each Python process of a job, on the standard library alone.

It is loaded under the name `_hangwatch_agent`, so every import in this package is relative.
The functions below serve `sitecustomize` and the public calls of `hangwatch`.
"""

from __future__ import annotations


def install() -> None:
    from . import hooks, process

    if process.begin():
        hooks.install()


def claim() -> None:
    from . import process
    from .safety import attempt

    attempt(process.become_rank)


def _call_tracker(method: str, *args: object) -> object:
    from . import process, safety

    try:
        return getattr(process.tracker, method)(*args)
    except Exception as error:
        safety.note_fault(error)
        return None


def step() -> None:
    _call_tracker("declared_step")


def enter_phase(name: str, timeout_s: float | None) -> object:
    return _call_tracker("enter_phase", name, timeout_s)


def leave_phase(token: object) -> None:
    _call_tracker("leave_phase", token)
