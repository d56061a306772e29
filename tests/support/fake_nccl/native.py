"""Loads the stand-in's libraries, and lets its Python pass for C++."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_long, c_void_p, py_object
from functools import partial

DELAY, AWAIT, STAMP, TELL, HEAR, FINISH, FAULT = range(7)
WORD = ctypes.sizeof(c_long)
_SITE = os.path.dirname(os.path.dirname(__file__))


class Work(ctypes.Structure):
    _fields_ = [
        (name, c_long) for name in ("number", "timeout_ns", "started_ns", "ended_ns", "retired")
    ]


class Watchdog(ctypes.Structure):
    _fields_ = [
        *((name, c_long) for name in ("enqueued", "started", "completed")),
        *((name, c_long) for name in ("rank", "dump_wait_ms", "aborts_communicators", "stopped")),
    ]


def _function(library, name, result, *arguments):
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


# Calls through the first keep the GIL, and calls through the second release it.
_quick, _blocking = (load(f"{_SITE}/libcuda.so.1") for load in (ctypes.PyDLL, ctypes.CDLL))
ctypes.CDLL(f"{_SITE}/libnccl.so.2")  # A program now finds it by its name, as with a real torch.

push = _function(_quick, "push", c_long, c_int, c_int, c_void_p, c_long)
stream_counts = _function(_quick, "stream_counts", c_void_p, c_int)
open_link = _function(_quick, "open_link", None)
shared_words = _function(_quick, "shared_words", c_void_p, c_char_p)
new_watchdog = _function(_quick, "new_watchdog", POINTER(Watchdog), c_int)
new_work = _function(_quick, "new_work", POINTER(Work), c_long, c_long)
enqueue_work = _function(_blocking, "enqueue_work", None, POINTER(Watchdog), POINTER(Work))
_spin = _function(_blocking, "cuStreamSynchronize", c_int, c_void_p, c_long)
_frameless = _function(ctypes.PyDLL(f"{_SITE}/frameless.so"), "frameless", py_object, py_object)
_bindable = _function(ctypes.pythonapi, "PyInstanceMethod_New", py_object, py_object)


def frameless(generator_function):
    """Return a built-in function that runs a generator, and is in no stack while it blocks.

    The generator yields each call that may block, as a callable without arguments, and is sent the
    result. It is suspended meanwhile, so its caller's frame is the innermost, as above C++. If it
    catches the error of such a call, it must yield again before it returns.
    """
    return _frameless(generator_function)


def frameless_method(generator_function):
    # pybind11 does not take a bare built-in function for an override of a C++ method.
    method = partial(frameless(generator_function))
    method.__name__ = generator_function.__name__
    return _bindable(method)


def word(address):
    return c_long.from_address(address)


def spin(address, value):
    """Spin without the GIL until a word has reached `value`. Raise if the GPU has failed."""
    if (yield partial(_spin, address, value)):
        raise RuntimeError("CUDA error: device-side assert triggered")
