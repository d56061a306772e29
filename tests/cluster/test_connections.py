"""Real faults of the network between three nodes, one after the other in a single job."""

from jobs import hosts, until

# The ranks stand still between rounds, so each fault finds every connection about to be used.
SCRIPT = """\
import itertools, os, time
import torch, torch.distributed as dist
import hangwatch

def wait_for(name):
    with hangwatch.phase("eval", timeout=999):
        print("awaiting", name, flush=True)
        while not os.path.exists(f"../{name}"):
            time.sleep(0.05)

values = torch.zeros(50_000)
wait_for("start")
with hangwatch.phase("startup", timeout=6):
    dist.init_process_group("gloo")
for round in itertools.count():
    with hangwatch.phase("train", timeout=999):
        for _ in range(30):
            dist.all_reduce(values)
            hangwatch.step()
            time.sleep(0.1)
    wait_for(f"round-{round}")
    with hangwatch.phase("train", timeout=6):
        while os.path.exists("hang"):
            time.sleep(0.1)  # here
        dist.all_reduce(values)
"""


def test_each_fault_of_the_network_names_its_node_and_a_neighbours_does_not(fabric):
    alpha, beta, gamma = fabric.start(SCRIPT, options=["--timeout=10m"])

    def verdict(gate, fault, heal=lambda: None):
        """Cause the fault while the ranks are at the gate, and return the incident that follows."""
        for host in fabric.hosts:
            host.printed(f"awaiting {gate}")
        until(lambda: all(one["resolved"] for one in hangs()), "the last incident's end")
        seen = len(hangs())
        with fault:
            (fabric.folder / gate).touch()
            incident = alpha.until(lambda: hangs()[seen:], "a verdict")[0]
        heal()
        return incident

    def hangs():
        return [one for one in alpha.incidents() if one["kind"] not in ("slowdown", "straggler")]

    found = verdict("start", fabric.dropping(gamma))
    assert (found["phase"], found["bad_nodes"]) == ("startup", [])
    assert " cannot connect from eth1 (198.51.100." in found["headline"]
    assert "198.51.100.3" in found["headline"] and "GLOO_SOCKET_IFNAME" in found["advice"][0]

    (beta.folder / "hang").touch()
    found = verdict("round-0", fabric.neighbours(), heal=(beta.folder / "hang").unlink)
    assert (found["kind"], hosts(found), found["bad_nodes"]) == ("lagging_rank", ["beta"], [])
    assert "198.51.100." not in str(found)

    found = verdict("round-1", fabric.dropping(beta))
    assert found["headline"].startswith("connections through eth1 of beta (198.51.100.2) get no")
    assert (found["kind"], found["bad_nodes"]) == ("communication_stall", ["beta"])

    found = verdict("round-2", fabric.slow(gamma, "80kbit"))
    assert (hosts(found), found["bad_nodes"]) == (["gamma"], ["gamma"]), found

    # When both networks fail, the node's interface is known from before.
    found = verdict("round-3", fabric.link_down(gamma, ("eth0", "eth1")))
    assert "eth1 of gamma (198.51.100.3)" in found["headline"]
    assert (found["kind"], found["bad_nodes"]) == ("node_lost", ["gamma"])
