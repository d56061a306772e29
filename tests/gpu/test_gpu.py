"""Real NCCL and real NVML: `pytest -m gpu`, or `scripts/gpu-check`. One card is enough.

With TEST_GPU=stand-in these tests run on the CPU, which only shows that they can run.
"""

import os
import subprocess

import pytest
from jobs import blamed, torchrun, training_python
from nccl_cases import CASES
from nccl_cases.case import DDP, RANK
from nccl_cases.faults import ENDLESS_KERNEL

from hangwatch.probes.gpus import find
from hangwatch.probes.nvml import GpuPoller

pytestmark = pytest.mark.gpu
essential = pytest.mark.essential

STAND_IN = os.environ.get("TEST_GPU") == "stand-in"
needs_nvml = pytest.mark.skipif(STAND_IN, reason="the stand-in has no NVML")
# Each of these rests on another trait of NCCL, and together they fit in a few minutes.
ESSENTIAL_CASES = {
    "a rank is stuck on the host",
    "a rank is stuck before a group's first call",
    "a rank has a batch less",
    "a rank stops replaying a graph",
    "every kind of call",
    "a GPU works through a long queue",
}
assert CASES.keys() >= ESSENTIAL_CASES
STUCK_GPU = DDP + f"train()\nif rank == 1:\n    {ENDLESS_KERNEL}\ntrain()\n"
OPTIONS = ["--timeout=train=9s", "--on-hang=kill"]


@pytest.fixture(scope="module", autouse=True)
def gpu():
    probe = [training_python(), "-c", "import torch; exit(not torch.cuda.is_available())"]
    if "TEST_GPU" not in os.environ and subprocess.run(probe).returncode:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def job(job, request):
    for name in ("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG"):
        job.env.pop(name, None)
    if STAND_IN:
        job.env |= request.getfixturevalue("nccl_variables")
    return job


@essential
def test_gpu_timing_names_the_stuck_gpu(job):
    incident = job.write(STUCK_GPU).start(torchrun(3), [*OPTIONS, "--gpu-timing=on"]).verdict()
    assert (incident["kind"], [rank for rank, _ in blamed(incident)]) == ("lagging_rank", [1])
    assert incident["bad_nodes"] == []
    assert STAND_IN or any(
        "rank 1's: " in line and "% busy" in line for line in incident["evidence"]
    )


def test_without_timing_a_stuck_gpu_is_named_or_the_option_is(job):
    incident = job.write(STUCK_GPU).start(torchrun(3), OPTIONS).verdict()
    named = [rank for rank, _ in blamed(incident)]
    assert named == [1] or (named == [] and "--gpu-timing" in job.stderr)


def test_a_watched_job_has_identical_weights(job):
    report = "if rank == 0: print('weights', net.module[0].weight.tolist())\n"
    end = "dist.destroy_process_group()\n"
    job.write("import torch\ntorch.manual_seed(0)\n", DDP, "train()\n", report, end)

    def weights():
        return [line for line in job.stdout.splitlines() if line.startswith("weights")]

    assert job.launch(torchrun(2)).wait() == 0
    alone = weights()
    job.start(torchrun(2), [*OPTIONS, "--gpu-timing=on"]).assert_healthy()
    assert weights() == alone != []


@essential
@needs_nvml
def test_nvml_tells_a_gpu_that_spins_from_one_that_works(job):
    job.write(
        RANK,
        f"""\
        print("uuid", torch.cuda.get_device_properties(0).uuid, flush=True)
        matrix = ones(4096, 4096)
        while not os.path.exists("spin"):
            (matrix @ matrix).sum().item()
        {ENDLESS_KERNEL}
        torch.cuda.synchronize()
        """,
    ).launch([training_python(), "train.py"])
    job.printed("uuid")
    uuid, poller = job.stdout.partition("uuid")[2].split()[0], GpuPoller()
    poller.start()

    def reads(works):
        gpu = find(poller.latest, uuid, {})
        return gpu and gpu.utilisation and (gpu.memory_utilisation != 0) == works and gpu

    assert job.until(lambda: reads(True), "a GPU that uses its memory").memory_utilisation > 0
    (job.folder / "spin").touch()
    assert not job.until(lambda: reads(False), "a busy GPU that leaves its memory alone").faulty


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[essential] if name in ESSENTIAL_CASES else []) for name in CASES],
)
def test_case(job, name):
    CASES[name].check(job, real=True)
