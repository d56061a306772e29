"""Saves the exception that ends a child of `multiprocessing`, whose parent sees only status 1."""

from __future__ import annotations

import os
import sys

from .layout import encode
from .objects import field
from .origins import describe_quietly

_FILES_PER_PARENT = 16  # Children that fail again and again must not fill the run folder.


def path(run_dir: str, parent: int, child: int) -> str:
    """Return the file for a child's error. It is named so that it goes when the parent does."""
    return f"{run_dir}/{parent}.child-{child % _FILES_PER_PARENT}.card"


def save(run_dir: str, error: BaseException) -> None:
    """Save the exception that is ending this child."""
    parent = field(sys.modules.get("multiprocessing.process"), "_parent_process", "_pid")
    parent = parent or field(sys.modules.get("multiprocess.process"), "_parent_process", "_pid")
    if parent:
        record = {"pid": os.getpid(), "error": describe_quietly(error)}
        try:
            with open(path(run_dir, parent, os.getpid()), "wb") as file:
                file.write(encode(record))
        except OSError:
            pass  # The report then has only the child's status.
