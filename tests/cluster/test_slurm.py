"""The three Slurm prefixes, on a real slurmctld and slurmd."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from jobs import KILL, QUICK, ROOT, TRAINING, WORLD, hosts, summary, until

LAUNCHER = ROOT / "launcher"
FROM_SRUN = """\
import os
os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
"""
TWO_NODES = "#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1\n"


def assert_n2_is_blamed(job, rank=1):
    [incident] = job.incidents()
    assert summary(incident) == ("lagging_rank", "train", [(rank, job.line())])
    assert hosts(incident) == ["n2"]
    until(lambda: not job.processes(), "the job's processes to end", 30)


def test_a_healthy_job_of_several_steps_with_a_pause_between(job, slurm):
    job.write(FROM_SRUN, TRAINING)
    job.write(TWO_NODES, "srun python train.py\nsleep 12\nsrun python train.py\n", name="job.sh")
    slurm.submit("job.sh", options=["--timeout=8s", "--on-hang=kill"]).assert_healthy()


def test_the_launch_script_with_a_hang_on_the_second_node(job, slurm):
    job.env["NPROC_PER_NODE"] = "1"
    stuck = "os.environ['SLURMD_NODENAME'] == 'n2'"
    job.write(WORLD, f"train()\nif {stuck}:\n    time.sleep(999)  # here\ntrain()\n")
    scripts = set(LAUNCHER.iterdir())
    assert slurm.submit(LAUNCHER / "slurm.sbatch", "train.py", options=KILL).wait() == 124
    assert_n2_is_blamed(job, rank=job.incidents()[0]["suspects"][0]["rank"])
    assert slurm.field("JobName") == "slurm.sbatch" and set(LAUNCHER.iterdir()) == scripts


@pytest.mark.parametrize(
    "launch",
    [
        "export PYTHONPATH=$LIBRARIES\nsrun python train.py",
        "srun bash -c 'export PYTHONPATH=$LIBRARIES; python train.py'",
    ],
    ids=["before srun", "inside srun"],
)
def test_a_script_with_another_environment_and_its_own_pythonpath(job, slurm, launch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", job.folder / "env"], check=True)
    job.env |= {"LIBRARIES": sysconfig.get_path("purelib"), "HANG": "1"}
    job.write(FROM_SRUN, TRAINING.replace("import hangwatch", "").replace("hangwatch.step()", ""))
    job.write(TWO_NODES, f". env/bin/activate\nsrun true\n{launch}\n", name="job.sh")
    assert slurm.submit("job.sh", options=["--timeout=10s", "--on-hang=kill"]).wait() == 124
    [incident] = job.incidents()
    assert (incident["suspects"][0]["line"], hosts(incident)) == (job.line(), ["n2"])


def test_export_none_and_no_home(job, slurm):
    names = ("MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME", "TEST_JOB")
    variables = {"HANG": "1"} | {name: job.env[name] for name in names}
    job.write(
        FROM_SRUN, f"assert 'LOST' not in os.environ\nos.environ.update({variables})\n", TRAINING
    )
    script = f"export LOST=1 HOME=/proc/none\nsrun {sys.executable} train.py\n"
    job.write(TWO_NODES, script, name="job.sh")
    assert slurm.submit("--export=NONE", "job.sh", options=KILL).wait() == 124
    assert_n2_is_blamed(job)


def test_the_script_and_its_submission_are_the_users_own(job, slurm):
    script = """\
        #!/bin/bash -e
        # a comment
        #SBATCH --comment=kept

        #SBATCH --time=7
        printf '%s|' "$@" $LINENO "$(greet)"
        dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')"
        #SBATCH --time=9
        (exit 37)
        echo not reached
        """
    job.write(script, name="my jobs/a b.sh").env["BASH_FUNC_greet%%"] = "() { echo hello; }"
    slurm.submit("--part", "test", "--exclusive", "-N", "1", "my jobs/a b.sh", "x y", "--wrap")
    assert (slurm.wait(), job.stdout) == (37, f"x y|--wrap|6|hello|{job.folder}/my jobs\n")
    fields = [slurm.field(name) for name in ("JobName", "Comment", "TimeLimit")]
    assert fields == ["a b.sh", "kept", "00:07:00"]
    assert os.listdir(job.folder / "my jobs") == ["a b.sh"]


HANGS = "python -c 'import time; time.sleep(999)'"


@pytest.mark.parametrize(
    ("args", "stdin", "name"),
    [
        (["--wrap", HANGS], None, "wrap"),
        ([], f"#!/bin/sh\n{HANGS}\n", "sbatch"),
        (["-Jmine"], f"#!{sys.executable}\n#SBATCH -J other\nimport time; time.sleep(999)", "mine"),
    ],
    ids=["wrap", "stdin", "python"],
)
def test_scripts_that_have_no_file(job, slurm, args, stdin, name):
    slurm.submit(*args, options=["--timeout=2s", "--on-hang=kill"], input=stdin)
    assert (slurm.wait(), slurm.field("JobName"), len(job.incidents())) == (124, name, 1)


def test_each_task_of_an_array_has_a_folder_of_its_own(job, slurm):
    options = ["--timeout=2s", "--on-hang=kill"]
    done = slurm.run("hangwatch", *options, "sbatch", "--parsable", "--array=0-1", "--wrap", HANGS)
    slurm.id = done.stdout.strip()
    slurm.wait()
    assert len(list(job.folder.glob("hangwatch-logs/*/incident-0001.json"))) == 2


@pytest.mark.parametrize("script", ["echo no shebang\n", "#!/bin/sh\r\ntrue\r\n", None])
def test_what_sbatch_refuses_it_refuses_in_its_own_words(job, slurm, script):
    if script is not None:
        (job.folder / "job.sh").write_bytes(script.encode())
    alone, watched = (slurm.run(*p, "sbatch", "job.sh", check=False) for p in ([], ["hangwatch"]))
    assert (watched.returncode, watched.stderr) == (alone.returncode, alone.stderr) != (0, "")


def test_signals_reach_the_script_once(job, slurm):
    script = """\
        #!/bin/bash
        trap 'echo USR1' USR1
        trap 'echo TERM; left=20' TERM
        echo ready
        while ((${left:-1})); do sleep 0.1; left=${left:+$((left - 1))}; done
        """
    job.write(script, name="job.sh")
    slurm.submit("job.sh").printed("ready")
    slurm.run("scancel", "--batch", "--signal=USR1", slurm.id)
    slurm.printed("USR1")
    slurm.run("scancel", slurm.id)
    slurm.wait()
    assert job.stdout == "ready\nUSR1\nTERM\n"


@pytest.mark.parametrize("prefix", ["sbatch", "srun"])
def test_scancel_leaves_where_every_rank_stood(job, slurm, prefix):
    ready = "threading.Timer(3, print, ['ready'], {'flush': True}).start()\n"
    job.write(FROM_SRUN, WORLD, f"train()\n{ready}if rank:\n    time.sleep(999)  # here\ntrain()\n")
    if prefix == "sbatch":
        slurm.submit("-N2", "--wrap", "srun python train.py")
    else:
        job.launch(["hangwatch", "--out=out", "srun", "-N2", "python", "train.py"])
    slurm.printed("ready")
    slurm.run("scancel", "--partition=test")
    slurm.wait() if prefix == "sbatch" else job.wait()
    standing = (job.folder / "out/standing-0001.txt").read_text()
    first, second = standing.splitlines()[1:]
    assert "rank 0 (node n1)" in first and "train, step 3" in first
    assert "rank 1 (node n2)" in second and f"train.py:{job.line()}" in second
    assert second in job.stderr and job.incidents() == []
    assert [record["outcome"] for record in job.records()] == ["interrupted"]


@pytest.mark.parametrize(
    "command",
    [
        ["hangwatch", "--out=out", *KILL, "srun", "-N2", "-n3", "python"],
        ["srun", "-N2", "-n3", "hangwatch", "run", "--out=out", *KILL, "--", "python"],
    ],
    ids=["hangwatch srun", "srun hangwatch"],
)
def test_srun(job, slurm, command):
    job.write(FROM_SRUN, TRAINING).launch([*command, "train.py"]).assert_healthy()
    job.env["HANG"] = "1"
    assert job.launch([*command, "train.py"]).wait() == 124
    assert_n2_is_blamed(job, rank=2)
    assert sum("ended the hung job" in line for line in job.said) == 1
    recorded = [(one["outcome"], one["ranks"], one["hosts"]) for one in job.records()]
    assert recorded == [("finished", 3, ["n1", "n2"]), ("hung", 3, ["n1", "n2"])]


def test_a_node_of_the_step_whose_torchrun_never_starts_is_named(job, slurm):
    torchrun = "torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:$MASTER_PORT x.py"
    task = f"[ $SLURMD_NODENAME = n2 ] && sleep 999; {torchrun}"
    job.write(TWO_NODES, f"srun sh -c '{task}'\n", name="job.sh")
    assert slurm.submit("job.sh", options=["--timeout=4s", "--on-hang=kill"]).wait() == 124
    assert [(i["kind"], hosts(i)) for i in job.incidents()] == [("missing_rank", ["n2"])]


def test_requeue_has_a_limit_and_keeps_the_reports(job, slurm):
    job.write("import time, hangwatch\nfor _ in range(5): hangwatch.step()\ntime.sleep(999)\n")
    options = [*QUICK, "--on-hang=requeue", "--max-restarts=1"]
    slurm.submit("--wrap", "python train.py", options=options)
    assert (slurm.wait(), slurm.field("Restarts"), len(job.incidents())) == (124, "1", 2)
    assert "begins again at step 0" in job.stderr and "had reached step 5" in job.stderr
    assert job.said[-1].startswith("hangwatch: no further requeue")
    past, rest = job.history()
    assert (past["outcome"], past["runs"], rest["places"][0]["count"]) == ("hung", 2, 2)


def test_requeue_avoids_a_node_that_froze(job, slurm):
    loop = (
        "print('ready', flush=True)\nwhile 'SLURM_RESTART_COUNT' not in os.environ:\n    train(1)"
    )
    job.write(FROM_SRUN, WORLD, "for _ in range(40): train(1); time.sleep(0.1)\n", loop)
    options = ["--timeout=train=5s", "--on-hang=requeue"]
    slurm.submit("-N2", "--wrap", "srun python train.py", options=options).printed("ready")
    frozen = [
        pid
        for pid in job.processes()
        if b"SLURMD_NODENAME=n2" in Path(f"/proc/{pid}/environ").read_bytes()
    ]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    assert (slurm.wait(), slurm.field("NodeList")) == (0, "n[1,3]")
    assert [(i["kind"], i["bad_nodes"]) for i in job.incidents()] == [("node_lost", ["n2"])]
    # Slurm has killed the ranks there. A node daemon is beyond its reach, and leaves when it thaws.
    for pid in set(frozen) & set(job.processes()):
        os.kill(pid, signal.SIGCONT)
    until(lambda: not job.processes(), "the thawed node's helpers to end")


def test_a_job_that_the_script_submits_is_not_taken_for_its_own(job, slurm):
    job.write("import sys; print('_hangwatch_agent.rank' in sys.modules)")
    slurm.submit("--wrap", "python train.py; sbatch -Q -o inner --wrap 'python train.py'").wait()
    until(lambda: not slurm.run("squeue", "-h").stdout)
    assert (job.stdout, (job.folder / "inner").read_text()) == ("True\n", "False\n")


def test_runs_on_two_nodes_that_use_one_port_do_not_mix(job, slurm):
    job.write(
        """\
        import os, time, hangwatch
        while os.environ["SLURMD_NODENAME"] == "n1":
            hangwatch.step()
            time.sleep(0.1)
        hangwatch.step()
        time.sleep(999)  # here
        """
    )
    variables = "RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1"
    slurm.submit("-N2", "--wrap", f"{variables} srun python train.py", options=KILL)
    assert (slurm.wait(), [hosts(incident) for incident in job.incidents()]) == (124, [["n2"]])


def test_a_step_that_was_told_to_stop_does_not_hide_the_next_ones_crash(job, slurm):
    job.write(
        FROM_SRUN, WORLD, "train()\nprint('ready', flush=True)\ntrain(10**9)", name="first.py"
    )
    job.write(FROM_SRUN, WORLD, "train()\nif rank:\n    raise KeyError  # here\ntrain()\n")
    slurm.submit("-N2", "--wrap", "srun python first.py; srun python train.py").printed("ready")
    # As Slurm does where it tracks processes by cgroup.
    until(lambda: job.stdout.count("ready") == 2)
    daemon = until(lambda: job.find_helper("launch.node_daemon"))
    os.kill(daemon, signal.SIGTERM)
    slurm.run("scancel", "--signal=TERM", f"{slurm.id}.0")
    slurm.wait()
    assert summary(job.incidents()[-1]) == ("rank_exited", "train", [(1, job.line())])


def test_debug_reaches_the_batch_script_and_every_node(job, slurm):
    job.write("import time, hangwatch\nhangwatch.step()\ntime.sleep(3)\n")
    job.write(TWO_NODES, "srun python train.py\n", name="job.sh")
    assert slurm.submit("job.sh", options=["--debug"]).wait() == 0
    logs = {path.name for path in job.folder.glob("out/debug-*.log")}
    assert logs >= {"debug-wrapper-n1.log", "debug-daemon-n2.log", "debug-relay-n2.log"}


# Does what a device cgroup does: the task sees its own GPU alone, as number 0.
IN_A_CGROUP = "export FAKE_NVML_ONLY=$SLURM_STEP_GPUS CUDA_VISIBLE_DEVICES=0; exec python train.py"


def test_each_task_has_its_own_gpu_read_though_the_relay_sees_only_one(job, slurm, driver):
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    job.write("xid", name="trouble").write(
        """\
        import glob, os, time, hangwatch
        while len(glob.glob(os.environ["_HANGWATCH_RUN_DIR"] + "/*.readings")) < 2:
            time.sleep(0.1)
        hangwatch.step()
        time.sleep(999)
        """
    )
    command = ["srun", "-wn2", "-n2", "--gpus-per-task=1", "sh", "-c", IN_A_CGROUP]
    assert job.start(command, KILL).wait() == 124
    [path] = job.folder.glob("out/snapshot-*.json")
    evidence = json.loads(path.read_text())["evidence"]
    read = {e["rank"]: e["gpu"] for e in evidence if e["type"] == "gpu"}
    found = {rank: (gpu["uuid"], gpu["index"], gpu.get("xids")) for rank, gpu in read.items()}
    assert found == {0: ("GPU-aaaa-0", 0, None), 1: ("GPU-bbbb-1", 1, [79])}
    until(lambda: not job.processes(), "the job's processes to end", 30)
