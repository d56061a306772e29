"""Evidence from GPUs, through the real pynvml and a stand-in for the driver's library."""

import ctypes.util

import pytest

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
