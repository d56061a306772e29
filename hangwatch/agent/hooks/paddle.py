"""Records the groups, collectives, steps and evaluation of PaddlePaddle in dynamic mode."""

from __future__ import annotations

import math
import sys
import weakref

from .. import identity, layout, process
from ..rank import GroupChannels
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# For each method of ProcessGroup: its name in reports, and the argument positions of the tensor
# whose size must match on all members, of the root or peer, and of the reduce op. Most methods also
# have a variant whose name ends in `_on_calc_stream`.
_OPS: dict[str, tuple[str, int | None, int | None, int | None]] = {
    "all_reduce": ("all_reduce", 0, None, 1),
    "allreduce": ("all_reduce", 0, None, 1),
    "broadcast": ("broadcast", 0, 1, None),
    "reduce": ("reduce", 0, 1, 2),
    # Its overloads order their arguments differently.
    "all_gather": ("all_gather", None, None, None),
    "all_gather_into_tensor": ("all_gather", None, None, None),
    "all_gather_partial": ("all_gather", None, None, None),
    "reduce_scatter": ("reduce_scatter", 0, None, 2),
    "reduce_scatter_tensor": ("reduce_scatter", 0, None, 2),
    "scatter": ("scatter", None, 2, None),
    "scatter_tensor": ("scatter", None, 2, None),
    "gather": ("gather", 0, 2, None),
    "all_to_all": ("all_to_all", None, None, None),
    "all_to_all_tensor": ("all_to_all", None, None, None),
    "all_to_all_single": ("all_to_all", None, None, None),
    "alltoall": ("all_to_all", None, None, None),
    "alltoall_single": ("all_to_all", None, None, None),
    "barrier": ("barrier", None, None, None),
    "send": ("send", 0, 1, None),
    "send_partial": ("send", 0, 1, None),
    "recv": ("recv", 0, 1, None),
    "recv_partial": ("recv", 0, 1, None),
}


class _PaddleHooks:
    """The observers of Paddle's process groups."""

    def __init__(self) -> None:
        self._groups: dict[
            int, tuple[GroupChannels, Any]
        ] = {}  # Keyed by the handle's id. The handle is stored too, so that its id is not reused.
        self._joining = 0  # The channel of the rendezvous in progress, or 0.

    def init_begins(self, *args: Any, **kwargs: Any) -> None:
        """Record the start of the first `init_parallel_env` as a rendezvous."""
        launched = identity.rank_from_environment()
        rank = process.become_rank() if launched and launched.size > 1 else None
        if rank is not None and launched is not None and rank.asked is None:
            self._joining = rank.begin_rendezvous(launched.key, launched.rank, launched.size, None)

    def made(self, group: Any, *args: Any, **kwargs: Any) -> None:
        """Define a new group's channels. The first group also ends the rendezvous."""
        rank, handle = process.rank, group.process_group
        if rank is None or handle is None:
            return
        if self._joining:
            rank.end_rendezvous(self._joining, group.rank)
            self._joining = 0
        label = str(group.id) if group.id else "default"
        made = GroupChannels(
            rank, str(group.id), list(group.ranks), label, str(handle.name()).lower()
        )
        self._groups[id(handle)] = (made, handle)

    def watch(self, owner: Any, method: str, op: str, *positions: int | None) -> None:
        """Record the calls of one method of ProcessGroup, given its entry in `_OPS`."""
        last = [0]

        def record(handle: Any, *args: Any, **kwargs: Any) -> None:
            rank, (group, _) = process.rank, self._groups.get(id(handle), (None, None))
            last[0] = 0
            if rank is None or group is None or not group.channel:
                return
            tensor, root, how = (
                None if i is None or i >= len(args) else args[i] for i in positions
            )
            root = kwargs.get("dst", kwargs.get("src", root))
            if root is not None and not 0 <= root < len(group.members):
                return  # Paddle will reject it.
            root = -1 if root is None else group.members[root]
            journal = rank.journal
            channel = group.pair(op, root) if op in ("send", "recv") else group.channel
            if tensor is None and positions[0] is not None:
                journal.counters[layout.BROKEN] = 1
            elements = -1 if tensor is None else math.prod(tensor.shape)
            dtype = 0 if tensor is None else journal.name(str(tensor.dtype).lower())
            how = journal.name(str(how).lower()) if how is not None else 0
            site = rank.site(sys._getframe())
            journal.issue(channel, site, journal.name(op), elements, dtype, root, how)
            last[0] = channel

        def rejected() -> None:
            if last[0] and process.rank is not None and isinstance(sys.exc_info()[1], TypeError):
                process.rank.journal.retract(last[0])

        observe(owner, method, record, failed=rejected)


_groups = _PaddleHooks()


def watch_init(parallel: Any) -> None:
    """Hook `init_parallel_env`, before Paddle's packages import it by name."""
    observe(parallel, "init_parallel_env", _groups.init_begins)


def _evaluated(model: Any) -> None:
    if any(not parameter.stop_gradient for parameter in model.parameters()):
        process.tracker.model_evaluated(weakref.ref(model))


def watch_paddle(paddle: Any) -> None:
    """Hook Paddle's groups, collectives, backward passes, eval mode and optimizers."""
    core = paddle.base.core
    observe(
        sys.modules["paddle.distributed.communication.group"].Group, "__init__", after=_groups.made
    )
    for method, (op, *positions) in _OPS.items():
        for name in (method, f"{method}_on_calc_stream"):
            _groups.watch(getattr(core, "ProcessGroup", None), name, op, *positions)
    observe(core.eager, "run_backward", lambda *args, **kwargs: process.tracker.backward())
    observe(paddle.nn.Layer, "eval", after=_evaluated)
    for optimizer in (paddle.optimizer.Optimizer, paddle.optimizer.Adam, paddle.optimizer.AdamW):
        observe(optimizer, "step", after=lambda *args, **kwargs: process.tracker.optimizer_step())
