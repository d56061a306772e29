"""Reads a script's source to tell whether its training loop ran out of data.

A loop that may have been left on purpose, as by early stopping, is not reported as an early exit.
"""

import ast
import os
import tokenize
from collections.abc import Iterator

from hangwatch.model import Frame, Stack
from hangwatch.probes.mount_waits import is_stalled

_MAX_SOURCE_BYTES = 2**20
_Loop = ast.For | ast.While
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def ran_out(stack: Stack, loader_is_dry: bool | None) -> tuple[str, int, str] | None:
    """Return the file, line and function of the training loop, if it ended for lack of data.

    `stack` is that of a step. `loader_is_dry` says whether the step's data loader was exhausted,
    and is None if there was no loader.
    """
    found: list[tuple[Frame, _Loop, set[str]]] = []
    caught = False
    for frame in reversed(stack):
        if frame.user and (tree := parse(frame.file)):
            caught |= _is_caught(tree, frame.line or 0)
            found += ((frame, loop, _totals(tree)) for loop in around(tree, frame.line or 0))
    if not found or loader_is_dry is False:
        return None
    (frame, inner, totals), *outer = found
    exits = list(_exits(inner, totals))
    catches = any(isinstance(guard, ast.ExceptHandler) for guard in exits)
    over_data = isinstance(inner, ast.For) and not _counts(inner.iter)
    deliberate = [guard for guard in exits if not isinstance(guard, ast.ExceptHandler)]
    if not (over_data or catches) or ((deliberate or caught) and not loader_is_dry):
        return None
    for _, loop, limits in outer:  # Early stopping would leave one of the outer loops.
        on_a_flag = isinstance(loop, ast.While) and not _counts_epochs(loop.test)
        if on_a_flag or any(_exits(loop, limits, but=inner)):
            return None
    if caught and outer:
        return None
    return frame.file, inner.lineno, frame.function


def parse(file: str) -> ast.Module | None:
    """Return the file's syntax tree, or None if it is too large or cannot be read."""
    try:
        if (
            is_stalled(file)
            or not os.path.isfile(file)
            or os.path.getsize(file) > _MAX_SOURCE_BYTES
        ):
            return None
        with tokenize.open(file) as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def around(tree: ast.AST, line: int) -> list[_Loop]:
    """Return the loops that enclose the line within its own function, innermost first."""
    loops: list[_Loop] = []
    for node in ast.walk(tree):  # outermost first
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            if isinstance(node, _SCOPES):
                loops = []
            elif isinstance(node, _Loop):
                loops.insert(0, node)
    return loops


def _is_caught(tree: ast.AST, line: int) -> bool:
    """Return whether a `try` around the line's loops could have let the script go on."""
    return any(
        node.handlers and any(around(statement, line) for statement in node.body)
        for node in ast.walk(tree)
        if isinstance(node, ast.Try)
    )


def _counts_epochs(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and "epoch" in ast.unparse(test.left).lower()


def _counts(iterable: ast.expr) -> bool:
    """Return whether the loop runs over a range of numbers, however wrapped, and not over data."""
    while isinstance(iterable, ast.Call):
        name = ast.unparse(iterable.func).rpartition(".")[2]
        if name in ("range", "trange", "count", "islice"):
            return True
        if name not in ("tqdm", "enumerate") or not iterable.args:
            return False
        iterable = iterable.args[0]
    return False


def _totals(tree: ast.AST) -> set[str]:
    """Return the expressions that give the file's progress bars their totals."""
    found = []
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        if name.endswith(("tqdm", "trange")):
            found += [keyword.value for keyword in call.keywords if keyword.arg == "total"]
            counter = call if name.endswith("trange") else next(iter(call.args), None)
            if isinstance(counter, ast.Call) and ast.unparse(counter.func).endswith("range"):
                found += counter.args[:2][-1:]
    return set(map(ast.unparse, found))


def _exits(
    node: ast.AST, totals: set[str], but: ast.AST | None = None, guard: ast.AST | None = None
) -> Iterator[ast.AST]:
    """Yield the condition of each `break` or `return` in a loop.

    Conditions that only compare with one of `totals` are left out, as is the inner loop `but`.
    """
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.Break, ast.Return)):
            test = guard.test if isinstance(guard, ast.If) else None
            full = isinstance(test, ast.Compare) and ast.unparse(test.comparators[-1]) in totals
            if not full:
                yield guard or child
        elif child is not but and not isinstance(child, _SCOPES):
            dry = isinstance(child, ast.ExceptHandler) and "StopIteration" in ast.dump(
                child.type or child
            )
            yield from _exits(
                child, totals, but, child if dry or isinstance(child, ast.If) else guard
            )
