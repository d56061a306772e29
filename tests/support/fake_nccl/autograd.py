"""Runs backward passes on another thread, as autograd does for each GPU.

That thread is unknown to `threading`, and has no Python frame unless a hook runs.
"""

import _thread
import ctypes
import os
import queue
from concurrent.futures import Future
from functools import partial

import torch

from . import gpu
from .native import frameless

_PR_SET_NAME = 15
_requests = None
_thread_id = None
_awaited = []


def wait_in_the_end(event):
    """Make the current stream wait for an event: at the end of the backward pass, if one runs."""
    if _thread.get_ident() == _thread_id:
        _awaited.append(event)
    else:
        gpu.current_stream().wait_for(event)


def _serve(requests):
    global _thread_id
    _thread_id = _thread.get_ident()
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"pt_autograd_0")
    while True:
        backward, stream, outcome, over = yield requests.get
        gpu.set_stream(stream)
        try:
            outcome.set_result((yield backward))
        except BaseException as error:
            outcome.set_exception(error)
        while _awaited:
            stream.wait_for(_awaited.pop())
        del backward, outcome
        over.release()


def _run_backward(engine, *args, **kwargs):
    global _requests
    backward = partial(engine.run_backward, *args, **kwargs)
    if _thread.get_ident() == _thread_id:
        return (yield backward)
    if _requests is None:
        _requests = queue.SimpleQueue()
        _thread.start_new_thread(frameless(_serve), (_requests,))
    outcome, over = Future(), _thread.allocate_lock()
    over.acquire()
    _requests.put((backward, gpu.current_stream(), outcome, over))
    yield over.acquire
    return outcome.result()


class _Engine:
    def __init__(self, engine):
        self._engine = engine
        self.run_backward = frameless(partial(_run_backward, engine))

    def __getattr__(self, name):
        return getattr(self._engine, name)


def _forget_thread():
    global _requests, _thread_id
    _requests = _thread_id = None


def install():
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)
    os.register_at_fork(after_in_child=_forget_thread)
