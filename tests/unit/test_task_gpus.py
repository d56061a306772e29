"""A rank whose cgroup or container shows it other GPUs than the relay sees."""

import os
import time

import pytest

from hangwatch.agent.task_gpus import bound_task, request_pipe
from hangwatch.model import Gpu, GpuReading, Unavailable
from hangwatch.probes import gpus, task_gpus
from hangwatch.probes.base import ProbeTarget

A, B = Gpu("GPU-aa", 0, utilisation=10), Gpu("GPU-bb", 1, utilisation=20, xids=[79])
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "CUDA_VISIBLE_DEVICES": "0"}
BATCH = {"SLURM_JOB_GPUS": "0,1"}
BOTH = {"SLURM_STEP_GPUS": "0,1", "SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "0,1"}


def task(number):
    """Return a task's variables under --gpus-per-task=1. In a cgroup, Slurm lists GPU 0 for all."""
    return STEP | {"SLURM_STEP_GPUS": "0", "SLURM_GPUS_ON_NODE": "2", "SLURM_LOCALID": str(number)}


@pytest.fixture
def probe(monkeypatch):
    """Return a function that makes a probe which has these variables, and sees these GPUs."""

    def make(environment, seen):
        class Poller:
            latest = seen
            refresh = staticmethod(time.monotonic)

            def read(self, asked_at, timeout_s):
                return seen, None

        with monkeypatch.context() as patch:
            patch.setattr(gpus, "GpuPoller", Poller)
            patch.setattr(os, "environ", environment)
            return gpus.GpuProbe("n1")

    return make


@pytest.mark.parametrize(
    ("own", "seen", "theirs", "uuid", "expected"),
    [
        (task(0), [A], task(0), None, "GPU-aa"),
        (task(0), [A], task(1), None, None),
        (task(0), [A], task(1), "bb", None),
        (BATCH, [A, B], task(1), None, None),
        (BATCH, [A, B], task(1), "bb", "GPU-bb"),
        (BATCH, [A, B], STEP | {"SLURM_STEP_GPUS": "1", "SLURM_GPUS_ON_NODE": "1"}, None, None),
        (BATCH, [A, B], BOTH | {"LOCAL_RANK": "1"}, None, "GPU-bb"),
        ({}, [A, B], BOTH | {"LOCAL_RANK": "1"}, None, "GPU-bb"),
        ({}, [A, B], {"NVIDIA_VISIBLE_DEVICES": "1", "LOCAL_RANK": "0"}, None, None),
    ],
)
def test_a_number_from_another_cgroup_is_never_believed(probe, own, seen, theirs, uuid, expected):
    made = probe(own, seen)
    [found] = made.collect([ProbeTarget(1, 100, theirs, uuid)], 1.0)
    if expected is None:
        assert isinstance(found, Unavailable) and made.latest(uuid, theirs) is None
    else:
        assert found.gpu.uuid == made.latest(uuid, theirs).uuid == expected


def test_of_a_reader_that_has_died_only_the_faults_are_believed(probe, tmp_path):
    made = probe(task(0), [A])
    made.run_dir = tmp_path
    pipe = tmp_path / request_pipe(str(tmp_path), bound_task(task(1)))
    os.mkfifo(pipe)
    task_gpus.publish(pipe, time.monotonic() - 60, [B], None)
    assert made.latest("bb", task(1)) is None
    assert made.collect([ProbeTarget(1, 100, task(1), "bb")], 1.0) == [
        GpuReading(1, Gpu("GPU-bb", 1, xids=[79])),
        Unavailable("gpu", "n1", task_gpus.NO_READER, (1,)),
    ]


def test_only_a_task_with_a_part_of_its_steps_gpus_needs_a_reader():
    assert bound_task(task(0)) != bound_task(task(1))
    assert [bound_task(variables) for variables in (STEP | BOTH, BATCH, {})] == [None] * 3
