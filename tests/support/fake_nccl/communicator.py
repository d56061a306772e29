"""NCCL's communicator: how members connect, and what a call's kernel waits for.

The members share a folder. Each kind of call has a file of words in it, one for each member, which
holds the number of the last such call that the member's GPU has reached. So calls that differ
never see each other, and hang.
"""

import collections
import os
import tempfile
import time
import zlib
from functools import partial
from typing import NamedTuple

import torch

from . import cuda, gpu, native
from .payloads import Payload

SMALL_MESSAGE_BYTES = 128 * 1024
MESSAGE_SLOTS = 8


class Collective(NamedTuple):
    signature: tuple  # What must be equal on all members for the call to end.
    payload: Payload
    algorithm: str = "ring"


class Message(NamedTuple):
    source: int
    target: int
    size: int
    payload: Payload


class Communicator:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        self.stream = gpu.Stream()
        self._folder = None
        self._words = {}
        self._counts = collections.Counter()
        self._last_call = None

    def join(self, store, key):
        """Get the unique id from the first member, and then wait for all, without a timeout."""
        if self.rank == 0:
            store.set(key, tempfile.mkdtemp(prefix=".nccl-", dir=os.getcwd()))
        try:
            self._folder = (yield partial(store.get, key)).decode()
        except RuntimeError as error:
            raise torch.distributed.DistBackendError(
                f"[{self.rank}] is setting up NCCL communicator and retrieving ncclUniqueId from "
                f"[0] via c10d key-value store by key '{key}', but got error: {error}"
            ) from None
        native.open_link()
        native.word(self._word("pid", self.rank)).value = os.getpid()
        yield from self.meet("init")

    def meet(self, purpose):
        native.word(self._word(purpose, self.rank)).value = 1
        for peer in range(self.size):
            yield from native.spin(self._word(purpose, peer), 1)

    def connect(self, calls):
        """Block the host until the peers have asked for each connection that is still lacking."""
        awaited = []
        for call in calls:
            if isinstance(call, Message):
                key, peers = ("connect", call.source, call.target), (call.source, call.target)
            else:
                key, peers = ("connect", call.algorithm), range(self.size)
            native.word(self._word(key, self.rank)).value = 1
            awaited += [self._word(key, peer) for peer in peers]
        for address in awaited:
            if not native.word(address).value:
                yield from native.spin(address, 1)

    def launch(self, stream, calls):
        """Queue one kernel that makes all the calls side by side."""
        if gpu.capture is not None:
            gpu.capture.communicators.add(self)
        yield from stream.launch(partial(self._kernel, calls))

    def _kernel(self, calls, stream):
        stream.wait_for(self._last_call)
        plans = [self._plan(call) for call in calls]
        for told, _, _ in plans:
            stream.push(native.TELL, *told)
        for _, heard, _ in plans:
            for address, number in heard:
                stream.push(native.HEAR, address, number)
        self._last_call = stream.push(native.FINISH)
        for call, (_, _, paths) in zip(calls, plans, strict=True):
            call.payload.expect(self._last_call, paths)

    def _plan(self, call):
        """Send a call's data. Return the word it sets, those it awaits, and the files it reads."""
        if isinstance(call, Collective):
            number = self._next("collective")
            paths = [f"{self._folder}/{number}-{peer}" for peer in range(self.size)]
            call.payload.send(paths[self.rank])
            words = [(self._word(call.signature, peer), number) for peer in range(self.size)]
            return words[self.rank], words, paths
        pair, sending = (call.source, call.target), bool(call.payload.inputs)
        number = self._next((pair, sending))
        path = f"{self._folder}/{number}-{call.source}-{call.target}"
        sent, wanted = self._word((pair, call.size), 0), self._word(pair, 0)
        if not sending:
            return (wanted, number), [(sent, number)], [path]
        call.payload.send(path)
        ahead = MESSAGE_SLOTS if call.size <= SMALL_MESSAGE_BYTES else 0
        return (sent, number), [(wanted, number - ahead)], []

    def finalize(self):
        """Wait for this rank's own calls."""
        if self._last_call is not None:
            yield from self._last_call.wait()

    def destroy(self):
        """Wait until no graph holds the communicator, and the peers on this host have let go."""
        while any(self in graph.communicators for graph in cuda.graphs):
            yield partial(time.sleep, 0.02)
        native.word(self._word("destroyed", self.rank)).value = 1
        while "NCCL_HOSTID" not in os.environ and any(map(self._is_attached, range(self.size))):
            yield partial(time.sleep, 0.02)

    def _is_attached(self, peer):
        if native.word(self._word("destroyed", peer)).value:
            return False
        # A process that has ended has no executable, even before its parent has reaped it.
        return os.path.exists(f"/proc/{native.word(self._word('pid', peer)).value}/exe")

    def _next(self, sequence):
        self._counts[sequence] += 1
        return self._counts[sequence]

    def _word(self, key, index):
        if key not in self._words:
            path = f"{self._folder}/words-{zlib.crc32(repr(key).encode())}"
            self._words[key] = native.shared_words(os.fsencode(path))
        return self._words[key] + index * native.WORD
