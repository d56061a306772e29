"""Runs hangwatch's short commands, such as `doctor` and `status`, and reads their output."""

import json
import re
import subprocess

from jobs import BIN, WAIT_LIMIT_S, until

NAMES = ["settings", "injection", "torch", "ptrace", "NVML", "key", "Slurm", "room"]


def doctor(job, *args, path=BIN, **options):
    """Run `doctor` with no real Slurm on its PATH. Return its status and its checks by name."""
    done = subprocess.run(
        [BIN / "hangwatch", "doctor", *args],
        cwd=job.folder,
        env=job.env | {"PATH": str(path)},
        capture_output=True,
        text=True,
        timeout=WAIT_LIMIT_S,
        **options,
    )
    rows = [line.split(maxsplit=2) for line in done.stdout.splitlines()]
    assert ([row[1] for row in rows], done.stderr) == (NAMES, "")
    return done.returncode, {name: (level, text) for level, name, text in rows}


SOLO = """\
import os, time, hangwatch
print(os.getpid(), flush=True)
while not os.path.exists("end"):
    time.sleep(0.05)
    hangwatch.step()
"""


def hangwatch(job, *args, prefix=()):
    """Run `hangwatch ARGS` to its end, in the job's folder and on its host."""
    return subprocess.run(
        [*job.enter, *prefix, "hangwatch", *args],
        cwd=job.folder,
        env=job.env,
        capture_output=True,
        text=True,
        timeout=WAIT_LIMIT_S,
    )


def status_when(job, condition, name="out", prefix=()):
    """Poll `hangwatch status --json` until the status meets the condition, and return it."""

    def met():
        done = hangwatch(job, "status", name, "--json", prefix=prefix)
        print(done.stdout, done.stderr)  # pytest shows it if the test has failed
        [status] = json.loads(done.stdout)["jobs"] if done.returncode == 0 else [None]
        return status if status and status["worlds"] and condition(status) else None

    return until(met, "a status", pause_s=1)


def dump_shows(job, pattern, name="out", prefix=()):
    """Repeat `hangwatch dump` until it matches, since a busy rank may not answer in time."""
    until(lambda: re.search(pattern, hangwatch(job, "dump", name, prefix=prefix).stdout), pattern)


def rows(status):
    """Return the state and the ranks of each row of the first world in a status."""
    return [(row["state"], row["ranks"]) for row in status["worlds"][0]["rows"]]
