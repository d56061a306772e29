"""Works out from a stack which phase a thread is in and what it is doing.

It matches frames against the patterns in `frameworks`, so it needs no hook and also works on stacks
that were read from outside the process.
"""

from __future__ import annotations

from .frameworks import (
    COMMUNICATING,
    COMPILING,
    FETCHING,
    FORWARD,
    FRAMEWORKS,
    IN_JOIN,
    IN_MODEL,
    TRANSFERRING,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from .places import FrameRow

__all__ = [
    "COMMUNICATING",
    "COMPILING",
    "FETCHING",
    "FORWARD",
    "IN_JOIN",
    "IN_MODEL",
    "TRANSFERRING",
    "read",
]

# Flags of a rank that only waits for a request: in a server's own loop, or in a bare `accept`.
SERVING, ACCEPTING = "serving", "accepting"
_FLAGS = frozenset((TRANSFERRING, COMPILING, IN_JOIN, FORWARD, IN_MODEL, COMMUNICATING, FETCHING))
# When one frame matches several rules, the meaning that comes first here decides its phase.
_PRECEDENCE = ("startup", "shutdown", "data", "eval", "checkpoint", *_FLAGS)
_LOADING = ("load_checkpoint", "load_state", "_load_from_checkpoint", "from_pretrained")

# Each rule has the form of an entry of `Framework.frames`.
_RULES: list[tuple[str, tuple[str, ...], str]] = [
    ("/threading.py", ("_shutdown",), "shutdown"),
    ("/multiprocessing/util.py", ("_exit_function",), "shutdown"),
    ("/shutil.py", ("copyfile", "copyfileobj"), TRANSFERRING),
    # Several frameworks and many scripts use these names, so they match in any file.
    ("", ("save_checkpoint",), "checkpoint"),
    ("", _LOADING, TRANSFERRING),
    *(rule for row in FRAMEWORKS for rule in row.frames),
    *((path, (), COMMUNICATING) for row in FRAMEWORKS for path in row.collective_paths),
]
_RULES.sort(key=lambda rule: _PRECEDENCE.index(rule[2]))
_meanings: dict[tuple[str, str], tuple[str, ...]] = {}


def _meanings_of(file: str, function: str) -> tuple[str, ...]:
    found = _meanings.get((file, function))
    if found is None:
        found = tuple(
            meaning
            for part, functions, meaning in _RULES
            if part in file and (not functions or function in functions)
        )
        if len(_meanings) < 20_000:
            _meanings[file, function] = found
    return found


def read(stack: Iterable[FrameRow]) -> tuple[str | None, set[str]]:
    """Return the phase that a stack shows, if any, and the flags of all its frames.

    The stack is given outermost first, and the outermost frame that has a phase decides.
    """
    phase = None
    decided = False
    flags = set()
    for file, _, function in stack:
        for meaning in _meanings_of(file, function):
            if meaning in _FLAGS:
                flags.add(meaning)
                # Whatever a loader calls is part of the phase that asked for the batch.
                decided = decided or meaning == FETCHING
            elif not decided:
                decided = True
                if function != "<module>":  # Importing a library does not enter its phase.
                    phase = meaning
            if meaning == "checkpoint":
                flags.add(TRANSFERRING)
    return phase, flags


def request_wait(stack: Sequence[FrameRow]) -> str | None:
    """Return SERVING or ACCEPTING if the stack ends in a wait for a client's connection."""
    ends = [(file.rpartition("/")[2], function) for file, _, function in stack[-2:]]
    if ends[-1:] == [("socket.py", "accept")]:
        return ACCEPTING
    selects = ends[1:] == [("selectors.py", "select")]
    return SERVING if selects and ends[0][0] == "socketserver.py" else None


def is_at_work(stack: Sequence[FrameRow], is_user: Callable[[str], bool]) -> bool:
    """Return whether a server's thread is in the user's code, in a model or in a collective."""
    in_torch = not read(stack)[1].isdisjoint((IN_MODEL, COMMUNICATING))
    return in_torch or any(is_user(file) for file, _, _ in stack)
