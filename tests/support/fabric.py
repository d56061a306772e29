"""Three hosts on two switched networks, and the faults that their links can have.

Host names resolve to the management network, `eth0`, which hangwatch and torch's store use. The
ranks send their data over `eth1`, unless a test gives them another GLOO_SOCKET_IFNAME.
"""

import contextlib
import subprocess
import sys

from clusters import Host
from jobs import needs

NAMES = ("alpha", "beta", "gamma")
# Reserved for documentation, and only ever seen inside the namespaces.
NETWORKS = {"eth0": "192.0.2.", "eth1": "198.51.100."}
_NEIGHBOUR_PORTS = ("7001", "7002")
_NEIGHBOUR = """\
import contextlib, socket, sys, threading, time
role, address, *ports = sys.argv[1:]
def receive(server):
    with contextlib.suppress(OSError), server.accept()[0] as link:
        while link.recv(2**20):
            pass
def send(link):
    with contextlib.suppress(OSError):
        while True:
            link.sendall(bytes(2**19))
            time.sleep(0.02)
make = socket.create_server if role == "receive" else socket.create_connection
for port in ports:
    threading.Thread(target=globals()[role], args=[make((address, int(port)))], daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
"""


class Fabric:
    """The hosts `alpha`, `beta` and `gamma`. Each fault is a context manager, and heals on exit."""

    def __init__(self, folder):
        self.folder = folder
        self.hosts = self.alpha, self.beta, self.gamma = [Host(folder, name) for name in NAMES]
        self.switch = Host(folder, "switch")

    def address(self, host, interface="eth1"):
        return f"{NETWORKS[interface]}{self.hosts.index(host) + 1}"

    def up(self):
        needs("unshare", "nsenter", "ip", "tc", "nft", root=True)
        names = "".join(f"{self.address(host, 'eth0')} {host.name}\n" for host in self.hosts)
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
        for index, host in enumerate((*self.hosts, self.switch)):
            host.boot(self.folder / "hosts", index * 10**6)
        for interface in NETWORKS:
            _shell(self.switch, f"ip link add name {interface} up type bridge")
            for host in self.hosts:
                port = f"{host.name}-{interface}"
                ends = f"name {interface} netns {host.init} type veth peer name {port}"
                subprocess.run(f"ip link add {ends} netns {self.switch.init}".split(), check=True)
                _shell(self.switch, f"ip link set {port} up master {interface}")
                address = f"{self.address(host, interface)}/24 dev {interface}"
                _shell(host, f"ip address add {address} && ip link set {interface} up")
        for rank, host in enumerate(self.hosts):
            host.env |= {"RANK": str(rank), "WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "eth1"}
            host.env |= {"MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}

    def start(self, *parts, options):
        """Run a script as one rank on each host."""
        for host in self.hosts:
            host.write(*parts).start(options=options)
        return self.hosts

    def link_down(self, host, interfaces=("eth1",)):
        """Turn off the host's ports on the switch, which is like pulling its cables."""
        command = " && ".join(f"ip link set {host.name}-{name} {{0}}" for name in interfaces)
        return _fault(self.switch, command.format("down"), command.format("up"))

    def dropping(self, host, hook="input", match="", interface="eth1"):
        """Drop the packets that enter the host, or with the hook "output" those that leave it."""
        side = "iifname" if hook == "input" else "oifname"
        rule = f"type filter hook {hook} priority 0; {side} {interface} {match} drop;"
        table = "table ip fault"
        return _fault(host, f"nft '{table} {{ chain c {{ {rule} }}; }}'", f"nft delete {table}")

    def slow(self, host, rate, inbound=False, interface="eth1"):
        """Limit the rate at which the host sends, or at which the switch sends to it."""
        where, device = (self.switch, f"{host.name}-{interface}") if inbound else (host, interface)
        limit = f"tc qdisc add dev {device} root tbf rate {rate} burst 32kb latency 400ms"
        return _fault(where, limit, f"tc qdisc del dev {device} root")

    @contextlib.contextmanager
    def neighbours(self):
        """Run other users' transfers from alpha to beta: one flows, and one loses every packet."""
        flowing, lost = _NEIGHBOUR_PORTS
        ends = (self.beta, "receive"), (self.alpha, "send")
        processes = []
        for host, role in ends:
            command = [*host.enter, sys.executable, "-c", _NEIGHBOUR, role, self.address(self.beta)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processes.append(subprocess.Popen([*command, flowing, lost], **pipes))
            assert processes[-1].stdout.readline()
        with self.dropping(self.beta, match=f"tcp dport {lost}"):
            yield
        for process in processes:
            process.communicate()

    def down(self):
        for host in (*self.hosts, self.switch):
            host.power_off()
            host.end()


def _shell(host, command):
    host.run("sh", "-c", command)


@contextlib.contextmanager
def _fault(host, cause, cure):
    _shell(host, cause)
    yield
    _shell(host, cure)
