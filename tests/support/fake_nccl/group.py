"""torch's `ProcessGroupNCCL` and its `Work`. The steps of a call keep the order of the C++."""

import collections
import copy
import ctypes
import datetime
import itertools
import os
from functools import partial

import torch
from torch._C import _distributed_c10d as c10d

from . import autograd, gpu, native, recorder
from .communicator import Communicator, Message
from .native import frameless_method
from .payloads import Awaited

_uids = itertools.count()
# C++ holds a work without its Python half, which must outlive the last `wait`.
_recent_works = collections.deque(maxlen=4096)


def _flag(*names):
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in names)


class Work(c10d.Work):
    def __init__(self, event=None, outputs=(), blocks_host=False):
        super().__init__()
        self._event, self._outputs, self._blocks_host = event, list(outputs), blocks_host
        _recent_works.append(self)

    @frameless_method
    def wait(self, timeout=None):
        gpu.current_stream().wait_for(self._event)
        if self._event is not None and (self._blocks_host or timeout):
            yield from self._event.wait()
        return True

    def is_completed(self):
        return self._event is None or self._event.reached()

    def get_future(self):
        autograd.wait_in_the_end(self._event)
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future


class ProcessGroupNCCL:
    supports_splitting = supports_coalescing = True

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.backend, self._timeout = "nccl", datetime.timedelta(minutes=10)
            self.global_ranks_in_group, self.group_name, self.split_from = [], "", None

        def __deepcopy__(self, memo):
            return copy.copy(self)

    def __init__(self, store, rank, size, options):
        self.store, self._rank, self._size, self.options = store, rank, size, options
        self.placeholder = c10d.FakeProcessGroup._create_internal(rank, size)  # What C++ sees.
        self.uid = next(_uids)
        self.names = (options.group_name, "undefined")
        self.collectives = self.messages = self.operations = self._splits = 0
        self.timing = _flag("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG")
        self._blocking = _flag("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
        self._communicators = {}
        self._eager = False
        self._batch = None
        self.watchdog = dog = native.new_watchdog(not self._blocking).contents
        dog.rank = int(os.environ.get("RANK", rank))
        dog.dump_wait_ms = int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000))
        dog.aborts_communicators = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1"

    def name(self):
        return "nccl"

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def comm_split_count(self):
        return self._splits

    def _get_sequence_number_for_group(self):
        return self.collectives

    def _set_sequence_number_for_group(self):
        pass

    def _set_default_timeout(self, timeout):
        self.options._timeout = timeout

    def take_part_in_split(self, device=None):
        """Wait for all members, also those that will not be in the new group."""
        self._splits += 1
        communicator = yield from self._communicator()
        yield from communicator.meet(("split", self._splits))

    def connect_eagerly(self, device=None):
        self._eager = True
        if self.options.split_from is not None:
            yield from self.options.split_from.take_part_in_split()
        yield from self._communicator()

    perform_nocolor_split = frameless_method(take_part_in_split)
    eager_connect_single_device = frameless_method(connect_eagerly)

    def _communicator(self, pair=None):
        """Return the group's communicator, or that of a pair of members. Making it blocks."""
        if pair not in self._communicators:
            rank, size = (pair.index(self._rank), len(pair)) if pair else (self._rank, self._size)
            communicator = Communicator(rank, size)
            yield from communicator.join(self.store, ":".join(map(str, pair or [0])))
            self._communicators[pair] = communicator
            recorder.describe_group(self)
        return self._communicators[pair]

    def collective(self, title, call, asynchronous, recorded=None):
        """Issue a collective. `recorded` has the entry's tensors, where they are not the call's."""
        self.collectives += not self._batch
        self.operations += 1
        communicator = yield from self._communicator()
        tensors = recorded or call.payload[:2]
        return (yield from self._issue(communicator, title, tensors, [call], asynchronous))

    def barrier(self, call, asynchronous):
        work = yield from self.collective("all_reduce_barrier", call, asynchronous)
        if asynchronous:
            work._blocks_host = True
        else:
            yield from gpu.synchronize_stream()
        return work

    def message(self, peer, payload):
        [tensor] = payload.inputs or payload.outputs
        self.messages += not self._batch
        self.operations += 1
        pair = None if self._eager or self._batch is not None else (*sorted({self._rank, peer}),)
        communicator = yield from self._communicator(pair)
        ends = (communicator.rank, pair.index(peer) if pair else peer)
        call = Message(*(ends if payload.inputs else ends[::-1]), tensor.nbytes, payload)
        title = f"send {self._rank}->{peer}" if payload.inputs else f"recv {self._rank}<-{peer}"
        return (yield from self._issue(communicator, title, ([tensor], [tensor]), [call], True))

    def start_batch(self):
        self._batch = []

    def end_batch(self):
        calls, self._batch = self._batch, None
        if not calls:
            return None
        return (yield from self._issue(self._communicators[None], "coalesced", ([], []), calls))

    def _issue(self, communicator, title, tensors, calls, asynchronous=True):
        is_p2p = any(isinstance(call, Message) for call in calls)
        if self._batch is not None:
            recorder.record(self, title, *tensors, None, is_p2p)
            self._batch += calls
            return Work()
        stream = communicator.stream if asynchronous else gpu.current_stream()
        if asynchronous:
            stream.wait_for(gpu.current_stream().record())
        number = self.messages if is_p2p else self.collectives
        work = native.new_work(number, int(self.options._timeout.total_seconds() * 1e9)).contents
        captured = gpu.capture is not None
        if not captured or (is_p2p and title != "coalesced"):
            recorder.record(self, title, *tensors, work, is_p2p)
        if self.timing and not captured:
            stream.push(native.STAMP, ctypes.addressof(work) + native.Work.started_ns.offset)
        yield from communicator.connect(calls)
        yield from communicator.launch(stream, calls)
        outputs = [tensor for call in calls for tensor in call.payload.outputs]
        if captured:
            return Work(None, outputs)
        end = stream.push(native.STAMP, ctypes.addressof(work) + native.Work.ended_ns.offset)
        if not self._blocking:
            yield partial(native.enqueue_work, self.watchdog, work)
        exact = any(call.payload.exact for call in calls)
        if asynchronous:
            return Work(end, outputs, self._blocking or exact)
        for tensor in outputs if exact else ():
            if type(tensor) is torch.Tensor:
                tensor.__class__ = Awaited
        return Work(None, outputs)  # The real call returns no work.

    def shut_down(self):
        communicators = list(self._communicators.values())
        for communicator in communicators:
            yield from communicator.finalize()
        self.watchdog.stopped = True
        for communicator in communicators:
            yield from communicator.destroy()
