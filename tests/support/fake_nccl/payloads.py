"""Moves the data of calls, as far as programs need it to decide what to do next.

The host computes at once, while a call's result arrives only when the GPU has run it. So a result
is written at the host's next synchronisation, unless the tensor has been changed meanwhile. Large
floating-point tensors, such as gradients and weights, are not moved at all.
"""

import contextlib
import ctypes
import functools
import pickle
from collections.abc import Callable
from typing import NamedTuple

import torch

from . import gpu
from .native import frameless

MOST_FLOATS = 1024
_REDUCTIONS = {
    0: torch.add,
    1: torch.add,  # The average, which `reduce` divides.
    2: torch.mul,
    3: torch.minimum,
    4: torch.maximum,
}


class Payload(NamedTuple):
    inputs: list
    outputs: list
    # Given each sender's flattened inputs, this returns the values of the outputs.
    combine: Callable

    @property
    def exact(self):
        """Whether the host must not use the outputs early, as they may be sizes or objects."""
        return any(not tensor.is_floating_point() for tensor in self.outputs)

    def send(self, path):
        if _is_moved(self.inputs):
            flat = [tensor.detach().contiguous() for tensor in self.inputs]
            with open(path, "wb") as file:
                pickle.dump([ctypes.string_at(t.data_ptr(), t.nbytes) for t in flat], file)

    def expect(self, event, paths):
        """Arrange for the outputs to be made from the senders' files, after the event."""
        for tensor in self.outputs:
            if not any(tensor is other for other in self.inputs):
                tensor.data.zero_()
        if self.outputs and _is_moved(self.outputs):
            states = [_state(tensor) for tensor in self.outputs]
            gpu.deliver(event, lambda: self._receive(paths, states))

    def _receive(self, paths, states):
        for tensor in self.outputs:
            if type(tensor) is Awaited:
                tensor.__class__ = torch.Tensor
        # A file is missing if its tensors were too large, or if the call was aborted.
        with contextlib.suppress(FileNotFoundError):
            values = self.combine([_load(path, self.outputs[0].dtype) for path in paths])
            for tensor, state, value in zip(self.outputs, states, values, strict=True):
                if _state(tensor) == state and value.numel() == tensor.numel():
                    tensor.data.copy_(value.view(tensor.shape))


class Awaited(torch.Tensor):
    """The class of an exact output until it has arrived. Any use of it waits for the GPU."""

    def _use(cls, function, types, args=(), kwargs=None):
        yield from gpu.synchronize_device()
        with torch._C.DisableTorchFunctionSubclass():
            return (yield functools.partial(function, *args, **kwargs or {}))

    __torch_function__ = classmethod(frameless(_use))


def reduce(how, values):
    total = functools.reduce(_REDUCTIONS[how], values)
    return total / len(values) if how == 1 else total


def _is_moved(tensors):
    return all(not t.is_floating_point() or t.numel() <= MOST_FLOATS for t in tensors)


def _state(tensor):
    version = None if tensor.is_inference() else tensor._version
    return version, tensor.data_ptr(), tensor.untyped_storage().nbytes()


def _load(path, dtype):
    with open(path, "rb") as file:
        parts = pickle.load(file)
    empty = torch.empty(0, dtype=dtype)
    return [torch.frombuffer(bytearray(part), dtype=dtype) if part else empty for part in parts]
