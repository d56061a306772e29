"""The fixtures that several tiers share, and the settings of the property tests."""

import os
import subprocess

import hypothesis
import pytest

pytest.register_assert_rewrite("clusters", "commands", "harm", "jobs", "nccl_cases", "ray_jobs")

import fake_nccl  # noqa: E402
from clusters import Network, Slurm  # noqa: E402
from fabric import Fabric  # noqa: E402
from jobs import ROOT, Job, needs, torch_release  # noqa: E402

# Every run tries the same examples, and a busy machine fails none of them. For a wider search,
# pass --hypothesis-profile=thorough.
_UNTIMED = {"deadline": None, "suppress_health_check": [hypothesis.HealthCheck.too_slow]}
hypothesis.settings.register_profile("thorough", max_examples=5000, **_UNTIMED)
hypothesis.settings.register_profile("quick", max_examples=60, derandomize=True, **_UNTIMED)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _without_own_settings(tmp_path_factory):
    """Keep the tests away from the settings of this machine, and from its user's history."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hangwatch.runtime.settings.SITE_FILE", os.devnull)
        patch.setenv("HANGWATCH_SITE_CONFIG", os.devnull)
        patch.setenv("XDG_CONFIG_HOME", os.devnull)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("HANGWATCH_HISTORY", raising=False)
        yield


@pytest.fixture
def job(tmp_path, request):
    """A job on gloo, unless the test is marked `on_nccl` or `on_both_backends`."""
    job = Job(tmp_path, getattr(request, "param", "gloo"))
    if job.backend == "nccl":
        job.env |= request.getfixturevalue("nccl_variables")
    yield job
    job.end()


@pytest.fixture(scope="session")
def nccl_variables(tmp_path_factory):
    """The variables that put a job on the stand-in for CUDA and NCCL."""
    needs("cc")
    if torch_release() != fake_nccl.TORCH_RELEASE:
        pytest.skip("the stand-in for NCCL is written for another release of torch")
    return fake_nccl.build(tmp_path_factory.mktemp("nccl"))


@pytest.fixture
def network(tmp_path):
    """Two hosts, `alpha` and `beta`, each with a job to run."""
    network = Network(tmp_path)
    try:
        network.up()
        yield network
    finally:
        network.down()


@pytest.fixture
def fabric(tmp_path):
    """Three hosts, with one network for management and another for data."""
    fabric = Fabric(tmp_path)
    try:
        fabric.up()
        yield fabric
    finally:
        fabric.down()


@pytest.fixture
def slurm(job):
    slurm = Slurm(job)
    try:
        slurm.up()
        yield slurm
    finally:
        slurm.down()


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The folder of a stand-in for the NVIDIA driver's library."""
    needs("cc")
    folder = tmp_path_factory.mktemp("driver")
    source = ROOT / "tests/support/nvml.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return folder
