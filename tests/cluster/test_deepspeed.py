"""DeepSpeed's real runner on several hosts: over pdsh, without ssh, and under Slurm."""

import re
import shlex

import pytest
from jobs import BIN, KILL, ROOT, hosts, needs, summary
from launchers import ZERO

LAUNCHER = ROOT / "launcher"
ZERO_2 = ZERO + 'train(2, lambda: "HANG" in os.environ)\nprint("from", os.environ.get("NOTE"))\n'
OPTIONS = ["--timeout=train=6s", "--on-hang=kill"]


def assert_rank_1_is_blamed(job, host):
    [incident] = job.incidents()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert (incident["step"], hosts(incident)) == (3, [host])


@pytest.fixture
def pdsh(network):
    """The launching host, and options with which pdsh reaches a host as ssh would."""
    needs("pdsh")
    alpha = network.alpha.write(ZERO_2).write("alpha slots=1\nbeta slots=1\n", name="hostfile")
    with network.remote_shell() as program:
        options = ["--no_ssh_check", "--master_addr=alpha", f"--launcher_args=-R exec {program} %h"]
        yield alpha, options


def test_a_healthy_job_over_pdsh_keeps_the_users_deepspeed_env(network, pdsh):
    alpha, options = pdsh
    alpha.write("NOTE=my-file\nPYTHONPATH=/my/code\n", name=".deepspeed_env")
    alpha.start(["deepspeed", "--hostfile=hostfile", *options, "train.py"], OPTIONS)
    alpha.assert_healthy()
    assert "beta: from my-file" in alpha.stdout and ":/my/code;" in alpha.stdout
    network.beta.assert_left_nothing()


def test_a_hang_over_pdsh_ends_the_job_and_not_its_namesake(network, pdsh):
    alpha, options = pdsh
    alpha.write("HANG=1\nPYTHONPATH=/my/code\n", name=".deepspeed_env")
    alpha.env |= {"HOSTFILE": "hostfile", "HANGWATCH_OUT": "out", "HANGWATCH_TIMEOUT": "train=6s"}
    alpha.env["HANGWATCH_NOTIFY_URL"] = "http://127.0.0.1:9/T0KEN"  # nobody's, on this host
    # On SIGTERM the runner would end, on every host, whatever has these words in its command line.
    namesake = network.beta.launch(
        ["sh", "-c", "sleep 999; :", "deepspeed.launcher.launch", "train.py"]
    )
    assert alpha.launch([LAUNCHER / "deepspeed.sh", *options, "train.py"]).wait() == 124
    assert_rank_1_is_blamed(alpha, "beta")
    assert namesake.process.poll() is None
    assert "T0KEN" not in alpha.stdout + alpha.stderr
    namesake.end()
    for host in network.hosts:
        host.assert_left_nothing()


def test_accelerate_over_pdsh_is_watched_and_leaves_nothing_of_ours_in_the_file(network, pdsh):
    alpha, options = pdsh
    # accelerate has no way to pass these options to the runner.
    runner = shlex.join([str(BIN / "deepspeed"), *options])
    alpha.write(f'#!/bin/sh\nexec {runner} "$@"\n', name="bin/deepspeed")
    (alpha.folder / "bin/deepspeed").chmod(0o755)
    earlier = "_HANGWATCH_JOB=00\nHANGWATCH_SECRET=0LD\nPYTHONPATH=/old/hangwatch/agent/site\n"
    alpha.write("HANG=1\n", earlier, name=".deepspeed_env")
    alpha.env["PATH"] = f"{alpha.folder}/bin:{alpha.env['PATH']}"
    alpha.env["HANGWATCH_NOTIFY_COMMAND"] = "true T0KEN"  # accelerate logs a value with a space
    alpha.env["HANGWATCH_SECRET"] = "S3CRET"  # The other host has only its file.
    del alpha.env["TEST_JOB"]  # The file would carry it to the other host.
    launch = "--use_deepspeed --deepspeed_hostfile=hostfile --num_machines=2 --num_processes=2"
    alpha.start(["accelerate", "launch", *launch.split(), "--machine_rank=0", "train.py"], OPTIONS)
    assert alpha.wait() == 124
    assert_rank_1_is_blamed(alpha, "beta")
    left = (alpha.folder / ".deepspeed_env").read_text()
    assert left.startswith("HANG=1\n") and "ACCELERATE_USE_DEEPSPEED=true" in left
    assert not re.search("HANGWATCH_|hangwatch/agent|hangwatch/launch", left)
    assert not re.search("0LD|S3CRET|T0KEN", alpha.stdout + alpha.stderr)
    assert not list(alpha.folder.rglob("*.key"))


def no_ssh(host, index):
    host.write(ZERO_2).write("alpha slots=1\nbeta slots=1\n", name="hostfile").env["HANG"] = "1"
    options = ["--hostfile=hostfile", "--no_ssh", f"--node_rank={index}", "--master_addr=alpha"]
    return ["deepspeed", *options, "train.py"]


def test_no_ssh(network):
    for index, host in enumerate(network.hosts):
        host.start(no_ssh(host, index), OPTIONS)
    assert [host.wait() for host in network.hosts] == [124, 124]
    assert_rank_1_is_blamed(network.alpha, "beta")


def test_a_node_of_the_hostfile_that_never_arrives_is_named(network):
    alpha = network.alpha
    assert alpha.start(no_ssh(alpha, 0), [*KILL, "--timeout=startup=15s"]).wait() == 124
    [incident] = alpha.incidents()
    assert summary(incident) == ("missing_rank", "startup", [(1, None)])
    assert hosts(incident) == ["beta"] and "on node beta" in incident["headline"]


def test_the_slurm_launcher(job, slurm):
    job.write(ZERO_2).write("n1 slots=1\nn2 slots=1\n", name="hostfile").env["HANG"] = "1"
    options = ["--launcher=slurm", "--launcher_args=--nodelist=n1,n2", "--no_ssh_check"]
    job.start(
        ["deepspeed", "-H", "hostfile", "--master_addr=127.0.0.1", *options, "train.py"], OPTIONS
    )
    assert job.wait() == 124
    assert_rank_1_is_blamed(job, "n2")
