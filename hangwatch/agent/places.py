"""Captures stacks, and tells the user's code in them from library code."""

from __future__ import annotations

import os
import sys

from . import frameworks
from .safety import module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType, TracebackType

    FrameRow = tuple[str, int | None, str]  # (file, line, function)

AGENT_DIR = os.path.dirname(os.path.abspath(__file__)) + "/"
MAX_FRAMES = 200
_INSTALLED = ("/site-packages/", "/dist-packages/")
_EDITORS = ("/debugpy/", "/helpers/pydev/")  # An editor brings its own copy of its debugger.
_PICKLED = "<dynamic-code>"  # cloudpickle gives this name to code that it sends by value.
_RAY_CYTHON = "python/ray/"  # Its frames in a traceback have the paths of Ray's own build.
_LIBRARIES = frameworks.libraries()
driver_folders: list[str] | None = None  # A worker of Ray's takes the user's code from its driver.


class CodeMap:
    """Decides whether a file is the user's code, given the user's and the libraries' folders.

    A file in neither is the user's, unless it is installed or generated.
    """

    def __init__(self, user: Sequence[str], library: Sequence[str]) -> None:
        self.user = tuple(user)
        self.library = tuple(library)
        self._known: dict[str, bool] = {}

    def is_user(self, file: str) -> bool:
        known = self._known.get(file)
        if known is None:
            known = file.startswith((_PICKLED, *self.user)) or not (
                file.startswith(("<", _RAY_CYTHON, *self.library))
                or any(part in file for part in (*_INSTALLED, "/torchinductor_", *_EDITORS))
            )
            # The agent is never the user's code, even when the demo makes hangwatch the user's
            # package.
            known = known and not file.startswith(AGENT_DIR)
            if len(self._known) < 20_000:
                self._known[file] = known
        return known


def current_code_map() -> CodeMap:
    """Return this process's code map, from the modules that it has imported so far."""
    user = _entry_folders() if driver_folders is None else driver_folders
    library = [AGENT_DIR, os.path.dirname(os.__file__) + "/"]
    for name in _LIBRARIES:
        file = _file_of(name)
        # Requiring a version skips a user's own package with a library's name, such as `datasets`.
        if file.endswith("/__init__.py") and "__version__" in vars(sys.modules[name]):
            folder = os.path.dirname(file) + "/"
            if driver_folders is not None or not _file_of("__main__").startswith(folder):
                library.append(folder)
    return CodeMap(user, library)


def _file_of(module_name: str) -> str:
    file = module_attribute(module_name, "__file__")
    return file if isinstance(file, str) else ""


def _entry_folders() -> list[str]:
    """Return the installed packages that hold the entry script, which count as the user's code."""
    entry = _file_of("__main__")
    if not entry:
        return ["<string>"] if sys.argv == ["-c"] or "-c" in sys.argv[:1] else []
    files = [entry]
    if os.path.dirname(entry) == os.path.dirname(sys.executable):
        # A console script only calls a function, so that function's package is the real entry.
        for value in list(vars(sys.modules["__main__"]).values()):
            if type(value) is type(current_code_map):
                files.append(_file_of(value.__module__))
    folders = []
    for file in files:
        for mark in _INSTALLED:
            base, found, rest = file.rpartition(mark)
            if found:
                package, slash, _ = rest.partition("/")
                folders.append(base + mark + package + slash)
    return folders


def row(frame: FrameType) -> FrameRow:
    """Return a frame's place. Code that came by cloudpickle has its file only in its globals."""
    file = frame.f_code.co_filename
    if file == _PICKLED and isinstance(origin := frame.f_globals.get("__file__"), str):
        file = origin
    return file, frame.f_lineno, frame.f_code.co_name


def rows(frame: FrameType | None) -> list[FrameRow]:
    """Return the stack that ends in `frame`, outermost first, without the agent's frames."""
    found = []
    while frame is not None:
        found.append(row(frame))
        frame = frame.f_back
    return trimmed(found[::-1])


def traceback_rows(entry: TracebackType | None) -> list[FrameRow]:
    """Return a traceback's frames in the same form as `rows`."""
    found = []
    while entry is not None:
        file, _, function = row(entry.tb_frame)
        found.append((file, entry.tb_lineno, function))
        entry = entry.tb_next
    return trimmed(found)


def trimmed(found: Sequence[FrameRow]) -> list[FrameRow]:
    """Drop the agent's frames, and the middle of a very deep stack."""
    kept = [place for place in found if not place[0].startswith(AGENT_DIR)]
    if len(kept) > MAX_FRAMES:
        del kept[MAX_FRAMES // 2 : -MAX_FRAMES // 2]
    return kept


def brief(stack: Sequence[FrameRow], code: CodeMap) -> list[FrameRow]:
    """Keep the user's innermost frame, the library call that it makes, and the innermost frame."""
    for index in range(len(stack) - 1, -1, -1):
        if code.is_user(stack[index][0]):
            return [*stack[index : index + 2], *stack[index + 2 :][-1:]]
    return list(stack[-1:])


def current_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame, like `sys._current_frames` but without its deadlock."""
    if sys.version_info >= (3, 12):
        return sys._current_frames()
    import gc

    # Before Python 3.12, a garbage collection can start inside the call while it holds a lock, and
    # deadlock the process.
    enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if enabled:
            gc.enable()
