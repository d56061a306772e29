"""The same prefix on two hosts, with a real network between them."""

import os
import signal

import pytest
from jobs import KILL, QUICK, ROOT, TRAINING, WORLD, hosts, summary, until
from launchers import static

LAUNCHER = ROOT / "launcher"
STEADY = """\
while True:
    train(1)
    print("step", flush=True)
    stop = torch.tensor(float(os.path.exists("../stop")))
    dist.all_reduce(stop)
    if stop:
        break
    time.sleep(0.1)
dist.destroy_process_group()
"""


def c10d(*options, endpoint="alpha:29400"):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"]
    return ["torchrun", "--nnodes=2", *rendezvous, *options, "train.py"]


def start(network, command=static, options=KILL):
    for index, host in enumerate(network.hosts):
        host.start(command(index), options)
    return network.hosts


def start_without_torchrun(network, options):
    """Start one rank on each host directly, which saves half of the job's imports of torch."""
    for rank, host in enumerate(network.hosts):
        host.env |= {"RANK": str(rank), "WORLD_SIZE": "2"}
        host.env |= {"MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
        host.start(options=options)
    return network.hosts


def steps(host):
    return host.stdout.count("step")


def test_a_healthy_job_is_silent_and_leaves_nothing(network):
    for host in start(network.write(TRAINING)):
        host.assert_healthy()
        host.assert_left_nothing()
    [record] = network.alpha.records()
    assert (record["outcome"], record["hosts"]) == ("finished", ["alpha", "beta"])


def test_a_hang_on_the_other_node_is_named_and_ended_on_both(network):
    network.write(TRAINING).beta.env["HANG"] = "1"
    alpha, beta = start(network, lambda index: static(index, ranks=2))
    assert (alpha.wait(), beta.wait()) == (124, 124)
    [incident] = alpha.incidents()
    assert summary(incident) == ("lagging_rank", "train", [(3, beta.line())])
    assert (hosts(incident), incident["waiting"], beta.incidents()) == (["beta"], [0, 1, 2], [])
    assert "rank 3 is stuck at train.py" in beta.said[0] and "report is on alpha" in beta.said[0]
    secret = (network.folder / "home/.config/hangwatch/secret").read_text().strip()
    written = [path.read_text() for path in alpha.folder.glob("out/*")]
    assert secret not in "".join([alpha.stderr, beta.stderr, *written])
    for host in network.hosts:
        host.assert_left_nothing()


def test_the_launch_script_under_c10d_and_ipv6(network):
    network.use_ipv6()
    network.write(
        WORLD, "train()\nif os.uname()[1] == 'beta':\n    time.sleep(999)  # here\ntrain()"
    )
    for host in network.hosts:
        host.env |= {"NNODES": "2", "MASTER_ADDR": "alpha", "NPROC_PER_NODE": "1"}
        host.env |= {"HANGWATCH_OUT": "out", "HANGWATCH_TIMEOUT": "train=3s"}
        host.launch([LAUNCHER / "torchrun.sh", "train.py"])
    assert [host.wait() for host in network.hosts] == [124, 124]
    [incident] = network.alpha.incidents()
    assert (incident["kind"], hosts(incident)) == ("lagging_rank", ["beta"])


def test_a_torchrun_out_of_sight(network):
    network.write(TRAINING).write(
        """\
        import os, subprocess, sys
        flags = [f"--{name}={os.environ[name.upper()]}" for name in ("nnodes", "node_rank")]
        flags += ["--master_addr", os.environ["MASTER_ADDR"]]
        sys.exit(subprocess.run(["torchrun", *flags, "train.py"]).returncode)
        """,
        name="cli.py",
    )
    for index, host in enumerate(network.hosts):
        host.env |= {"NNODES": "2", "NODE_RANK": str(index), "MASTER_ADDR": "alpha", "HANG": "1"}
    alpha, beta = start(network, lambda index: ["python", "cli.py"])
    assert (alpha.wait(), beta.wait()) == (124, 124)
    assert [summary(i) for i in alpha.incidents()] == [
        ("lagging_rank", "train", [(1, beta.line())])
    ]


def test_start_joins_nodes_that_have_no_prefix_and_no_shared_home(network):
    network.write("import hangwatch; hangwatch.start()\n", TRAINING)
    for rank, host in enumerate(network.hosts):
        host.env |= {"RANK": str(rank), "WORLD_SIZE": "2", "HANG": "1", "HOME": "/nonexistent/x"}
        host.env |= {"MASTER_ADDR": "alpha", "MASTER_PORT": "29500", "HANGWATCH_SECRET": "s3cret"}
        host.env |= {"HANGWATCH_OUT": "out", "HANGWATCH_TIMEOUT": "train=5s"}
        host.launch(["python", "train.py"])
    incident = network.alpha.verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, network.beta.line())])


def test_a_crash_on_the_other_node_is_named_at_the_head(network):
    network.write(WORLD, "train()\nif rank == 1:\n    raise KeyError(7)  # here\ntrain()\n")
    alpha, beta = start(network, options=[])
    assert (alpha.wait(), beta.wait()) == (1, 1)
    assert [summary(i) for i in alpha.incidents()] == [("rank_exited", "train", [(1, beta.line())])]


def test_an_elastic_restart_is_a_new_world_with_no_stale_blame(network):
    network.write(
        WORLD,
        """\
        first = not os.path.exists("ran")
        open("ran", "w").close()
        train()
        if first and os.uname()[1] == "beta":
            raise OSError("flaky disk")  # first
        if not first and os.uname()[1] == "alpha":
            time.sleep(999)  # second
        train()
        """,
    )
    for host in network.hosts:
        # Otherwise the second run reads the first one's addresses from torchrun's store.
        host.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    alpha, _ = start(network, lambda index: c10d("--max-restarts=2"), QUICK)
    first, second = alpha.until(lambda: len(alpha.incidents()) == 2 and alpha.incidents())
    assert (first["world"], first["kind"], hosts(first)) == (0, "rank_exited", ["beta"])
    assert (second["world"], second["kind"], hosts(second)) == (1, "lagging_rank", ["alpha"])
    assert second["suspects"][0]["line"] == alpha.line("second")


def test_restart_runs_the_job_again_on_every_node(network):
    network.write(TRAINING.replace("    time.sleep", "    os.remove('hang'); time.sleep"))
    (network.beta.folder / "hang").touch()
    alpha, beta = start(network, options=[*QUICK, "--on-hang=restart"])
    assert (alpha.wait(), beta.wait(), len(alpha.incidents())) == (0, 0, 1)
    assert all("hangwatch: restart 1 of 3" in host.said for host in network.hosts)
    past, _ = alpha.history()
    assert (past["outcome"], past["runs"], past["hangs"]) == ("finished", 2, 1)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (static(0), "1 of 2 nodes arrived; they wait for node with --node-rank 1"),
        (c10d(), "1 of 2 nodes arrived; they wait for 1 more"),
        (static(1, "beta"), "the head node beta never arrived"),
    ],
    ids=["static", "c10d", "head"],
)
def test_a_node_that_never_arrives(network, command, expected):
    alpha = network.write(TRAINING).alpha
    assert alpha.start(command, ["--timeout=4s", "--on-hang=kill"]).wait() == 124
    [incident] = alpha.incidents()
    assert (incident["kind"], incident["phase"]) == ("missing_rank", "startup")
    assert incident["headline"] == expected


def test_without_a_shared_secret_each_node_watches_itself(network):
    network.write(TRAINING).beta.env |= {"HOME": str(network.beta.folder), "HANG": "1"}
    alpha, beta = start(network, options=QUICK)
    incident = beta.verdict()
    assert [(s["rank"], s["line"]) for s in incident["suspects"]] == [(1, beta.line())]
    assert "everything about rank 0" in " ".join(incident["unknown"])
    for host in network.hosts:
        host.until(lambda host=host: "HANGWATCH_SECRET" in host.stderr)
    assert alpha.incidents() == []  # Its rank only waits, and for whom it cannot tell.


def test_a_partition_is_a_lost_node_and_resolves_when_it_heals(network):
    alpha, beta = start_without_torchrun(network.write(WORLD, STEADY), options=[])
    beta.until(lambda: steps(beta) > 40)
    network.cut()
    incident = alpha.verdict()
    assert (incident["kind"], hosts(incident), incident["waiting"]) == ("node_lost", ["beta"], [0])
    assert incident["suspects"][0]["file"].endswith("train.py")
    beta.until(lambda: "the head node alpha has not answered" in beta.stderr)
    network.heal()
    alpha.until(lambda: "resolved" in alpha.stderr)
    (network.folder / "stop").touch()
    assert (alpha.wait(), beta.wait()) == (0, 0)
    assert [(i["kind"], i["resolved"]) for i in alpha.incidents()] == [("node_lost", True)]


def test_losing_hangwatchs_own_link_ends_nothing(network):
    alpha, beta = start_without_torchrun(
        network.write(WORLD, STEADY), options=["--timeout=train=5s", "--on-hang=kill"]
    )
    beta.until(lambda: steps(beta) > 40)
    network.block_ports("63001-65500")
    alpha.until(lambda: "node beta has not answered" in alpha.stderr)
    since = steps(beta)
    beta.until(lambda: steps(beta) > since + 80)
    network.block_ports("63001-65500", blocked=False)
    alpha.until(lambda: "node beta answers again" in alpha.stderr)
    (network.folder / "stop").touch()
    assert [(host.wait(), host.incidents()) for host in network.hosts] == [(0, [])] * 2


@pytest.mark.parametrize("dead", [0, 1], ids=["head", "other"])
def test_a_node_that_loses_power_is_named_and_the_rest_is_ended(network, dead):
    start(network.write(WORLD, STEADY), options=["--timeout=train=5s", "--on-hang=kill"])
    lost, left = network.hosts[dead], network.hosts[1 - dead]
    left.until(lambda: steps(left) > 40)
    network.cut()
    lost.power_off()
    assert left.wait() == 124
    assert [(i["kind"], hosts(i)) for i in left.incidents()] == [("node_lost", [lost.name])]
    past, _ = left.history()
    assert (past["outcome"], past["bad_nodes"]) == ("hung", [lost.name])


@pytest.mark.parametrize("dead", [0, 1], ids=["head", "other"])
def test_a_node_whose_processes_are_all_killed_is_named_after_the_crash(network, dead):
    start(network.write(WORLD, STEADY), options=[])
    lost, left = network.hosts[dead], network.hosts[1 - dead]
    left.until(lambda: steps(left) > 40)
    processes = lost.running()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in processes:
            os.kill(pid, number)
    assert left.wait() == 1
    assert [(i["kind"], hosts(i)) for i in left.incidents()] == [("node_lost", [lost.name])]


def test_a_coordinator_that_dies_is_found_again_by_the_other_node(network):
    network.write(
        WORLD, STEADY.replace("dist.destroy_process_group()\n", ""), TRAINING[len(WORLD) :]
    )
    network.beta.env["HANG"] = "1"
    alpha, beta = start(network, options=QUICK)
    beta.until(lambda: steps(beta) > 20)
    first = alpha.helper("coordinator.server")
    os.kill(first, signal.SIGKILL)
    until(lambda: first not in alpha.processes())
    (network.folder / "stop").touch()
    assert summary(alpha.verdict()) == ("lagging_rank", "train", [(1, beta.line())])


def test_a_node_that_is_suspended_is_blamed_and_does_not_stop_the_clock(network):
    alpha, beta = start_without_torchrun(network.write(WORLD, STEADY), options=QUICK)
    beta.until(lambda: steps(beta) > 20)
    for pid, command in beta.running().items():
        if "import hangwatch." not in command:
            os.kill(pid, signal.SIGSTOP)
    incident = alpha.verdict()
    assert (incident["kind"], hosts(incident)) == ("lagging_rank", ["beta"])
