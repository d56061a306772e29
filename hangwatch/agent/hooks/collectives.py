"""Records each of torch's collectives, through a kernel registered in its dispatcher.

Patching `torch.distributed` would miss the calls made from C++, including DDP's. All calls pass
through the `c10d` operators, so a kernel on the BackendSelect key can record each and pass it on.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from time import perf_counter

from .. import backward, callers, flight, layout, process
from ..safety import attempt, hide_frame, note_fault
from . import c10d as c10d_info
from . import dispatcher, graphs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import FrameType
    from typing import Any

    from ..journal import CallKind
    from ..rank import GroupChannels, RankAgent
    from .polling import TorchPoller

    # What similar calls share: their channel, whether their size is compared, and their kind. The
    # kind is None for calls that are not recorded; the flag then says whether to count them.
    _CallTemplate = tuple[int, bool, CallKind | None]

# For each operator: its name in reports, and the index of the argument whose size must be the same
# on all members.
_OPS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 0),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("monitored_barrier", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
# Flight Recorder does not show these calls, or not on every backend. They are always hooked.
RARE = ("barrier", "monitored_barrier_", "send", "recv_", "recv_any_source_")
# gloo carries these out as one all_reduce for each tensor, and numbers each. So does the hook.
_PARTS_ON_GLOO: dict[str, Callable[[Any], int]] = {
    "reduce_scatter_": lambda args: len(args[1][0]) if args[1] else 1,
    "reduce_scatter_tensor_coalesced_": lambda args: len(args[0]),
}
_TIME_EVERY = 31  # A prime, so that it falls on all calls of a loop.
_REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_MAX_TEMPLATES = 4096


class CollectiveRecorder:
    """Registers the kernels, and caches what they have learned about groups and calls."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._libraries: dict[str, Any] = {}  # One for each hooked operator.
        self.poller: TorchPoller | None = None
        self.pinned: set[str] = set()  # The operators that other threads than the main one call.
        self._calls = dict.fromkeys(_OPS, 0)  # Since the last tally.
        self._costs_s = [0.0] * 9  # The time that it took to record some recent calls.
        self._owners: dict[int, GroupChannels] = {}  # By channel.
        self._groups: dict[tuple[str, bool], GroupChannels] = {}
        self._templates: dict[tuple[object, ...], _CallTemplate] = {}

    def forget_groups(self) -> None:
        """Clear the caches, after a change that may have given a group's name a new meaning."""
        self._groups.clear()
        self._templates.clear()

    def install(self, names: Iterable[str] = _OPS) -> None:
        """Register a kernel for each operator that lacks one, or for none if that fails."""
        torch = sys.modules["torch"]
        missing = [n for n in names if n not in self._libraries and hasattr(torch.ops.c10d, n)]
        try:
            for name in missing:
                self._libraries[name] = torch.library.Library("c10d", "IMPL")
                self._register(torch, name, getattr(torch.ops.c10d, name).default)
        except Exception:
            for name in self._libraries.keys() & missing:
                self._libraries.pop(name)._destroy()  # Missed calls would show false mismatches.
            raise

    def removable(self) -> list[str]:
        """Return the hooked operators whose calls can be left to Flight Recorder."""
        return [name for name in self._libraries if name not in RARE and name not in self.pinned]

    def remove(self, names: list[str], moment: dict[int, FrameType]) -> None:
        """Unhook these operators, for as long as the quiet `moment` lasts."""
        for name in names:
            if dispatcher.remove(name, self._libraries[name], moment):
                del self._libraries[name]

    def unhooked(self) -> set[str]:
        """Return the reports' names for the operators that have no kernel."""
        known = sys.modules["torch"].ops.c10d
        return {_OPS[n][0] for n in _OPS.keys() - self._libraries.keys() if hasattr(known, n)}

    def take_tally(self) -> tuple[dict[str, int], float]:
        """Return each operator's calls since the last tally, and the usual time to record one."""
        calls = dict(self._calls)
        self._calls.update(dict.fromkeys(calls, 0))
        costs_s = sorted(filter(None, self._costs_s)) or [0.0]
        return calls, costs_s[len(costs_s) // 2]

    def _register(self, torch: Any, name: str, operator: Any) -> None:
        """Register the kernel that records one operator's calls and passes them on."""
        record = self._recording(torch, name, [arg.name for arg in operator._schema.arguments])
        later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        # An error normally means that torch rejected the call. But monitored_barrier blocks inside
        # the dispatcher, so its error is the outcome of a call that did happen.
        retractable = name != "monitored_barrier_"
        modern = (
            hasattr(operator._handle, "redispatch_boxed") if hasattr(operator, "_handle") else False
        )

        def by_key(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return operator._op_dk(keys.highestPriorityTypeId(), *args, **kwargs)

        redispatch = operator._handle.redispatch_boxed if modern else by_key
        bits_of = getattr(torch._C.DispatchKeySet, "raw_repr", repr)
        onward: dict[object, Any] = {}
        nccl_group = flight.by_channel.get
        tally, costs_s, owners = self._calls, self._costs_s, self._owners
        parts_of, message = _PARTS_ON_GLOO.get(name), _OPS[name][0] in ("send", "recv")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            rank, channel, bits = process.rank, 0, bits_of(keys)
            poller, parts = self.poller, 1
            group = counter = None
            if rank is not None:
                try:
                    number = tally[name] = tally[name] + 1
                    began = perf_counter() if number % _TIME_EVERY == 1 else 0.0
                    if get_ident() != rank.endpoint.main_thread and _has_own_will(rank):
                        self.pinned.add(name)
                    try:
                        caller = sys._getframe(1)
                    except ValueError:
                        caller = None  # A C++ thread has no Python caller.
                    if poller is not None:
                        poller.poll(rank)
                    channel = record(rank, bits, args, caller)
                    if parts_of is not None and channel and owners[channel].backend == "gloo":
                        parts = parts_of(args) or 1
                        for _ in range(parts - 1):
                            record(rank, bits, args, caller)
                    group = nccl_group(channel)
                    if group is not None:
                        group.queue.enter(channel, rank.journal.issued(channel), graphs.capturing)
                    if poller is not None and channel:
                        counter = poller.enter(owners[channel], message)
                    if began:
                        costs_s[number % len(costs_s)] = perf_counter() - began
                except Exception as error:
                    rank.journal.counters[layout.BROKEN] = 1
                    note_fault(error)
            counted = 0 if message else parts if retractable else None
            try:
                if bits not in onward:
                    onward[bits] = keys & later
                work = redispatch(onward[bits], *args, **kwargs)
            except BaseException as error:
                if rank is not None and channel and retractable:
                    attempt(rank.journal.retract, channel, parts)
                elif rank is not None and channel:
                    attempt(rank.failed_calls.note, [channel])
                if group is not None:
                    attempt(group.reject, channel)
                counted = counted and None
                hide_frame(error)
                raise
            finally:
                if poller is not None and counter is not None:
                    attempt(poller.leave, rank, counter, counted)
            if group is not None:
                group.queue.inside = None
            return work

        def kernel_without_keys(*args: Any, **kwargs: Any) -> Any:
            tensors = args[_OPS[name][1]]
            first = tensors[0] if isinstance(tensors, list) else tensors
            return kernel(torch._C._dispatch_keys(first), *args, **kwargs)

        if modern:
            self._libraries[name].impl(name, kernel, "BackendSelect", with_keyset=True)
        else:  # torch 2.3 does not pass the dispatch keys to a kernel.
            self._libraries[name].impl(name, kernel_without_keys, "BackendSelect")

    def _recording(self, torch: Any, name: str, args: list[str]) -> Callable[..., int]:
        """Return a function that records one call of an operator and returns its channel.

        That function runs in every collective, so all that can be is computed here or cached.
        """
        op, tensors_at = _OPS[name]
        group_at = args.index("process_group")
        reduce_at = (
            args.index("reduce_op") if "reduce_op" in args and _exposes_reduce_op(torch) else 0
        )
        root_at = next((args.index(arg) for arg in ("root_rank", "dst", "src") if arg in args), 0)
        sized, paired = not op.endswith("barrier"), op in ("send", "recv")
        listed = name in ("allgather_", "reduce_scatter_")
        unbox = torch._C._distributed_c10d.ProcessGroup.unbox
        templates = self._templates

        def make_template(
            rank: RankAgent, handle: Any, first: Any, root: int, how: int
        ) -> _CallTemplate:
            if first.is_meta or type(first).__name__ == "FakeTensor":
                return 0, False, None  # The call is being traced, and communicates nothing.
            key = (handle.group_name, first.is_cpu)
            group = self._groups.get(key)
            if group is None:
                group = self._groups[key] = c10d_info.describe(
                    rank, self._c10d, handle, first.device
                )
                if first.is_cuda:
                    c10d_info.note_gpu(rank, first.device)
            if not group.channel or root >= len(group.members):
                return 0, True, None  # Count it as activity, but do not record it.
            root = group.members[root] if root >= 0 else -1
            name = rank.journal.name
            kind = rank.journal.kind(
                name(op),
                name(first.dtype) if sized else 0,
                root,
                name(_REDUCE_OPS[how]) if 0 <= how < len(_REDUCE_OPS) else 0,
            )
            channel = group.pair(op, root) if paired else group.channel
            self._owners[channel] = group
            if paired:
                flight.add_pair(group.channel, channel, root)
            return channel, sized and not first.is_sparse, kind

        def record(rank: RankAgent, keys: object, values: Any, caller: FrameType | None) -> int:
            first = values[tensors_at]
            if type(first) is list:
                if not first:
                    return 0  # torch will reject this call.
                elements = first[0].numel() if len(first) == 1 else sum(t.numel() for t in first)
                first = first[0]
            else:
                elements = first.numel()
            handle = unbox(values[group_at])
            root = values[root_at] if root_at else -1
            how = values[reduce_at]._get_method("op")() if reduce_at else -1
            # The dispatch keys stand for the tensors' device and layout.
            key = (name, keys, handle.group_name, type(first), first.dtype, root, how)
            template = templates.get(key)
            if template is None:
                if len(templates) >= _MAX_TEMPLATES:
                    templates.clear()
                template = templates[key] = make_template(rank, handle, first, root, how)
            channel, counted, kind = template
            journal = rank.journal
            if kind is None:
                journal.counters[layout.CALLS] += counted
                return 0
            if graphs.capturing:
                journal.distrust(channel)  # A captured call may be replayed any number of times.
            if not counted or (listed and _uneven(values[1 - tensors_at])):
                elements = -1
            journal.issue_kind(channel, rank.site(caller), elements, kind)
            return channel

        return record


def _has_own_will(rank: RankAgent) -> bool:
    """Return whether this thread does anything but run the main thread's backward pass."""
    main = rank.endpoint.main_thread
    return backward.asker() != main or callers.name_of(get_ident(), main) is not None


def _exposes_reduce_op(torch: Any) -> bool:
    """Return whether Python can read a call's reduce op, which older releases do not allow."""
    schemas = torch._C._jit_get_custom_class_schemas()
    return any(schema.name == "op" and "c10d.ReduceOp" in str(schema) for schema in schemas)


def _uneven(lists: Any) -> bool:
    """Return whether a list of tensors to gather or scatter has different sizes.

    NCCL allows that. Each rank's own tensor then has a different size too, so sizes must not be
    compared.
    """
    return bool(lists) and len({tensor.numel() for tensor in lists[0]}) > 1
