"""Evidence from GPUs, through the real pynvml and a stand-in for the driver's library."""

import ctypes.util

import pytest
from states import blamed, channel, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import Gpu, GpuReading
from hangwatch.probes.gpus import find

STUCK = """\
import os, time, hangwatch
hangwatch.step()
with hangwatch.phase("train", timeout=999):
    time.sleep(3)  # The first reading is of a sound GPU.
open("trouble", "w").write(os.environ["TROUBLE"])
time.sleep(999)
"""


def verdict(job, driver, trouble, gpu="GPU-bbbb"):
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    job.env |= {"CUDA_VISIBLE_DEVICES": gpu, "TROUBLE": trouble}
    assert job.write(STUCK).start(options=["--timeout=train=2s", "--on-hang=kill"]).wait() == 124
    return job.incidents()[0]


@pytest.mark.parametrize(
    ("trouble", "facts", "hardware"),
    [
        ("hot", "100% busy, 112 W, 61 of 80 GiB, slowed by heat.", False),
        ("xid", "reports Xid 79 (it has fallen off the bus), 100% busy", True),
        ("ecc", "has had uncorrected ECC errors (2), 100% busy", True),
        ("lost", "is lost to the driver.", True),
    ],
)
def test_what_ails_a_suspects_gpu_is_in_the_verdict(job, driver, trouble, facts, hardware):
    incident = verdict(job, driver, trouble)
    [line] = [line for line in incident["evidence"] if line.startswith("GPU 1 of ")]
    assert f"rank 0's: {facts}" in line
    assert ("not the code" in incident["advice"][0], bool(incident["bad_nodes"])) == (hardware,) * 2


def test_another_jobs_gpu_is_left_out_and_a_reading_that_fails_is_not_zero(job, driver):
    incident = verdict(job, driver, "xid", gpu="GPU-aaaa")
    assert incident["evidence"][0].endswith("rank 0's: 100% busy, 61 of 80 GiB.")
    assert incident["bad_nodes"] == []


def test_a_call_that_blocks_holds_up_neither_the_verdict_nor_the_kill(job, driver):
    incident = verdict(job, driver, "blocks")
    assert "NVML does not answer" in incident["unknown"][-1]
    assert "busy" not in "".join(incident["evidence"])


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_no_driver_is_unknown(job):
    job.env.pop("CUDA_VISIBLE_DEVICES", None)
    incident = job.write("import time\ntime.sleep(999)").start(options=["--timeout=2s"]).verdict()
    assert incident["unknown"][-1].startswith("GPU state (no NVIDIA driver on ")


GPUS = [Gpu("GPU-aa", 0), Gpu("GPU-bb", 1), Gpu("GPU-cc", 2)]


@pytest.mark.parametrize(
    ("uuid", "environment", "expected"),
    [
        ("cc", {"CUDA_VISIBLE_DEVICES": "0"}, (2, False)),
        ("zz", {}, None),
        (None, {"CUDA_VISIBLE_DEVICES": "2,0", "LOCAL_RANK": "1"}, (0, True)),
        (None, {"CUDA_VISIBLE_DEVICES": "1", "LOCAL_RANK": "5"}, (1, True)),
        (None, {"CUDA_VISIBLE_DEVICES": "GPU-b"}, (1, False)),
        (None, {"SLURM_LOCALID": "2"}, (2, True)),
        (None, {"LOCAL_RANK": "7"}, None),
    ],
)
def test_only_a_uuid_is_more_than_a_guess(uuid, environment, expected):
    gpu = find(GPUS, uuid, environment)
    assert (gpu and (gpu.index, gpu.guessed)) == expected


def stalled(gpus, calls=2):
    world = channel(range(3), backend="nccl")
    states = [state(r, [(world, "all_reduce", 5, {"step": 0})] * calls) for r in range(3)]
    for one in states:
        one.outstanding = {world.key: 1}
    evidence = tuple(GpuReading(rank, gpu) for rank, gpu in enumerate(gpus) if gpu)
    return diagnose(snapshot(*states, overdue=True, evidence=evidence))


@pytest.mark.parametrize(
    ("odd", "suspects", "bad_nodes"),
    [
        ({"utilisation": 0}, [], []),
        ({"xids": [31]}, [], []),
        ({"xids": [79]}, [(1, 5)], ["n1"]),
        ({"xids": [79], "guessed": True}, [], ["n1"]),
    ],
)
def test_in_a_stall_a_gpu_is_only_blamed_for_a_fault_that_it_reports(odd, suspects, bad_nodes):
    gpus = [Gpu(f"GPU-{r}", r, **{"utilisation": 100, **(odd if r == 1 else {})}) for r in range(3)]
    verdict = stalled(gpus)
    assert verdict.kind == "communication_stall"
    assert (blamed(verdict), verdict.bad_nodes) == (suspects, bad_nodes)


def test_the_very_first_collective_has_advice_of_its_own():
    advice = stalled([Gpu("GPU-a", 0), Gpu("GPU-b", 1), Gpu("GPU-a", 0)], calls=1).advice
    assert advice[0].startswith("Ranks 0,2 use one GPU") and "NCCL_P2P_DISABLE=1" in advice[1]
    assert "NCCL_P2P_DISABLE" not in "".join(stalled([None] * 3).advice)
