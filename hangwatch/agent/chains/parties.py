"""The parties to a process's waits, and what one of them can wait for."""

from __future__ import annotations

from .. import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType
    from typing import Any

    from ..origins import Origin
    from .reach import Code

# The packages whose frames only carry out a wait, or run the job's code.
_MACHINERY = (
    *("threading", "queue", "selectors", "subprocess"),
    *("concurrent", "multiprocessing", "asyncio", "anyio", "uvloop"),
)
# The methods that end each kind of wait whose object does not know who will call them.
ANSWERS = {
    "item": ("put", "put_nowait"),
    "room": ("get", "get_nowait"),
    "drain": ("task_done",),
    "event": ("set",),
    "condition": ("notify", "notify_all"),
    # A coroutine that is inside `async with` holds the method that will leave it.
    "semaphore": ("release", "__aexit__"),
    "lock": ("release", "__aexit__"),
    "future": ("set_result", "set_exception"),
    "pipe": ("send", "send_bytes"),
}


class Party:
    """A thread, a task, an executor's job or a child process, alive or not.

    `codes` and `values` are where the search for the objects that it uses begins.
    """

    def __init__(self, kind: str, name: object, subject: Any = None) -> None:
        self.kind = kind
        self.name = name[:200] if type(name) is str else "?"
        self.subject = subject  # Its Thread or Task, if it is alive.
        self.origin: Origin | None = None
        self.frames: list[FrameType] = []  # The outermost is first.
        self.codes: list[Code] = []
        self.values: list[Any] = []
        self.pid: int | None = None
        self.ended = False
        self.status: int | None = None  # As in `subprocess`, it is negative for a signal.
        self.error: dict[str, object] | None = None

    def stack(self) -> list[places.FrameRow]:
        """Return where it is. For one that has ended, that is where its function begins."""
        if self.ended:
            return [(c.co_filename, c.co_firstlineno, c.co_name) for c, _ in self.codes[:1]]
        rows = [places.row(f) for f in self.frames]
        return places.trimmed(rows)

    def waiting_frames(self) -> list[FrameType]:
        """Return the frames of the standard library at the inner end of its stack."""
        ends = (i + 1 for i, frame in enumerate(self.frames) if not is_machinery(frame))
        return self.frames[max(ends, default=0) :]


class Wait:
    """What a party waits for. `on` is one of the kinds that `model/ranks.py` describes.

    `parties` should end the wait. Where they are not known, `subject` is the object waited on.
    """

    def __init__(
        self, on: str, parties: Sequence[Party] = (), subject: Any = None, inferred: bool = False
    ) -> None:
        self.on, self.parties, self.subject, self.inferred = on, parties, subject, inferred
        self.count = len(parties)
        self.endless = False


def work_item(frame: FrameType) -> Any:
    """Return the job of a thread pool that this frame runs, or None."""
    return local(frame, "self") if where(frame) == ("concurrent.futures.thread", "run") else None


def local(frame: FrameType, name: str) -> Any:
    """Return a local variable of a frame of the standard library that ends with its wait.

    Before Python 3.13 the frame keeps a copy of its variables. If a future then fails, that copy
    keeps its exception until the next garbage collection. Clearing it is unsafe under a tracer.
    """
    return frame.f_locals.get(name)


def where(frame: FrameType) -> tuple[str, str]:
    """Return a frame's module and function. `multiprocess` is a copy of `multiprocessing`."""
    module = dict.get(frame.f_globals, "__name__")
    package, dot, rest = (module if type(module) is str else "").partition(".")
    package = "multiprocessing" if package == "multiprocess" else package
    return package + dot + rest, frame.f_code.co_name


def is_machinery(frame: FrameType) -> bool:
    """Return whether a frame only carries out a wait, runs the job's code, or is the agent's."""
    package = where(frame)[0].partition(".")[0]
    return package in _MACHINERY or frame.f_code.co_filename.startswith(places.AGENT_DIR)
