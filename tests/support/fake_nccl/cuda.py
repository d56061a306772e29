"""Gives `torch.cuda` the stand-in GPU, by supplying what a CPU build lacks in `torch._C`.

torch's own Python stays in place wherever a call can block, so stacks look as they do on a GPU.
"""

import contextlib
import os
import sys
import types
import uuid
import weakref

import torch

from . import gpu, native
from .native import frameless, frameless_method

CYCLES_PER_NS = 2
_TORCH = os.path.dirname(torch.__file__)
_device = 0
graphs = weakref.WeakSet()


class Graph:
    """What the native base class of `torch.cuda.CUDAGraph` holds."""

    def __init__(self):
        self.kernels = []
        self.communicators = set()
        self.invalid = False
        graphs.add(self)


def _capture_begin(self, **options):
    gpu.capture = self._graph = Graph()


def _capture_end(self):
    gpu.capture = None
    if self._graph.invalid:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


def _replay(self):
    for kernel in self._graph.kernels:
        yield from gpu.current_stream().launch(kernel)


def _new_stream(cls, stream=None, **options):
    self = object.__new__(cls)
    self._stream = stream or gpu.Stream()
    self.cuda_stream, self.device = self._stream.number, torch.device("cuda", _device)
    return self


def _new_event(cls, **options):
    self = object.__new__(cls)
    self._event, self.cuda_event = gpu.Event(native.stream_counts(0), 0), 0
    return self


@contextlib.contextmanager
def _on_stream(stream):
    before = gpu.current_stream()
    gpu.set_stream(stream._stream if stream else before)
    try:
        yield
    finally:
        gpu.set_stream(before)


def initialise():
    torch.cuda._initialized = True


def _set_device(device):
    global _device
    initialise()
    _device = device if isinstance(device, int) else torch.device(device).index or 0


def _properties(device=None):
    index = device if isinstance(device, int) else getattr(device, "index", None)
    number = _device if index is None else index
    return types.SimpleNamespace(name="Stand-in", uuid=uuid.UUID(int=number))


def _sleep(cycles):
    duration_ns = cycles // CYCLES_PER_NS
    return gpu.current_stream().launch(lambda stream: stream.push(native.DELAY, None, duration_ns))


def _assert_async(condition, message=""):
    if not torch._C.TensorBase.item(condition):
        yield from gpu.current_stream().launch(lambda stream: stream.push(native.FAULT))


def _pretend(owner, name, answer, to_torch):
    """Make a function give `answer()` to the job, and to torch's code for process groups.

    The rest of torch must go on seeing no GPU, or it would use kernels that this build lacks.
    """

    def function(*args, **kwargs):
        caller = sys._getframe(1).f_code.co_filename
        if caller.startswith(_TORCH + "/") and not caller.endswith("/distributed_c10d.py"):
            return to_torch
        return answer()

    setattr(owner, name, function)


def supply(owner, **attributes):
    for name, value in attributes.items():
        setattr(owner, name, value)


def nothing():
    """Return a new function that does nothing. Dynamo refuses one that has two names in torch."""
    return lambda *args, **kwargs: None


def install():
    cuda, base = torch.cuda, torch._C
    torch.version.cuda = "12.8"
    for module in (cuda, torch.accelerator):
        _pretend(module, "is_available", lambda: True, False)
        _pretend(module, "device_count", lambda: 8, 0)
    _pretend(cuda, "is_initialized", lambda: cuda._initialized, False)
    _pretend(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"), None)
    supply(
        cuda,
        _lazy_init=initialise,
        _exchange_device=lambda index: index,
        _maybe_exchange_device=lambda index: index,
        _get_device_index=lambda *args, **kwargs: _device,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=nothing(),
        set_device=_set_device,
        current_device=lambda: _device,
        get_device_properties=_properties,
        current_stream=lambda device=None: cuda.Stream(stream=gpu.current_stream()),
        default_stream=lambda device=None: cuda.Stream(stream=gpu.default_stream),
        set_stream=lambda stream: gpu.set_stream(stream._stream),
        stream=_on_stream,
        is_current_stream_capturing=lambda: gpu.capture is not None,
    )
    supply(torch, _assert_async=frameless(_assert_async))
    supply(
        base,
        _cuda_synchronize=frameless(gpu.synchronize_device),
        _cuda_sleep=frameless(_sleep),
        _host_emptyCache=nothing(),
        _nccl_version=lambda: 2 << 32 | 28 << 16 | 9,
        _nccl_version_suffix=lambda: b"",
        _cuda_emptyCache=nothing(),
    )
    supply(cuda.Stream, __new__=lambda cls, *args, **options: _new_stream(cls, **options))
    supply(
        base._CudaStreamBase,
        __init__=nothing(),
        __eq__=lambda self, other: self._stream is other._stream,
        query=lambda self: self._stream.record().reached(),
        synchronize=frameless_method(lambda self: self._stream.record().wait()),
    )
    supply(
        base._CudaEventBase,
        __new__=_new_event,
        __init__=nothing(),
        record=lambda self, stream: supply(self, _event=stream._stream.record()),
        wait=lambda self, stream: stream._stream.wait_for(self._event),
        query=lambda self: self._event.reached(),
        synchronize=frameless_method(lambda self: self._event.wait()),
    )
    supply(
        base._CUDAGraph,
        __new__=lambda cls, *args: object.__new__(cls),
        __init__=nothing(),
        capture_begin=_capture_begin,
        capture_end=_capture_end,
        replay=frameless_method(_replay),
        reset=lambda self: supply(self, _graph=Graph()),
    )
