"""`hangwatch doctor` as root, on a sound machine and with a small /dev/shm."""

import subprocess

import pytest
from commands import doctor
from jobs import BIN, needs


def test_a_sound_machine_and_no_secret_is_made(job):
    needs(root=True)
    status, found = doctor(job)
    assert status == 0 and not (job.folder / "home").exists()
    assert {found[name][0] for name in ("settings", "injection", "torch", "ptrace", "key")} == {
        "ok"
    }
    assert str(BIN / "python") in found["injection"][1] and found["Slurm"][0] == "absent"


@pytest.mark.parametrize(("size", "status", "level"), [("1m", 1, "broken"), ("8m", 0, "limited")])
def test_a_small_dev_shm(job, size, status, level):
    needs("unshare", "mount", root=True)
    inside = f'mount -t tmpfs -o size={size} none /dev/shm && PATH="$0" exec hangwatch doctor'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", inside, BIN], env=job.env, capture_output=True, text=True
    )
    lines = done.stdout.splitlines()
    assert (done.returncode, lines[-1].split()[0]) == (status, level), done
    assert "--shm-size" in lines[-1] and lines[1].startswith("broken" if status else "ok")
