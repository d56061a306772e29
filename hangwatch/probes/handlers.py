"""Reads a source file to tell a block that deals with an exception from one that only cleans up."""

import ast
from functools import lru_cache

from hangwatch.model.ranks import Caught
from hangwatch.probes import loops
from hangwatch.probes.escapes import EXITS, caught_classes, last_name

# Code that catches one of these copes with a failure, and follows no plan. None is a bare `except`.
_FAILURES = (None, "BaseException", "Exception", "RuntimeError", "OutOfMemoryError", "MemoryError")


@lru_cache(maxsize=256)
def how_caught(file: str, line: int) -> Caught | None:
    """Return the kind of `except` block that the line is in, if it neither raises nor exits.

    The answer is None for `finally` and `with`, and if the file cannot be read.
    """
    tree = loops.parse(file)
    around = [
        node
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, ast.ExceptHandler) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not around or any(map(_gives_up, ast.walk(around[-1]))):
        return None
    return "as foreseen" if caught_classes(around[-1]).isdisjoint(_FAILURES) else "by user"


def _gives_up(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node) in EXITS
    # `raise ... from None` drops the exception, as a pool's iterator does while it waits.
    return isinstance(node, ast.Raise) and not isinstance(node.cause, ast.Constant)
