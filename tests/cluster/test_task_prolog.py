"""A Slurm cluster whose TaskProlog has every job watched."""

import json

import pytest
from clusters import Slurm
from jobs import BIN, ROOT, TRAINING, hosts, summary

SCRIPT = """\
#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --output=stdout --error=stderr
export PYTHONPATH="it's here"
srun --export=ALL,PYTHONHOME=/gone,PATH=/gone /bin/sh -c 'echo "${PYTHONPATH##*/agent/}"'
! HANG=1 srun python train.py
"""
FROM_SRUN = """\
import os, torch
os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
"""


@pytest.fixture
def site(job):
    """A cluster with the prolog from launcher/, and a settings file for all its users."""
    (job.folder / "hangwatch").symlink_to(BIN / "hangwatch")
    prolog = (ROOT / "launcher/task-prolog.sh").read_text()
    job.write(prolog.replace("/opt/hangwatch/bin", str(job.folder)), name="prolog")
    (job.folder / "prolog").chmod(0o755)
    settings = "on_hang = 'kill'\ntimeout = '3s,startup=2m'\nlogs = '$HOME/reports'\n"
    job.write(settings, name="site.toml")
    job.env["HANGWATCH_SITE_CONFIG"] = str(job.folder / "site.toml")
    slurm = Slurm(job)
    try:
        slurm.up(f"TaskProlog={job.folder}/prolog")
        yield slurm
    finally:
        slurm.down()


def test_a_plain_batch_job_is_watched_and_survives_the_loss_of_hangwatch(job, site):
    job.write(FROM_SRUN, TRAINING).write(SCRIPT, name="job.sh")
    site.id = site.run("sbatch", "--parsable", "job.sh").stdout.strip()
    assert site.wait() == 0
    [path] = job.folder.glob(f"home/reports/{site.id}/incident-*.json")
    incident = json.loads(path.read_text())
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert hosts(incident) == ["n2"] and "hangwatch: HANG in train" in job.stderr
    assert job.stdout.splitlines() == ["site:it's here"] * 2

    (job.folder / "hangwatch").unlink()
    assert site.run("srun", "echo", "data").stdout == "data\n"
    site.run("sbatch", "--wait", "--output=lost", "--wrap=srun echo ran")
    lost = f"hangwatch: this job runs unwatched: {job.folder}/hangwatch env has failed"
    assert (job.folder / "lost").read_text().splitlines() == [lost, "ran"]
