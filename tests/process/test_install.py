"""Installed from a wheel, hangwatch watches a job in an environment that has none of it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from jobs import KILL, ROOT, blamed

HANG = """\
import importlib.util, time
print(importlib.util.find_spec("zmq"), flush=True)
time.sleep(999)  # here
"""
OPTIONS = ["--out", "out", *KILL, "--timeout", "startup=2s"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with the wheel in it. It borrows its libraries, to need no network."""
    folder = tmp_path_factory.mktemp("install")
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=junk)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source"]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(folder / "env")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python", "install"]
    subprocess.run([*pip, "--no-deps", "--no-index", *folder.glob("*.whl")], check=True)
    [site] = folder.glob("env/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(folder / "source")
    return folder / "env/bin"


def test_a_job_in_a_bare_environment(job, installed):
    python = os.environ.get("TEST_OTHER_PYTHON", sys.executable)
    subprocess.run([python, "-m", "venv", "--without-pip", job.folder / "bare"], check=True)
    job.write(HANG).launch(
        [installed / "hangwatch", "run", *OPTIONS, "bare/bin/python", "train.py"]
    )
    assert (job.wait(), job.stdout) == (124, "None\n")
    assert blamed(job.incidents()[0]) == [(0, job.line())]


def test_the_pth_file_reaches_a_python_that_ignores_pythonpath(job, installed):
    job.write(HANG)
    job.launch([installed / "hangwatch", "run", *OPTIONS, installed / "python", "-I", "train.py"])
    assert job.wait() == 124
    assert blamed(job.incidents()[0]) == [(0, job.line())]


def test_the_pth_file_does_nothing_outside_a_job(installed):
    code = "import sys; print([name for name in sys.modules if 'hangwatch' in name])"
    done = subprocess.run([installed / "python", "-I", "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n"


def test_the_installed_demo_does_not_take_the_agent_for_its_own_code(job, installed):
    assert job.launch([installed / "hangwatch", "demo"]).wait() == 0
    assert "rank 2 called barrier" in job.stderr and "demo/train.py:41" in job.stderr
    assert "collectives.py" not in job.stderr
