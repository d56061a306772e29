"""Turns the debug log of one of hangwatch's own processes on or off.

Modules log through `logging.getLogger(__name__)`. With `--debug`, each process appends those
records to a file of its own in the job's folder. Without it they go nowhere.

Importing `logging` would delay the start of every job by several milliseconds. So this module
imports it only on demand, and the modules that the wrapper loads use `LazyLogger`.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from hangwatch import __version__
from hangwatch.model.plan import JobPlan
from hangwatch.runtime.secret import SECRET_VARIABLE

_flush: Callable[[], None] | None = None  # set once this process writes a debug log


class LazyLogger:
    """A logger that does nothing, and imports nothing, until the debug log has been started."""

    def __init__(self, name: str) -> None:
        self._name = name

    def info(self, message: str, *args: object) -> None:
        if _flush is not None:
            import logging

            logging.getLogger(self._name).info(message, *args)


def log_path(role: str, plan: JobPlan) -> Path:
    """Return the debug log of the process that has this role on the plan's node."""
    return Path(plan.out, f"debug-{role}-{plan.node.replace('/', '')}.log")


def silence() -> None:
    """Keep hangwatch's records off stderr, where `logging` prints warnings that have no handler."""
    import logging

    logging.getLogger("hangwatch").addHandler(logging.NullHandler())


def start(role: str, plan: JobPlan) -> None:
    """Start this process's debug log, if the settings ask for one.

    The log is written by a thread, so a process that forks must do so first.
    """
    global _flush
    if "logging" in sys.modules:
        silence()
    settings = plan.settings
    if not settings.debug or _flush is not None:
        return
    from hangwatch.runtime import logfile

    secrets = (settings.notify_url, settings.notify_command, os.environ.get(SECRET_VARIABLE))
    _flush = logfile.install(log_path(role, plan), [text.strip() for text in secrets if text])
    shown = replace(
        settings,
        notify_url=settings.notify_url and logfile.HIDDEN,
        notify_command=settings.notify_command and logfile.HIDDEN,
    )
    log = LazyLogger(__name__)
    log.info("hangwatch %s, %s on %s, Python %s", __version__, role, plan.node, sys.version)
    log.info("%r", replace(plan, settings=shown))


def flush() -> None:
    """Wait briefly until the log is written. Call this before `os._exit`, which skips `atexit`."""
    if _flush is not None:
        _flush()
