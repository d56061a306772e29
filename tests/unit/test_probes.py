"""The probe runner, with probes that hang or fail, and the GPU probe, with a stand-in for NVML."""

import logging
import queue
import threading
import time

import pytest
import states
from msgspec.structs import replace

from hangwatch.diagnosis import diagnose
from hangwatch.model import Gpu, GpuReading, Unavailable
from hangwatch.probes import nvml
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.gpus import GpuProbe
from hangwatch.probes.runner import ProbeRunner
from hangwatch.report.wording import render

TARGETS = [ProbeTarget(4, 100, {}, "GPU-aa"), ProbeTarget(5, 101, {}, "GPU-bb")]
READINGS = [GpuReading(4, Gpu("GPU-aa", 0)), GpuReading(5, Gpu("GPU-bb", 0))]
METHODS = ["start", "prepare", "collect"]


class Working(Probe):
    name = "working"

    def collect(self, targets, timeout_s):
        return [GpuReading(target.rank, Gpu(target.gpu_uuid, 0)) for target in targets]


def faulty(method, fault):
    """Return a probe that calls `fault` in one of its methods, and otherwise finds nothing."""
    methods = {"collect": lambda *args: [], method: lambda *args: fault() or []}
    return type("Faulty", (Probe,), {"name": "faulty", **methods})


def collect(runner, timeout_s=10, targets=TARGETS):
    runner.prepare()
    return runner.collect(targets, timeout_s)


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("method", METHODS)
def test_a_probe_that_hangs_costs_only_its_own_evidence_and_is_awaited_once(method, release):
    runner = ProbeRunner("n1", [faulty(method, lambda: release.wait(60) and None), Working])
    expected = [Unavailable("faulty", "n1", "the probe does not answer", (4, 5)), *READINGS]
    began = time.monotonic()
    assert collect(runner, timeout_s=0.1) == expected
    threads = set(threading.enumerate())
    assert collect(runner, timeout_s=30) == expected
    assert time.monotonic() - began < 10
    assert set(threading.enumerate()) <= threads

    release.set()
    while collect(runner) != READINGS:
        assert time.monotonic() - began < 20, "the probe was not used again"
        time.sleep(0.01)


@pytest.mark.parametrize("method", ["start", "collect"])
def test_a_probe_that_raises_is_unavailable_and_its_traceback_is_logged(method, caplog):
    def fail():
        raise OSError("no such port")

    caplog.set_level(logging.INFO, "hangwatch")
    runner = ProbeRunner("n1", [faulty(method, fail), Working])
    missing = Unavailable("faulty", "n1", "the probe fails with OSError('no such port')", (4, 5))
    assert collect(runner) == collect(runner) == [missing, *READINGS]
    assert 'raise OSError("no such port")' in caplog.text


def test_a_reading_that_no_message_can_hold_costs_only_its_own_probe():
    nonsense = [GpuReading(4, Gpu("GPU-aa", 0, memory_used=2**70))]
    missing, *rest = collect(ProbeRunner("n1", [faulty("collect", lambda: nonsense), Working]))
    assert (missing.probe, rest) == ("faulty", READINGS)
    assert "OverflowError" in missing.why


def test_a_probe_may_say_itself_that_it_is_unavailable():
    missing = Unavailable("faulty", "n1", "not mounted")
    runner = ProbeRunner("n1", [faulty("collect", lambda: missing), Working])
    assert collect(runner) == [missing, *READINGS]


def test_a_gpu_fault_is_still_reported_after_nvml_has_begun_to_hang(monkeypatch, release):
    hanging = threading.Event()
    gpu = Gpu("GPU-aa", 0, utilisation=100, xids=[79])

    class FakeNvml:
        open_call = None

        def read(self, thorough):
            if hanging.is_set():
                release.wait(60)
                raise RuntimeError("the test is over")
            return [gpu]

    monkeypatch.setattr(nvml, "NvmlSession", FakeNvml)
    runner = ProbeRunner("n1", [GpuProbe])
    targets = [*TARGETS, ProbeTarget(6, 102, {"CUDA_VISIBLE_DEVICES": ""})]
    assert collect(runner, targets=targets) == [
        GpuReading(4, gpu),
        Unavailable("gpu", "n1", "the rank's GPU was not found", (5,)),
    ]
    hanging.set()
    assert collect(runner, targets=targets) == [
        GpuReading(4, Gpu("GPU-aa", 0, xids=[79])),
        Unavailable("gpu", "n1", "NVML does not answer", (4, 5)),
    ]


def test_any_probe_that_has_failed_is_unknown_in_the_verdict():
    stuck = states.snapshot(states.state(0, blocked=False), overdue=True)
    failures = [Unavailable("fans", host, "no such folder") for host in ("n1", "n2")]
    stuck = replace(stuck, evidence=(*failures, Unavailable("gpu", "n1", "no driver", (0,))))
    assert render(diagnose(stuck), stuck).unknown == [
        "GPU state (no driver on n1)",
        "the fans readings (no such folder on n1, n2)",
    ]


def test_a_probe_is_polled_after_its_start_with_the_ranks_and_may_fail_at_it():
    seen = queue.SimpleQueue()

    class Polled(Working):
        interval_s = 0.001

        def start(self):
            seen.put("start")

        def poll(self, targets):
            seen.put(targets)
            type(self).interval_s = 0.001 if targets else 3600
            raise OSError("a reading that fails")

    runner = ProbeRunner("n1", [Polled])
    runner.watch(TARGETS)
    assert [seen.get(timeout=60) for _ in range(3)] == ["start", TARGETS, TARGETS]
    assert collect(runner) == READINGS
    runner.watch([])
