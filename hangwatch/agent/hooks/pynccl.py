"""Counts the calls that vLLM and SGLang make on NCCL directly, which torch never sees."""

from __future__ import annotations

from .. import layout, process
from ..safety import observe
from . import graphs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each library, and each of its releases, has only some of these methods.
_CALLS = (
    "all_reduce",
    "outplace_all_reduce",
    "all_gather",
    "all_gatherv",
    "cp_all_gather_into_tensor",
    "reduce_scatter",
    "reduce_scatterv",
    "broadcast",
    "send",
    "recv",
)


def watch_communicator(module: Any) -> None:
    """Hook the module's class `PyNcclCommunicator`."""

    def called(communicator: Any, *args: Any, **kwargs: Any) -> None:
        # A disabled communicator returns at once, and a captured call runs only when replayed.
        if not (graphs.capturing or getattr(communicator, "disabled", False)):
            counters = process.tracker.counters
            counters[layout.DIRECT_CALLS] += 1
            counters[layout.CALLS] += 1

    for name in _CALLS:
        observe(getattr(module, "PyNcclCommunicator", None), name, called)
