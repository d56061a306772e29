"""Finds the line of the breakpoint at which a debugger has stopped.

Before Python 3.13, pdb stops at the statement that runs next, so the stack does not show that line.
"""

import ast

from hangwatch.agent import debuggers
from hangwatch.probes.escapes import last_name
from hangwatch.probes.loops import parse
from hangwatch.probes.records import FrameRow

_SETTERS = ("breakpoint", "set_trace")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


def moved_back(stack: list[FrameRow]) -> list[FrameRow]:
    """Return the stack, with the frame that a debugger has stopped put at its breakpoint."""
    has_quit = bool(stack) and stack[-1][2].startswith("dispatch_")  # as at the end of its input
    if not (has_quit or debuggers.find(stack)):
        return stack
    for index, (file, line, function) in enumerate(stack[:-1]):
        if stack[index + 1][2] == "trace_dispatch" and line is not None:
            row = (file, _breakpoint_before(file, line) or line, function)
            return [*stack[:index], row, *stack[index + 1 :]]
    return stack


def _breakpoint_before(file: str, line: int) -> int | None:
    """Return the nearest breakpoint above the line in its function, or else the last one below.

    The next statement lies above a breakpoint that ends the body of a loop.
    """
    scope: ast.AST | None = parse(file)
    if scope is None:
        return None
    for node in ast.walk(scope):  # outermost first
        if isinstance(node, _SCOPES) and node.lineno < line <= (node.end_lineno or 0):
            scope = node
    lines, pending = [], list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        pending += () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
        if isinstance(node, ast.Call) and last_name(node) in _SETTERS:
            lines.append(node.lineno)
    return max([number for number in lines if number <= line] or lines, default=None)
