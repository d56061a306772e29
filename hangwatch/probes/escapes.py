"""Reads the user's source around a stack, for ways in which a blocked thread could still go on."""

import ast
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from hangwatch.model import Stack
from hangwatch.model.ranks import Escapes
from hangwatch.probes.loops import parse

# The classes by which a handler can catch the error of a call that has timed out.
_ERRORS = ("BaseException", "Exception", "RuntimeError", "TimeoutError")
_TORCH_ERRORS = ("DistError", "DistBackendError", "DistNetworkError", "DistStoreError")
EXITS = ("exit", "_exit", "quit")
_ABORTS = ("_abort_process_group", "shrink_group")


class _Source(NamedTuple):
    guarded: tuple[range, ...] = ()  # the lines after whose failure the code goes on
    aborts: bool = False


def find(stack: Stack, timeout_s: float | None, variables: Mapping[str, str]) -> Escapes | None:
    """Return a thread's escapes, if it has any.

    `timeout_s` is what its call was given, and `variables` are its rank's settings for NCCL.
    """
    sources = [(frame.line, _read(frame.file)) for frame in stack if frame.user]
    catches = any(line in lines for line, source in sources for lines in source.guarded)
    found = Escapes(
        timeout_s,
        catches,
        no_watchdog=catches and _nccl_raises(variables),
        aborts=any(source.aborts for _, source in sources),
    )
    return None if found == Escapes() else found


def _nccl_raises(variables: Mapping[str, str]) -> bool:
    """Return whether a process outlives NCCL's timeout. Older releases lack the prefix TORCH_."""
    values = {name.removeprefix("TORCH_"): value.lower() for name, value in variables.items()}
    blocks = values.get("NCCL_BLOCKING_WAIT") in ("1", "y", "yes", "t", "true")
    return blocks or values.get("NCCL_ASYNC_ERROR_HANDLING") in ("0", "2")


@lru_cache(maxsize=256)
def _read(file: str) -> _Source:
    tree = parse(file)
    nodes = list(ast.walk(tree)) if tree else []
    # A context manager of the file's own may swallow errors, like contextlib's.
    managers = {"suppress"} | {
        node.name
        for node in nodes
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and _may_swallow(node)
    }
    blocks = [node.body for node in nodes if isinstance(node, ast.Try) and _goes_on(node)]
    blocks += [
        node.body
        for node in nodes
        if isinstance(node, (ast.With, ast.AsyncWith))
        if any(last_name(item.context_expr) in managers for item in node.items)
    ]
    return _Source(
        tuple(range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in blocks),
        aborts=any(isinstance(node, ast.Call) and _aborts_a_group(node) for node in nodes),
    )


def _may_swallow(manager: ast.FunctionDef | ast.ClassDef) -> bool:
    if isinstance(manager, ast.FunctionDef):
        return any(isinstance(node, ast.Try) and _goes_on(node) for node in ast.walk(manager))
    leaving = (method for method in manager.body if getattr(method, "name", "") == "__exit__")
    returns = (node for one in leaving for node in ast.walk(one) if isinstance(node, ast.Return))
    return any(node.value and getattr(node.value, "value", True) for node in returns)


def _goes_on(statement: ast.Try) -> bool:
    """Return whether one of the statement's handlers takes a timeout and need not end the job."""
    return any(_takes_timeouts(handler) and not _ends(handler) for handler in statement.handlers)


def _takes_timeouts(handler: ast.ExceptHandler) -> bool:
    return not caught_classes(handler).isdisjoint((None, *_ERRORS, *_TORCH_ERRORS))


def caught_classes(handler: ast.ExceptHandler) -> set[str | None]:
    """Return the names of the classes that a handler takes. None stands for any class."""
    caught = handler.type
    classes = caught.elts if isinstance(caught, ast.Tuple) else [caught]
    return {None if one is None else last_name(one) for one in classes}


def _ends(handler: ast.ExceptHandler) -> bool:
    """Return whether the handler always raises or exits."""
    if any(isinstance(node, (ast.Return, ast.Continue, ast.Break)) for node in ast.walk(handler)):
        return False
    last = handler.body[-1]
    return isinstance(last, ast.Raise) or (
        isinstance(last, ast.Expr) and last_name(last.value) in EXITS
    )


def _aborts_a_group(call: ast.Call) -> bool:
    """Other things have an `abort` too, but those of servers and engines take an argument."""
    name = last_name(call)
    if name in ("abort", "_abort"):
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        return owner is not None and last_name(owner) != "os" and not (call.args or call.keywords)
    return name in _ABORTS


def last_name(node: ast.expr) -> str | None:
    """Return the last name in an expression such as `a`, `a.b` or `a.b(c)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", None)
