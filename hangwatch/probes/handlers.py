"""Reads a source file to tell a block that deals with an exception from one that only cleans up."""

import ast
from functools import lru_cache

from hangwatch.probes import loops

_EXITS = ("exit", "_exit", "quit")


@lru_cache(maxsize=256)
def swallows(file: str, line: int) -> bool:
    """Return whether the line is in an `except` block that neither raises nor exits.

    The answer is False for `finally` and `with`, and if the file cannot be read.
    """
    tree = loops.parse(file)
    around = [
        node
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, ast.ExceptHandler) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    return bool(around) and not any(map(_gives_up, ast.walk(around[-1])))


def _gives_up(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", getattr(node.func, "id", "")) in _EXITS
    # `raise ... from None` drops the exception, as a pool's iterator does while it waits.
    return isinstance(node, ast.Raise) and not isinstance(node.cause, ast.Constant)
