"""Takes kernels out of torch's dispatcher while the job runs.

The dispatcher has no lock for its readers. A call first works out which keys have a kernel, then
looks the kernel up, and then runs it through a plain reference. So a removal has two dangers:

- A thread that is inside the kernel, or waits there for the GIL, would use freed memory. Holding a
  copy of the kernel prevents that.
- A thread between the first two steps would find no kernel, and raise. So kernels are removed only
  at a moment when no other thread stands in code that calls operators.
"""

from __future__ import annotations

import _thread
import sys
from _collections import deque  # type: ignore[import-not-found,unused-ignore]
from itertools import compress, starmap

from .. import backward, places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# A thread whose innermost frame is in one of these files may be on its way into a kernel.
_CALLERS = (
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/",
    "/torch/_ops.py",
    places.AGENT_DIR + "hooks/collectives.py",
)
# These functions may wait for long, and call only operators whose kernels stay.
_WAITS = ("send", "recv", "barrier", "monitored_barrier")

_removed: deque[object] = deque(maxlen=1024)


def can_remove() -> bool:
    """Return whether a kernel can be kept alive after its removal, as from torch 2.9."""
    return hasattr(sys.modules["torch"].library, "get_kernel")


def quiet_moment() -> dict[int, FrameType] | None:
    """Return each thread's innermost frame, unless another thread may be calling an operator."""
    if backward.asker() is not None:
        return None  # Autograd's threads have no frames.
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    codes = {id(frame.f_code): frame.f_code for frame in frames.values()}
    for code in codes.values():
        if code.co_name not in _WAITS and any(part in code.co_filename for part in _CALLERS):
            return None
    return frames


def remove(name: str, library: Any, moment: dict[int, FrameType]) -> bool:
    """Remove an operator's kernel, if the other threads still stand as at the quiet `moment`."""
    _removed.append(sys.modules["torch"].library.get_kernel(f"c10d::{name}", "BackendSelect"))
    expected = {**moment, _thread.get_ident(): sys._getframe()}
    unchanged = map(expected.__eq__, starmap(sys._current_frames, [()]))
    # The test and the removal run within one call of `list`. No bytecode lies between them, so no
    # other thread can get the GIL there.
    removed = list(map(type(library.m).reset, compress([library.m], unchanged)))
    expected.clear()  # It holds this frame, which would keep the job's frames alive in a cycle.
    if removed:
        library._destroy()
    return bool(removed)
