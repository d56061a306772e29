"""Keeps "cuda" tensors on the CPU, and makes the host wait where it would wait for a GPU."""

import sys
from functools import partial

import torch
from torch.distributed import device_mesh

from . import cuda, gpu
from .native import frameless, frameless_method

_FACTORIES = "arange empty empty_strided eye full ones rand randint randn randperm zeros"
_LIKE = "empty_like full_like ones_like rand_like randn_like zeros_like"
_READERS = "item tolist cpu __bool__ __int__ __float__ __index__"
# On a GPU, what these packages read is on the CPU: step counts, seeds and indices.
_CPU_READERS = ("/torch/optim/", "/torch/utils/data/", "/torch/_dynamo/", "/torch/_inductor/")


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _on_cpu(args, kwargs):
    if _is_cuda(kwargs.get("device")) or type(kwargs.get("device")) is int:
        cuda.initialise()
        kwargs = {**kwargs, "device": "cpu"}
    return ["cpu" if _is_cuda(value) else value for value in args], kwargs


def _relocated(function):
    def call(*args, **kwargs):
        args, kwargs = _on_cpu(args, kwargs)
        return function(*args, **kwargs)

    return call


def _reader(method):
    def read(*args, **kwargs):
        caller = sys._getframe().f_back
        if not (caller and any(part in caller.f_code.co_filename for part in _CPU_READERS)):
            yield from gpu.synchronize_stream()
        return (yield partial(method, *args, **kwargs))

    return frameless_method(read)


def _copier(function):
    """Wrap a function that copies from the host to the GPU, which waits for the stream."""

    def copy(*args, **kwargs):
        if _is_cuda(kwargs.get("device")):
            yield from gpu.synchronize_stream()
        return _relocated(function)(*args, **kwargs)

    return frameless(copy)


def _cuda(self, device=None, non_blocking=False):
    cuda.initialise()
    if not non_blocking:
        yield from gpu.synchronize_stream()
    return self


def install():
    for name in f"{_FACTORIES} {_LIKE}".split():
        setattr(torch, name, _relocated(getattr(torch, name)))
    torch.tensor = _copier(torch.tensor)
    for name in _READERS.split():
        setattr(torch.Tensor, name, _reader(getattr(torch.Tensor, name)))
    torch.Tensor.cuda = frameless_method(_cuda)
    torch.Tensor.to = _relocated(torch.Tensor.to)
    device_mesh.init_device_mesh = _relocated(device_mesh.init_device_mesh)
    torch.distributed.init_device_mesh = device_mesh.init_device_mesh
