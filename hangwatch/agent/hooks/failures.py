"""Notices when one of torch's blocking collectives raises an error of its backend.

torch describes every such error for its log, so hooking that costs a healthy call nothing.
"""

from __future__ import annotations

import sys

from .. import process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What the backends say when a call has timed out or lost its peer. Other errors reject a call.
_SIGNS = ("timed out", "timeout", "connection closed", "connection reset", "aborted")


def watch_failures(c10d: Any) -> None:
    """Hook the function with which `torch.distributed.c10d_logger` describes a failed call."""

    def failed(function: object, *args: Any, **kwargs: Any) -> None:
        rank, error = process.rank, sys.exc_info()[1]
        if rank is None or not isinstance(error, RuntimeError):
            return
        if any(sign in str(error).lower() for sign in _SIGNS):
            given = (a for a in (*args, *kwargs.values()) if issubclass(type(a), c10d.ProcessGroup))
            group = next(given, c10d.GroupMember.WORLD)
            if group is not None:
                rank.failed_calls.note(rank.channels_of(str(group.group_name)))

    observe(sys.modules.get("torch.distributed.c10d_logger"), "_get_msg_dict", failed)
