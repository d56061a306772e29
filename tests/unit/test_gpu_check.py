"""`scripts/gpu-check` on machines that lack something, and the table that it prints."""

import importlib
import os
import subprocess
import sys

import pytest
from jobs import ROOT

REPORT = """\
<testsuite>
<testcase name="test_case[every kind of call]" time="11.6"/>
<testcase name="test_nvml" time="0"><skipped message="no NVML"/></testcase>
<testcase name="test_a_stuck_gpu" time="30"><failure message="{}&#10;more"/></testcase>
<testcase time="0"/>
</testsuite>
"""


def test_the_table_has_each_result_and_nothing_personal(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/gpu")
    monkeypatch.setenv("USER", "ada")
    error = f"ada on {os.uname().nodename}: /home/ada/x/train.py, 10.1.2.3, https://k:s@h/i"
    assert importlib.import_module("check").results(REPORT.format(error)) == [
        ("every kind of call", "passed", "12"),
        ("nvml", "not run: no NVML", "0"),
        ("a stuck gpu", "FAILED: NAME on NAME: train.py, ADDRESS, ADDRESS", "30"),
    ]


TORCH = """\
import types
__version__, version = "2.9.0", types.SimpleNamespace(cuda={cuda!r})
cuda = types.SimpleNamespace(is_available=lambda: False)
"""


@pytest.mark.parametrize(
    ("driver", "version", "cuda", "lines"),
    [
        (None, "2.9.0+cpu", None, ["no NVIDIA driver", "built without CUDA"]),
        ("echo No devices were found; exit 6", "2.9.0", "12.8", ["shows no GPU (No devices"]),
        ("echo 535.1", "2.9.0", None, ["built without CUDA"]),
        ("echo 535.1", "2.9.0", "12.8", ["driver 535.1 supports CUDA 12.8"]),
    ],
)
def test_it_says_what_is_missing_and_leaves_nothing(tmp_path, driver, version, cuda, lines):
    files = {
        "torch/__init__.py": TORCH.format(cuda=cuda),
        "torch/distributed.py": "",
        "torch-0.dist-info/METADATA": f"Name: torch\nVersion: {version}\n",
        "nvidia-smi" if driver else "no-driver": f"#!/bin/sh\n{driver}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    variables = dict.fromkeys(("PATH", "PYTHONPATH", "TMPDIR"), str(tmp_path))
    command = [sys.executable, ROOT / "tests/gpu/check.py"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout, list(tmp_path.glob("gpu-check-*"))) == (2, "", [])
    assert all(part in line for part, line in zip(lines, done.stderr.splitlines(), strict=True))
