"""Makes "nccl" a backend of `torch.distributed`, whose calls pass through torch's dispatcher.

Python cannot implement a c10d backend. So each group holds torch's fake backend for C++ to find,
and the stand-in takes over the CPU kernels of the `c10d` operators. Calls on gloo pass through.
"""

import copy
import types
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from . import recorder
from .communicator import Collective
from .cuda import supply
from .group import ProcessGroupNCCL
from .native import frameless, frameless_method
from .payloads import Payload, reduce

_backends = {}  # Keyed by torch's process group.
_library = None


def _size(tensors):
    return tuple(tensor.nbytes for tensor in tensors)


def _listed(value):
    """Return an operator's tensor, list of tensors or list of such lists as one list."""
    if not isinstance(value, list):
        return [value]
    return [tensor for item in value for tensor in _listed(item)]


def _collective(name, rank, size, inputs, outputs, a):
    """Return the recorder's name for an operator, and the call that it makes.

    In each way to combine the members' inputs, `sent[m][i]` is input `i` of member `m`.
    """
    root = getattr(a, "root_rank", None)
    how = a.reduce_op._get_method("op")() if hasattr(a, "reduce_op") else None

    def call(kind, sized, combine, algorithm="ring", inputs=inputs, outputs=outputs):
        return Collective((kind, _size(sized), root), Payload(inputs, outputs, combine), algorithm)

    def each(function):
        return lambda sent: [function(list(values)) for values in zip(*sent, strict=True)]

    def firsts(sent):
        return [values[0] for values in sent]

    def mine(sent):
        return [values[rank] for values in sent]

    summed = each(partial(reduce, how))
    match name:
        case "allreduce_" | "allreduce_coalesced_":
            title = "all_reduce" if name == "allreduce_" else "allreduce_coalesced"
            return title, call("all_reduce", inputs, summed)
        case "broadcast_":
            return "broadcast", call("broadcast", inputs, lambda sent: sent[root])
        case "reduce_":
            return "reduce", call("reduce", inputs, summed, outputs=outputs * (rank == root))
        case "allgather_":
            sized = inputs if len(set(_size(outputs))) == 1 else outputs
            return "all_gather", call("all_gather", sized, firsts)
        case "_allgather_base_" | "allgather_into_tensor_coalesced_":
            title = "_all_gather_base" if "base" in name else "all_gather_into_tensor_coalesced"
            return title, call("all_gather", inputs, each(torch.cat))
        case "reduce_scatter_":
            sized = outputs if len(set(_size(inputs))) == 1 else inputs
            return name[:-1], call("reduce_scatter", sized, lambda sent: [summed(sent)[rank]])
        case "_reduce_scatter_base_" | "reduce_scatter_tensor_coalesced_":
            share = each(lambda values: reduce(how, values).view(size, -1)[rank])
            return name[:-1], call("reduce_scatter", outputs, share)
        case "gather_":
            return "gather", call("gather", inputs, firsts, "peers")
        case "scatter_":
            return "scatter", call("scatter", outputs, lambda sent: [sent[root][rank]], "peers")
        case "alltoall_":
            return "all_to_all", call("all_to_all", [], mine, "peers")
        case "alltoall_base_":
            splits = a.input_split_sizes
            parts = list(a.input.split(splits) if splits else a.input.chunk(size))
            joined = call("all_to_all", [], lambda sent: [torch.cat(mine(sent))], "peers", parts)
            return "all_to_all", joined
    raise RuntimeError(f"Backend nccl does not support {name}")


def _kernel(name, schema, original, keys, *args, **kwargs):
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
    a = types.SimpleNamespace(**{"async_op": True, **given, **kwargs})
    group = _backends.get(c10d.ProcessGroup.unbox(a.process_group))
    if group is None:
        return (yield partial(original.call_boxed, keys, *args, **kwargs))
    outputs = _listed(args[0])
    inputs = outputs if schema.arguments[1].name == "process_group" else _listed(args[1])
    peer = next((given[key] for key in ("root_rank", "dst", "src") if key in given), 0)
    if not 0 <= peer < group.size():
        raise ValueError(f"invalid rank: {peer}")
    if name == "send":
        work = yield from group.message(peer, Payload(inputs, [], None))
    elif name == "recv_":
        work = yield from group.message(peer, Payload([], outputs, lambda sent: sent[0]))
    elif name == "barrier":
        # It is an all-reduce of one float, and would match a user's.
        one = [torch.zeros(1)]
        call = Collective(("all_reduce", _size(one), None), Payload(one, one, lambda sent: sent[0]))
        work = yield from group.barrier(call, a.async_op)
    else:
        title, call = _collective(name, group.rank(), group.size(), inputs, outputs, a)
        recorded = (outputs, inputs) if name == "scatter_" else (inputs, outputs)
        work = yield from group.collective(title, call, a.async_op, recorded)
    return (args[0], work.boxed()) if len(schema.returns) == 2 else work.boxed()


def _override(name, action):
    """Let a method of torch's process group act on the stand-in, if the group has one."""
    original = getattr(c10d.ProcessGroup, name)

    def method(handle, *args, **kwargs):
        if handle not in _backends:
            return (yield partial(original, handle, *args, **kwargs))
        result = action(_backends[handle], partial(original, handle), *args, **kwargs)
        return (yield from result) if isinstance(result, types.GeneratorType) else result

    setattr(c10d.ProcessGroup, name, frameless_method(method))


def _barrier(group, original, opts=None):
    opts = opts or c10d.BarrierOptions()
    opts.device = torch.device("cpu")
    return (yield partial(original, opts))


def _describe(group, original, description):
    group.names = (group.names[0], description)
    original(description)


def _split(parent, original, ranks, timeout, opts, group_name, group_desc, **others):
    yield from parent.take_part_in_split()
    if parent.rank() not in ranks:
        return None
    options, members = copy.copy(opts), parent.options.global_ranks_in_group or range(parent.size())
    supply(options, _timeout=timeout, group_name=group_name, split_from=None)
    options.global_ranks_in_group = [members[rank] for rank in ranks]
    place = (
        dist.PrefixStore(f"{group_name}/", parent.store),
        ranks.index(parent.rank()),
        len(ranks),
    )
    handle, group = c10d.ProcessGroup(*place), ProcessGroupNCCL(*place, options)
    handle._set_default_backend(c10d.ProcessGroup.BackendType.NCCL)
    for device in ("cpu", "cuda"):
        handle._register_backend(torch.device(device), handle.BackendType.NCCL, group)
    handle._set_group_name(group_name)
    handle._set_group_desc(group_desc)
    yield from group.connect_eagerly()
    return handle


def _register_backend(original, handle, device, kind, backend=None):
    if isinstance(backend, ProcessGroupNCCL):
        _backends[handle], backend = backend, backend.placeholder
    original(handle, device, kind, backend)


def install_bindings():
    """Supply what a CUDA build has in `torch._C`, before torch or the agent looks there."""
    supply(
        c10d,
        ProcessGroupNCCL=ProcessGroupNCCL,
        _DEFAULT_PG_NCCL_TIMEOUT=ProcessGroupNCCL.Options()._timeout,
        _dump_nccl_trace=recorder.dump,
    )
    register = partial(_register_backend, c10d.ProcessGroup._register_backend)
    c10d.ProcessGroup._register_backend = lambda *args: register(*args)
    for name, action in {
        "_get_backend": lambda group, _, device: group,
        "_get_sequence_number_for_group": lambda group, _: group.collectives,
        "_enable_collectives_timing": lambda group, _: supply(group, timing=True),
        "_set_group_desc": _describe,
        "_start_coalescing": lambda group, _, device: group.start_batch(),
        "_end_coalescing": lambda group, _, device: group.end_batch(),
        "barrier": _barrier,
        "set_timeout": lambda group, _, timeout: group._set_default_timeout(timeout),
        "shutdown": lambda group, _: group.shut_down(),
        "split_group": _split,
    }.items():
        _override(name, action)


def install():
    """Let "nccl" serve tensors on the CPU, and take over the operators."""
    global _library
    dist.Backend.backend_capability["nccl"] = ["cpu", "cuda"]
    dist.Backend.default_device_backend_map["cpu"] = "nccl"
    _library = torch.library.Library("c10d", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "c10d" and name != "check_for_nan":
            schema = getattr(torch.ops.c10d, name).default._schema
            kernel = partial(_kernel, name, schema, torch.library.get_kernel(qualified, "CPU"))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _library.impl(name, frameless(kernel), "CPU", with_keyset=True)
