"""`hangwatch doctor`, with real programs and stand-ins for what this machine lacks."""

import os
import subprocess
import sys

import pytest
from commands import doctor
from jobs import BIN, WAIT_LIMIT_S, drop_ptrace_capability

from hangwatch.doctor import python
from hangwatch.probes import pyspy


def script(job, name, body):
    job.write(f"#!/bin/sh\n{body}\n", name=name)
    (job.folder / name).chmod(0o700)
    return str(job.folder / name)


def test_what_limits_hangwatch_does_not_fail_the_command(job, driver):
    (job.folder / "trouble").write_text("lost")
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    job.env["HANGWATCH_NOTIFY_URL"] = "https://example.invalid/hunter2"
    job.write("hunter2", name="home/.config/hangwatch/secret")
    (job.folder / "home/.config/hangwatch/secret").chmod(0o644)
    for name in ("sbatch", "srun", "scontrol", "sinfo", "squeue"):
        script(job, f"bin/{name}", "echo 'Slurmctld(primary) is DOWN'; exit 1")
    status, found = doctor(job, path=f"{job.folder}/bin:{BIN}")
    assert status == 0 and "hunter2" not in str(found)
    for name, text in (("NVML", "GPU 1 is lost"), ("key", "chmod 600"), ("Slurm", "is DOWN")):
        assert found[name][0] == "limited" and text in found[name][1]


def test_a_bad_setting_and_a_python_that_keeps_the_agent_out(job):
    job.env["HANGWATCH_TIMEOUT"] = "soon"
    isolated = script(job, "isolated", f'exec {sys.executable} -I -S "$@"')
    status, found = doctor(job, "--python", isolated)
    assert (status, found["settings"][0], found["injection"][0]) == (1, "broken", "broken")
    assert "HANGWATCH_TIMEOUT" in found["settings"][1] and "-I" in found["injection"][1]


def test_programs_that_are_no_python(job):
    for given, text in (
        (str(job.folder / "missing"), "is no program"),
        (script(job, "silent", "true"), "does not answer as a Python does"),
        (script(job, "failing", "echo no libpython >&2; exit 1"), "no libpython"),
    ):
        injection, torch = python.check(given)
        assert (injection.level, torch.level) == ("broken", "absent") and text in injection.text


@pytest.mark.parametrize(
    ("version", "text"), [("2.1.2", "too old"), ("2.4.0", "2.5 or later"), ("9.0.0a0", "newer")]
)
def test_the_torch_of_the_given_python_counts(job, monkeypatch, version, text):
    job.write(f"Name: torch\nVersion: {version}\n", name=f"lib/torch-{version}.dist-info/METADATA")
    monkeypatch.setenv("PYTHONPATH", str(job.folder / "lib"))
    injection, torch = python.check(sys.executable)
    assert (injection.level, torch.level) == ("ok", "limited") and text in torch.text


def test_ptrace_is_really_tried(job):
    # Not even its owner may ptrace a process that is not dumpable.
    code = (
        "from hangwatch.doctor import machine\n"
        "machine._TARGET = 'import ctypes; ctypes.CDLL(None).prctl(4, 0)\\n' + machine._TARGET\n"
        "print(*machine.ptrace())"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", code], text=True, preexec_fn=drop_ptrace_capability
    )
    assert said.startswith("limited no right to ptrace")
    assert pyspy.yama_scope() == 3 or ("SYS_PTRACE" if os.geteuid() == 0 else "sudo") in said


def test_an_nvml_that_blocks_does_not_hold_up_the_answer(job, driver):
    (job.folder / "trouble").write_text("blocks")
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    code = "from hangwatch.doctor import machine as m; m._NVML_TIMEOUT_S = 1; print(*m.nvml())"
    said = subprocess.check_output(
        [sys.executable, "-c", code], env=job.env, text=True, timeout=WAIT_LIMIT_S
    )
    assert said.startswith("limited NVML does not answer")
