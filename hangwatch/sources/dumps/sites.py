"""From an entry's stack to the site of its call."""

import functools
import re

from hangwatch.agent.places import AGENT_DIR
from hangwatch.model import Frame, Stack
from hangwatch.sources.dumps.reader import StackFrame

_PLUMBING = ("/distributed_c10d.py", "/c10d_logger.py", "/torch/autograd/", "/torch/_ops.py")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python\d|/torch/|^<")


def site(stack: list[StackFrame]) -> Stack:
    """The innermost frame that is not installed code, then the library's that made the call."""
    found = (_frame(one.filename, one.line, one.name) for one in stack)
    frames = [frame for frame in found if frame is not None]
    user = next((frame for frame in frames if frame.user), None)
    return tuple(dict.fromkeys(frame for frame in (user, *frames[:1]) if frame is not None))


@functools.lru_cache(4096)
def _frame(file: str, line: int | None, function: str) -> Frame | None:
    if file.startswith(AGENT_DIR) or any(part in file for part in _PLUMBING):
        return None
    return Frame(file, line, function, user=_LIBRARY.search(file) is None)
