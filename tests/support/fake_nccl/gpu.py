"""The host's view of the stand-in GPU: streams, events, and the capture of graphs."""

import itertools
import os
import threading
from typing import NamedTuple

from . import native

QUEUE_LENGTH = 8192  # A launch blocks while its stream is this many operations behind.

_numbers = itertools.count()
_streams = []
_local = threading.local()
_deliveries = []
capture = None  # The graph that is being captured, by any thread.


class Event(NamedTuple):
    """A point in a stream, which is reached when the word at `address` has grown to `count`."""

    address: int
    count: int

    def reached(self):
        return native.word(self.address).value >= self.count

    def wait(self):
        """Block the host, and then hand it the results of all the calls that have finished."""
        yield from native.spin(*self)
        for delivery in list(_deliveries):
            if delivery[0].reached() and delivery in _deliveries:
                _deliveries.remove(delivery)
                delivery[1]()


class Stream:
    def __init__(self):
        self.number = next(_numbers)
        self._done = native.stream_counts(self.number)
        _streams.append(self)

    def push(self, kind, address=None, value=0):
        return Event(self._done, native.push(self.number, kind, address, value))

    def record(self):
        """Return the event of all that the stream has been given so far."""
        return Event(self._done, native.word(self._done + native.WORD).value)

    def wait_for(self, event):
        if event is not None and capture is None and not event.reached():
            self.push(native.AWAIT, *event)

    def launch(self, kernel):
        """Let `kernel` push its operations now, or at each replay if a graph is being captured."""
        if capture is not None:
            capture.kernels.append(kernel)
            return
        address, count = self.record()
        if native.word(address).value < count - QUEUE_LENGTH:
            yield from Event(address, count - QUEUE_LENGTH).wait()
        kernel(self)


default_stream = Stream()


def current_stream():
    return getattr(_local, "stream", default_stream)


def set_stream(stream):
    _local.stream = stream


def deliver(event, action):
    """Run `action` on the host at its first synchronisation after the event."""
    _deliveries.append((event, action))


def synchronize_stream():
    if capture is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    yield from current_stream().record().wait()


def synchronize_device():
    for stream in list(_streams):
        yield from stream.record().wait()


os.register_at_fork(after_in_child=_deliveries.clear)
