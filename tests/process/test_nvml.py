"""Evidence from GPUs, through the real pynvml and a stand-in for the driver's library."""

import ctypes.util
import json

import pytest

STUCK = """\
import os, time, hangwatch
hangwatch.step()
with hangwatch.phase("train", timeout=999):
    while os.path.exists("unread"):  # The first reading is of a sound GPU.
        time.sleep(0.05)
open("trouble", "w").write(os.environ["TROUBLE"])
time.sleep(999)
"""


def verdict(job, driver, trouble, gpu="GPU-bbbb", timeout="2s"):
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    job.env |= {"CUDA_VISIBLE_DEVICES": gpu, "TROUBLE": trouble}
    (unread := job.folder / "unread").touch()
    job.env["FAKE_NVML_READ"] = str(unread)
    options = [f"--timeout=train={timeout}", "--on-hang=kill"]
    assert job.write(STUCK).start(options=options).wait() == 124
    return job.incidents()[0]


@pytest.mark.parametrize(
    ("trouble", "facts"),
    [
        ("hot", "100% busy, 112 W, 61 of 80 GiB, slowed by heat."),
        ("xid", "reports Xid 79 (it has fallen off the bus), 100% busy"),
        ("ecc", "has had uncorrected ECC errors (2), 100% busy"),
        ("lost", "is lost to the driver."),
    ],
)
def test_what_ails_a_suspects_gpu_is_in_the_verdict(job, driver, trouble, facts):
    incident = verdict(job, driver, trouble)
    [line] = [line for line in incident["evidence"] if line.startswith("GPU 1 of ")]
    assert f"rank 0's: {facts}" in line
    assert incident["bad_nodes"] == []  # The rank sleeps in its own code.


READS = """\
import sys, msgspec
from hangwatch.probes.nvml import GpuPoller
poller = GpuPoller()
for trouble in sys.argv[1:]:
    open("trouble", "w").write(trouble)
    gpus, _ = poller.read(poller.refresh(), 99)
    print(msgspec.json.encode(gpus[-1]).decode())
"""


def readings(job, driver, *troubles):
    """Return the reading of the last GPU after each of the troubles in turn."""
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    assert job.write(READS).launch(["python", "train.py", *troubles]).wait() == 0
    return [json.loads(line) for line in job.stdout.splitlines()]


def test_only_an_abnormal_reason_for_a_lowered_clock_counts(job, driver):
    expected = dict.fromkeys((0x1, 0x2, 0x4, 0x10, 0x100, 0x117))
    expected |= {0x24: ["heat"], 0x48: ["heat"], 0x88: ["power brake"], 0x8: ["hardware"]}
    found = readings(job, driver, *(f"reasons={bits}" for bits in expected))
    assert [gpu.get("throttled") for gpu in found] == list(expected.values())


def test_the_drivers_wish_for_a_reset_is_read_only_where_the_field_is_supported(job, driver):
    before, after = readings(job, driver, "", "xid=149 reset")
    assert (before.get("needs"), after["needs"], after["xids"]) == (None, "reset", [149])
    assert before["memory_utilisation"] == 40


@pytest.mark.parametrize("generation", ["hopper", "blackwell"])
def test_only_counters_that_rise_during_the_job_are_reported(job, driver, generation):
    expected = {
        "width=8 unmappable": {},
        "width=8 unmappable crc=20 replays=3 links=16 asleep": {},
        "width=4 crc=520 replays=90 rows=1 pending": {
            "pcie_lanes_lost": 4,
            "nvlink_errors": 520,
            "pcie_replays": 90,
            "bad_rows": 1,
            "remap_pending": 1,
        },
    }
    later = "width=8 unmappable links=16 recoveries=2"
    *found, last = readings(job, driver, *(f"{generation} {one}" for one in (*expected, later)))
    changes = [{c["counter"]: c["by"] for c in gpu.get("changes", ())} for gpu in (*found, last)]
    assert changes[:-1] == list(expected.values())
    assert changes[-1].items() >= {"nvlinks_down": 2, "nvlink_failures": 2}.items()
    assert "remap_failed" in changes[-1] and "pcie_lanes_lost" not in changes[-1]
    assert "fault_age_s" in last and not any("fault_age_s" in gpu for gpu in found)


def test_a_gpu_keeps_its_number_inside_a_cgroup(job, driver):
    job.env["FAKE_NVML_ONLY"] = "1"
    assert [(gpu["uuid"], gpu["index"]) for gpu in readings(job, driver, "")] == [("GPU-bbbb-1", 1)]


def test_another_jobs_gpu_is_left_out_and_a_reading_that_fails_is_not_zero(job, driver):
    incident = verdict(job, driver, "xid", gpu="GPU-aaaa")
    assert incident["evidence"][0].endswith("rank 0's: 100% busy, 61 of 80 GiB.")
    assert incident["bad_nodes"] == []


def test_a_call_that_blocks_is_evidence_and_holds_up_neither_verdict_nor_kill(job, driver):
    incident = verdict(job, driver, "blocks", timeout="5s")
    assert "rank 0's: has left a call to the driver hanging for " in incident["evidence"][0]
    assert "NVML does not answer" in incident["unknown"][-1]
    assert incident["bad_nodes"] == []
    assert "busy" not in "".join(incident["evidence"])


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_no_driver_is_unknown(job):
    job.env.pop("CUDA_VISIBLE_DEVICES", None)
    incident = job.write("import time\ntime.sleep(999)").start(options=["--timeout=2s"]).verdict()
    assert incident["unknown"][-1].startswith("GPU state (no NVIDIA driver on ")
