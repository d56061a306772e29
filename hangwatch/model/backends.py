"""What each of torch.distributed's backends does with a call, as far as a verdict depends on it.

Code elsewhere reads these traits and never compares a backend's name, so a new backend needs only
a row here.
"""

from typing import NamedTuple


class BackendTraits(NamedTuple):
    """How one backend behaves.

    The defaults are for a backend without a row, such as xccl, hccl or mpi. They assume whatever
    lets a verdict claim the least: a rank may be waiting although its stack does not show it, and
    calls that differ may still finish.
    """

    # A call returns once it is enqueued, and a device runs the calls in order. Otherwise a call
    # blocks its caller, and Flight Recorder marks it as retired but never as completed.
    enqueues: bool = True
    # init_process_group may return before all ranks have called it. The members then meet in the
    # first call, which blocks on the host.
    connects_lazily: bool = True
    # A thread of the backend aborts the process when a call times out or the GPU reports an error.
    has_watchdog: bool = True
    # With timing switched on, it records when the GPU reaches each call.
    has_start_events: bool = False
    # Flight Recorder's status numbers its calls by their `op_id`, from 0.
    status_by_op_id: bool = False
    # Each entry of Flight Recorder has the group's count of collectives, and some calls make none.
    entries_have_counts: bool = False
    # Messages are paired in the order of their calls, and not by their tags.
    pairs_in_order: bool = False
    # Calls that differ in their op or their root block for ever.
    blocks_on_other_op: bool = False
    runs_as_all_reduce: str | None = None  # an op that it cannot tell from an all_reduce
    uses_nccl: bool = False  # NCCL's variables apply to it


_NCCL = BackendTraits(
    has_start_events=True, pairs_in_order=True, runs_as_all_reduce="barrier", uses_nccl=True
)
_BLOCKING = BackendTraits(enqueues=False, connects_lazily=False, has_watchdog=False)
_BACKENDS = {
    "nccl": _NCCL._replace(entries_have_counts=True),
    # torch's default from 2.16
    "nccl2": _NCCL._replace(has_start_events=False, status_by_op_id=True),
    "gloo": _BLOCKING._replace(blocks_on_other_op=True, runs_as_all_reduce="reduce_scatter"),
    "": _BLOCKING,  # init_process_group and new_group, which belong to no backend
}
_OTHER = BackendTraits()


def traits_of(backend: str) -> BackendTraits:
    """Return the traits of the backend with this name."""
    return _BACKENDS.get(backend, _OTHER)
