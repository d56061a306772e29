"""Reads the job's source files for what its stacks do not show.

It tells the user's code from libraries, and a loop that works from one that only waits.
"""

import ast
import os
import re
from collections.abc import Iterable
from functools import lru_cache

from hangwatch.agent import frameworks
from hangwatch.agent.places import CodeMap
from hangwatch.model import Stack
from hangwatch.model.samples import LoopKind
from hangwatch.probes import loops
from hangwatch.sources.attach.processes import LocalProcess

_STANDARD = re.compile(r".*?/lib(64)?/python3\.\d+t?/")
_PACKAGE = re.compile(r".*/(site|dist)-packages/[^/]+/?")
_FRAMEWORK = re.compile(rf".*?/({'|'.join(frameworks.libraries())})/(\1/)?")
_IDLE_CALL = re.compile(
    r"(.*\.)?(sleep|print|debug|info|warn|warning|error|time|monotonic|min|max|uniform|random)"
)


def code_map(process: LocalProcess, main: list[str], files: Iterable[str], root: str) -> CodeMap:
    """Work out which folders hold the user's code, and which hold libraries.

    The agent does this from the loaded modules; here there are only the file names in the stacks.
    `main` has those of the main thread, outermost first. `root` leads into the process's container.
    """
    own = [file for file in main if not file.startswith("<") and not _is_standard(file)]
    own = [file for file in own if not file.endswith("/torch/multiprocessing/spawn.py")]
    # A console script only calls a function of the package that it stands for.
    entries = own[: 2 if own and os.path.dirname(own[0]).endswith("/bin") else 1]
    user = [found[0] for file in entries if (found := _PACKAGE.match(file))]
    user += ["<string>"] if "-c" in process.argv[:3] and not process.is_spawned else []
    library = set()
    for file in set(files):
        if found := _STANDARD.match(file):
            library.add(found[0])
        elif (found := _FRAMEWORK.match(file)) and _is_release(root + found[0]):
            library |= set() if any(e.startswith(found[0]) for e in entries) else {found[0]}
    return CodeMap(user, sorted(library))


def _is_standard(file: str) -> bool:
    return bool(_STANDARD.match(file)) and not _PACKAGE.match(file)


def _is_release(folder: str) -> bool:
    """Tell a released framework from a package of the user's with its name, such as `datasets`."""
    try:
        with open(f"{folder}__init__.py", "rb") as file:
            return b"__version__" in file.read(2**18)
    except (OSError, ValueError):
        return False


def enclosing_loop(stack: Stack, root: str) -> LoopKind | None:
    """Classify the innermost loop around the last frame, or else around a caller in user code."""
    forks = (i for i, frame in enumerate(stack) if frame.function == "_bootstrap")
    own = stack[max(forks, default=0) :]
    frames = [*own[-1:], *(frame for frame in own[-2::-1] if frame.user)]
    return next(filter(None, (_loop_at(root + f.file, f.line or 0) for f in frames)), None)


@lru_cache(maxsize=1024)
def _loop_at(path: str, line: int) -> LoopKind | None:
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
    """Return whether a loop only sleeps and logs, and tests no counter that it advances."""
    counters = {ast.unparse(s.target) for s in ast.walk(loop) if isinstance(s, ast.AugAssign)}
    tested = {ast.unparse(node) for node in ast.walk(loop.test)}
    return not counters & tested and all(map(_is_idle, loop.body))


def _retries(statement: ast.stmt) -> bool:
    """Return whether a statement is a `try` that leaves the loop as soon as it succeeds."""
    if not isinstance(statement, ast.Try) or not statement.handlers:
        return False
    return isinstance([*statement.body, *statement.orelse][-1], (ast.Break, ast.Return))


def _is_idle(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If) and isinstance(
        statement.body[-1], (ast.Break, ast.Return, ast.Raise)
    ):
        return all(map(_is_idle, statement.orelse))
    return all(map(_IDLE_CALL.fullmatch, _calls(statement)))
