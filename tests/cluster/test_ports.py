"""A real job on two nodes whose RDMA ports are stand-ins, one of which goes down."""

from jobs import KILL, WORLD, hosts, until
from launchers import static
from rdma_tree import DOWN, RdmaTree

# When told to, each rank sends its calls into a void, as over a link that has gone.
CUT_OFF = """\
import socket, psutil
adapter = open("uverbs0", "w")
dist.all_reduce(torch.ones(4))
open("running", "w").close()
with hangwatch.phase("train", timeout=999):
    while not os.path.exists("cut"):
        time.sleep(0.05)
void = socket.socketpair()
for one in psutil.Process().net_connections("tcp"):
    if one.status == "ESTABLISHED":
        os.dup(one.fd), os.dup2(void[0].fileno(), one.fd)
hangwatch.step()
dist.all_reduce(torch.ones(4))
"""


def test_the_port_that_went_down_is_named_among_old_errors_and_a_neighbours_flap(network):
    network.write(WORLD, CUT_OFF)
    trees = [RdmaTree(host.folder / "class") for host in network.hosts]
    for index, (host, tree) in enumerate(zip(network.hosts, trees, strict=True)):
        tree.add_usual()
        host.run("mount", "--bind", tree.root, "/sys/class")
        host.start(static(index, ranks=1), KILL)
    until(lambda: all((host.folder / "running").exists() for host in network.hosts), "the ranks")
    for tree in trees:
        tree.add_to("mlx5_0", port_xmit_data=10**9, local_ack_timeout_err=56)
    trees[0].add_to("mlx5_bond_0", port_xmit_data=10**9, carrier_changes=2)
    trees[1].set("mlx5_0", **DOWN)
    for host in network.hosts:
        (host.folder / "cut").touch()
    incident = network.alpha.verdict()
    assert incident["headline"].startswith("RDMA port mlx5_0:1 of beta went down")
    assert (incident["kind"], hosts(incident)) == ("communication_stall", ["beta"])
    assert incident["bad_nodes"] == ["beta"]
    said = "\n".join(incident["evidence"])
    assert "mlx5_bond_0:1 of alpha went down and came back" in said
    assert not any(f"mlx5_{number}" in said for number in range(1, 10))
