"""Other launchers under `hangwatch run`, and jobs that the agent does not reach."""

import os
import subprocess
import sys

import psutil
import pytest
from jobs import KILL, TRAINING, blamed, free_port, needs, summary, torchrun
from launchers import FROM_MPI, MPIRUN

SLEEPS = "import time\ntime.sleep(999)  # here\n"


def test_accelerate_launch(job):
    job.write(TRAINING).env["HANG"] = "1"
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    assert job.start(["accelerate", "launch", *options, "train.py"], KILL).wait() == 124
    assert [summary(i) for i in job.incidents()] == [("lagging_rank", "train", [(1, job.line())])]


def test_lightnings_own_launcher(job):
    job.write(
        """\
        import time, torch, lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch, index):
                if self.global_rank == 1 and index == 3:
                    time.sleep(999)  # here
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 2)))
        """
    )
    assert job.start(options=["--timeout=train=5s", "--on-hang=kill"]).wait() == 124
    assert [summary(i) for i in job.incidents()] == [("lagging_rank", "train", [(1, job.line())])]
    assert "watch" not in "".join(line.removeprefix("hangwatch") for line in job.said)


def test_mpirun(job):
    needs("orterun")
    job.write(FROM_MPI, TRAINING).env |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    assert job.start([*MPIRUN, "python", "train.py"], KILL).wait() == 124
    assert [summary(i) for i in job.incidents()] == [("lagging_rank", "train", [(1, job.line())])]


def test_a_second_prefix_inside_the_job_watches_it_alone(job):
    job.write(SLEEPS)
    inner = [
        "hangwatch",
        "run",
        "--out=out",
        "--timeout=2s",
        "--on-hang=kill",
        "python",
        "train.py",
    ]
    assert job.start(inner, ["--timeout=2s"]).wait() == 124
    assert len(job.incidents()) == 1 and "no rank" not in job.stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["env", "PYTHONPATH=/x", "env/bin/python", "train.py"], "replaces PYTHONPATH"),
        (["env/bin/python", "-uI", "train.py"], "python -uI shuts the agent out"),
        (["env", "-u", "_HANGWATCH_SITE", "env/bin/python", "train.py"], "a cleared environment"),
    ],
)
def test_a_job_that_shuts_the_agent_out_is_told_once_and_runs_on(job, command, cause):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", job.folder / "env"], check=True)
    job.write("input()\n").start(command, KILL).until(lambda: job.said)
    job.process.communicate(b"\n")
    [line] = job.said
    assert "no rank has registered" in line and cause in line and job.wait() == 0


def test_a_command_that_runs_no_python(job):
    assert job.start(["true"]).wait() == 0
    [line] = job.said
    assert "no rank registered" in line and "ran no Python" in line


def test_a_script_that_replaces_pythonpath_is_watched_and_sees_its_own_value(job):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", job.folder / "env"], check=True)
    job.write("MINE=1\n", name="rc").env["BASH_ENV"] = "rc"
    script = """\
        set -u
        export PYTHONPATH=/my/code
        false | true; echo "${PIPESTATUS[@]}" last; echo "$_ $MINE"
        (exit 4); echo "$? $PYTHONPATH"
        main() { PYTHONPATH=/other; env/bin/python train.py; }
        main
        """
    job.write(SLEEPS).write(script, name="job.sh")
    assert job.start(["bash", "job.sh"], ["--timeout=2s", "--on-hang=kill"]).wait() == 124
    assert job.stdout == "1 0 last\nlast 1\n4 /my/code\n"
    assert blamed(job.incidents()[0]) == [(0, job.line())]


def test_a_job_on_one_node_opens_no_port_and_makes_no_secret(job):
    job.write(TRAINING).env["HANG"] = "1"
    job.start(torchrun(2)).verdict()
    for helper in ("coordinator.server", "node.relay"):
        assert psutil.Process(job.helper(helper)).net_connections("inet") == []
    assert not os.path.exists(job.folder / "home/.config/hangwatch")


SHELL_HABITS = {
    "append": "export PYTHONPATH=$PYTHONPATH:/opt/x; python tools/train.py",
    "default": "export PYTHONPATH=${PYTHONPATH:-$PWD}; python tools/train.py",
    "inline": "export PYTHONPATH=/opt/x; PYTHONPATH=.:$PYTHONPATH python tools/train.py",
    "inline on nothing": "PYTHONPATH=/opt/x:$PYTHONPATH python tools/train.py",
    "return trap": """export PYTHONPATH=$PWD; log() { :; }
        stage() { trap 'rm mine.py' RETURN; log; python tools/train.py; }; stage""",
}


@pytest.mark.parametrize(
    ("shell", "habit"), [*(("bash", habit) for habit in SHELL_HABITS), ("sh", "append")]
)
def test_what_a_script_does_with_pythonpath_works_as_it_does_alone(job, shell, habit):
    job.env.pop("PYTHONPATH", None)
    job.write("", name="mine.py").write(SHELL_HABITS[habit], name="job.sh")
    job.write("import sys, mine; print('_hangwatch_agent' in sys.modules)", name="tools/train.py")
    assert (job.start([shell, "job.sh"]).wait(), job.stdout) == (0, "True\n")
