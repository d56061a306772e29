"""Tells which exceptions that a process is handling were raised after its last step.

A script may do all its training inside an `except` block, as after it has found no checkpoint. That
exception has nothing to do with a later hang.
"""

from __future__ import annotations

import sys

_MAX_NESTED = 8
_SIGNALLED = range(129, 160)  # By custom, a process exits with these when it is told to stop.

# Identifies the exceptions that were being handled during the last step, without keeping them.
_outlived: list[tuple[int, int]] = []


def stepped() -> None:
    """Note that the calling thread has made a step."""
    error = sys.exc_info()[1]
    _outlived.clear()
    while error is not None and len(_outlived) < _MAX_NESTED:
        _outlived.append(_identity(error))
        error = error.__context__


def is_fresh_failure(error: BaseException) -> bool:
    """Return whether the exception is an error or a failing exit, with no step made since."""
    if type(error) is SystemExit:
        code = error.code
        failure = type(code) is str or (type(code) is int and code != 0 and code not in _SIGNALLED)
    else:
        failure = isinstance(error, Exception)
    return failure and _identity(error) not in _outlived


def _identity(error: BaseException) -> tuple[int, int]:
    return id(error), id(type(error))
