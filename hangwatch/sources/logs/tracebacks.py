"""Puts Python's tracebacks together from lines that several processes have mixed."""

import functools
import re
from collections import Counter
from dataclasses import dataclass, field

from hangwatch.model import Error, Frame, Stack
from hangwatch.model.logs import Clue
from hangwatch.sources.dumps.entries import is_users

MARK = "Traceback (most recent call last)"
MAX_FRAMES = 64  # the innermost are kept
_RAY_HEADER = re.compile(r"ray::\S{1,200} \(pid=(\d{1,9}), ip=([\w.:]{1,45})")
_FRAME = re.compile(r' {1,9}File "(.{1,999}?)", line (\d{1,9})(?:, in (\S{1,200}))?')
_RECORDED_FRAME = re.compile(r"#(\d{1,3}) (\S{1,200}) from (.{1,999}):(\d{1,9})$")
_NAME = re.compile(r"(?:[\w<>]{1,60}\.){0,12}(\w{1,80})(?:\([\w.]{1,80}\))?(?=:|$)")
_USUAL_ENDINGS = ("Error", "error", "Exception", "Interrupt", "Exit", "Iteration", "imeout")
_DIGITS = str.maketrans("123456789", "000000000")
_TOP_LEVEL = ("<module>", "_run_module_as_main")


@dataclass
class Traceback:
    """The traceback that one writer is printing, or several if its processes share one label."""

    margin: str  # what stood before the header, such as a logger's time and level
    own: bool  # only one process writes under this label
    count: int = 1  # how many have begun and not ended
    mixed: bool = False
    frames: list[Frame] = field(default_factory=list)
    _awaits_code: bool = False

    def body(self, text: str) -> str:
        """Return a line without the margin, if it has the same as the header."""
        width = len(self.margin)
        same = text[:width].translate(_DIGITS) == self.margin.translate(_DIGITS)
        return text[width:] if same else text

    def add(self, text: str) -> bool:
        """Take a frame or its source line, and return False for a line that is neither."""
        if found := _FRAME.match(text):
            self.frames.append(_frame(found[1], int(found[2]), found[3] or "<module>", None))
            del self.frames[1:-MAX_FRAMES]
        elif not text.startswith("  "):
            return False
        elif self._awaits_code and (last := self.frames[-1]).user:
            self.frames[-1] = _frame(last.file, last.line, last.function, text.strip()[:200])
        self._awaits_code = bool(found) and not self.mixed
        return True

    def end(self, text: str) -> Error | None:
        """Return the exception if this line names one."""
        name = _NAME.match(text)
        if name is None or not self.frames:
            return None
        # Among the output of other processes, `Epoch: 3` would pass for an exception too.
        is_class = name[1][0].isupper() and not name[1].isupper() and (self.own or "." in name[0])
        if not (is_class or name[1].endswith(_USUAL_ENDINGS)):
            return None
        self.count -= 1
        if self.mixed and not text[name.end() :].strip(": "):
            return None  # Its message is somewhere in another process's line.
        return Error(text.strip()[:500], self._stack())

    @property
    def reaches_top(self) -> bool:
        """Whether it begins at the top of a script, as that of an uncaught exception does."""
        return any(frame.function in _TOP_LEVEL for frame in self.frames[:1])

    def _stack(self) -> Stack:
        if not self.mixed:
            return tuple(self.frames)
        # Mixed frames can be told apart only if all the processes print the same.
        counts = Counter(Frame(f.file, f.line, f.function, f.user) for f in self.frames)
        return tuple(counts) if min(counts.values()) > 1 else ()


def header(text: str) -> tuple[str, dict[str, object]] | None:
    """Return the margin of a line that begins a traceback, and what it says of the process."""
    if MARK in text:
        return text.partition(MARK)[0].removesuffix("Original "), {}
    if "ray::" in text and (found := _RAY_HEADER.search(text)):
        return "", {"pid": int(found[1]), "host": found[2], "launcher": "ray", "fatal": "maybe"}
    return None


def add_recorded_frame(call_site: Clue, text: str) -> bool:
    """Take the next frame of a stack that the watchdog prints, from the innermost outwards."""
    found = _RECORDED_FRAME.match(text)
    stack = call_site.errors[0].stack if call_site.errors else ()
    if found is None or int(found[1]) != len(stack) or len(stack) == MAX_FRAMES:
        return False
    call_site.errors = (Error("", (_frame(found[3], int(found[4]), found[2], None), *stack)),)
    return True


@functools.lru_cache(4096)
def _frame(file: str, line: int | None, function: str, code: str | None) -> Frame:
    return Frame(file, line, function, is_users(file), code)
