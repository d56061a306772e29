"""Keeps the job's modules from shadowing those that hangwatch's own processes import.

These processes inherit the job's PYTHONPATH and working folder, which may hold a `click.py` or a
`logging/`, or the libraries of another Python. So this module imports only what is already loaded.
"""

import os
import sys


def put_job_last() -> None:
    """Move the job's folders to the end of `sys.path`, except one that hangwatch is installed in.

    They are not removed, because a system such as Spack provides hangwatch's libraries that way.
    """
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    given = {_absolute(entry) for entry in (*os.environ.get("PYTHONPATH", "").split(":"), "")}
    # Python lists each folder once, so its own would move too if PYTHONPATH named it.
    jobs = given - {root, os.path.dirname(os.__file__)}
    sys.path.sort(key=lambda entry: _absolute(entry) in jobs)


def _absolute(entry: str) -> str:
    try:
        return os.path.abspath(entry)
    except OSError:  # The working folder has been deleted.
        return entry
