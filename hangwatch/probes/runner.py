"""The list of probes, and the runner that keeps a faulty probe from harming anything else."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from hangwatch.agent.core_share import CoreShare
from hangwatch.model import Evidence, Unavailable
from hangwatch.model.evidence import aged, pack
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.connections import ConnectionProbe
from hangwatch.probes.cores import CoreProbe
from hangwatch.probes.gpus import GpuProbe
from hangwatch.probes.memory import MemoryProbe, PressureProbe
from hangwatch.probes.mount_waits import MountProbe
from hangwatch.probes.ports import PortProbe
from hangwatch.probes.space import SpaceProbe

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Probe)
T = TypeVar("T")

PROBES: tuple[type[Probe], ...] = (
    GpuProbe,
    ConnectionProbe,
    PortProbe,
    MemoryProbe,
    PressureProbe,
    CoreProbe,
    SpaceProbe,
    MountProbe,
)

TIMEOUT_S = 0.5
_GRACE_S = 0.25  # A probe that has used all its time still needs a moment to return what it has.
_POLL_SHARE = 0.0007  # of a core, for each probe
_LONGEST_PAUSE_S = 20.0


class ProbeRunner:
    """Runs each probe in a thread of its own, and gathers the evidence within a time limit."""

    def __init__(self, host: str, probes: Sequence[type[Probe]] | None = None) -> None:
        self._host = host
        self._workers = [_ProbeWorker(kind(host)) for kind in probes or PROBES]
        self._started = False
        self._starting = threading.Lock()

    def get(self, kind: type[P]) -> P:
        """Return the probe of this class."""
        return next(w.probe for w in self._workers if isinstance(w.probe, kind))

    def start(self) -> None:
        """Start the probes, without waiting for them. Later calls do nothing."""
        with self._starting:
            if not self._started:
                self._started = True
                for worker in self._workers:
                    worker.start()

    def watch(self, targets: Sequence[ProbeTarget]) -> None:
        """Name the living ranks for the probes' next polls, and start the probes if need be."""
        for worker in self._workers:
            worker.targets = targets
        self.start()

    @property
    def ahead_changed_at(self) -> float:
        """When a probe last called `send_ahead`, or 0 if none has."""
        return max(worker.probe.ahead[0] for worker in self._workers)

    def ahead(self) -> list[Evidence]:
        """Return what the probes want to have sent ahead, with its present ages."""
        now, told = time.monotonic(), [worker.probe.ahead for worker in self._workers]
        return [aged(item, now - at) for at, found in told for item in found]

    def prepare(self) -> None:
        """Tell the probes that `collect` will follow soon, without waiting for them."""
        self.start()
        for worker in self._workers:
            worker.submit(worker.probe.prepare)

    def collect(
        self, targets: Sequence[ProbeTarget], timeout_s: float = TIMEOUT_S
    ) -> list[Evidence]:
        """Return the evidence of all probes. Call `prepare` first.

        A probe that raises or is late contributes `Unavailable` instead.
        """
        self.start()
        deadline = time.monotonic() + timeout_s
        calls = [w.submit(partial(w.collect, targets, deadline)) for w in self._workers]
        futures.wait([call for call in calls if call is not None], timeout_s + _GRACE_S)
        evidence: list[Evidence] = []
        for worker, call in zip(self._workers, calls, strict=True):
            name, ranks = worker.probe.name, tuple(target.rank for target in targets)
            if call is None or not call.done():
                worker.mark_stuck(call)
                evidence.append(Unavailable(name, self._host, "the probe does not answer", ranks))
            elif error := call.exception():
                why = f"the probe fails with {error!r}"
                evidence.append(Unavailable(name, self._host, why, ranks))
            else:
                evidence += call.result()
        for item in evidence:
            if isinstance(item, Unavailable):
                log.info("no %s evidence for ranks %s: %s", item.probe, item.ranks, item.why)
        return evidence


class _ProbeWorker:
    """The thread of one probe.

    It is a daemon thread and not an executor's, which Python would wait for at exit.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.targets: Sequence[ProbeTarget] = ()
        self._share = CoreShare(_POLL_SHARE, _LONGEST_PAUSE_S)
        self._queue: SimpleQueue[tuple[Callable[[], object], futures.Future[Any]]] = SimpleQueue()
        self._start_call: futures.Future[None] | None = None
        self._late_call: futures.Future[Any] | None = None

    def start(self) -> None:
        self._start_call = self.submit(self.probe.start)
        threading.Thread(target=self._run, name=f"{self.probe.name} probe", daemon=True).start()

    def submit(self, function: Callable[[], T]) -> futures.Future[T] | None:
        """Queue a call, or return None while the probe is stuck, so that nobody waits twice."""
        if self._late_call is not None and not self._late_call.done():
            return None
        call: futures.Future[T] = futures.Future()
        self._queue.put((function, call))
        return call

    def mark_stuck(self, call: futures.Future[Any] | None) -> None:
        """Refuse further calls until this one has finished."""
        self._late_call = call or self._late_call

    def collect(self, targets: Sequence[ProbeTarget], deadline: float) -> list[Evidence]:
        """Run in the probe's thread, and raise if its result could not be sent."""
        # Without its baseline a probe could report a faulty node as healthy.
        if self._start_call is not None and (error := self._start_call.exception()):
            raise error.with_traceback(None)
        result = self.probe.collect(targets, max(0.0, deadline - time.monotonic()))
        evidence: list[Evidence] = [result] if isinstance(result, Unavailable) else list(result)
        pack(evidence)  # A value that cannot be encoded would otherwise spoil the whole reply.
        return evidence

    def _run(self) -> None:
        wait_s: float | None = None
        due_at = 0.0
        while True:
            with contextlib.suppress(Empty):
                self._call(*self._queue.get(timeout=wait_s))
            if self.probe.interval_s is not None:
                if time.monotonic() >= due_at:
                    self._poll()
                    due_at = time.monotonic() + max(self.probe.interval_s, self._share.pause_s)
                wait_s = max(0.0, due_at - time.monotonic())

    def _poll(self) -> None:
        began_s = time.thread_time()
        self._call(partial(self.probe.poll, self.targets), futures.Future())
        self._share.spend(time.thread_time() - began_s)

    def _call(self, function: Callable[[], object], call: futures.Future[Any]) -> None:
        try:
            call.set_result(function())
        except Exception as error:
            log.info("the %s probe failed", self.probe.name, exc_info=True)
            call.set_exception(error)
