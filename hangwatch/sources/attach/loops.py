"""Tells from the source whether a line that is passed again and again works or only waits."""

import ast
import re
from functools import lru_cache

from hangwatch.model import Stack
from hangwatch.node import loops
from hangwatch.sources.attach.seen import Loop

_IDLE_CALL = re.compile(
    r"(.*\.)?(sleep|print|debug|info|warn|warning|error|time|monotonic|min|max|uniform|random)"
)


def around(stack: Stack, root: str) -> Loop | None:
    """The innermost loop of the innermost frame, or else of its callers in the user's code."""
    forks = (i for i, frame in enumerate(stack) if frame.function == "_bootstrap")
    own = stack[max(forks, default=0) :]
    frames = [*own[-1:], *(frame for frame in own[-2::-1] if frame.user)]
    return next(filter(None, (_kind(root + f.file, f.line or 0) for f in frames)), None)


@lru_cache(maxsize=1024)
def _kind(path: str, line: int) -> Loop | None:
    tree = loops.parse(path)
    for loop in loops.around(tree, line)[:1] if tree else ():
        if any(map(_retries, loop.body)):
            return "wait"
        if isinstance(loop, ast.While):
            return "wait" if _only_waits(loop) else "while"
        return "for"
    return None


def _calls(node: ast.AST) -> list[str]:
    return [ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)]


def _only_waits(loop: ast.While) -> bool:
    counters = {ast.unparse(s.target) for s in ast.walk(loop) if isinstance(s, ast.AugAssign)}
    tested = {ast.unparse(node) for node in ast.walk(loop.test)}
    return not counters & tested and all(map(_is_idle, loop.body))


def _retries(statement: ast.stmt) -> bool:
    """A `try` that leaves the loop as soon as it succeeds."""
    if not isinstance(statement, ast.Try) or not statement.handlers:
        return False
    return isinstance([*statement.body, *statement.orelse][-1], (ast.Break, ast.Return))


def _is_idle(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If) and isinstance(
        statement.body[-1], (ast.Break, ast.Return, ast.Raise)
    ):
        return all(map(_is_idle, statement.orelse))
    return all(map(_IDLE_CALL.fullmatch, _calls(statement)))
