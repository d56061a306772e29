"""Several nodes on one machine: hosts in namespaces of their own, and a real Slurm."""

import contextlib
import os
import re
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from jobs import WAIT_LIMIT_S, Job, needs, skip_or_fail, until

# Reserved for documentation, and only ever seen inside the namespaces.
ADDRESSES = {"alpha": ("192.0.2.1", "2001:db8::1"), "beta": ("192.0.2.2", "2001:db8::2")}
_SSH = """\
import socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [f"{sys.argv[2]}\\0{' '.join(sys.argv[3:])}".encode()], [1, 2])
sys.exit(server.recv(1)[0])
"""


class Host(Job):
    """A job on a host with its own network, name, processes, /dev/shm and monotonic clock.

    The disk is shared with the test and the other host.
    """

    def __init__(self, folder, name):
        super().__init__(folder / name)
        self.folder.mkdir()
        self.name = name
        self.env |= {"HOME": str(folder / "home"), "GLOO_SOCKET_IFNAME": "eth0"}
        self.env["XDG_STATE_HOME"] = f"{folder}-state"
        self.holder = None

    def boot(self, hosts_file, clock_s):
        """Create the host's namespaces, with its monotonic clock ahead by `clock_s`."""
        script = (
            f"hostname {self.name} && mount -t tmpfs shm /dev/shm && "
            f"mount --bind {hosts_file} /etc/hosts && ip link set lo up && echo up && "
            "exec env --ignore-signal=CHLD sleep infinity"
        )
        own = ["--net", "--uts", "--pid", "--mount-proc", "--time", f"--monotonic={clock_s}"]
        self.holder = subprocess.Popen(
            ["unshare", *own, "--kill-child", "sh", "-c", script], stdout=subprocess.PIPE
        )
        if not self.holder.stdout.readline():
            skip_or_fail("the right to make namespaces")
        pid = self.holder.pid
        self.init = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        self.enter = ["nsenter", f"--target={self.init}", "-n", "-u", "-m", "-p", "-T"]
        self.enter += ["env", f"--chdir={self.folder}"]

    def run(self, *command):
        return subprocess.run([*self.enter, *command], check=True, capture_output=True, text=True)

    def running(self):
        """Return the command line of each process on the host by its pid, except for its init."""
        own = os.readlink(f"/proc/{self.init}/ns/pid")
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if os.readlink(entry / "ns/pid") == own and int(entry.name) != self.init:
                    found[int(entry.name)] = (entry / "cmdline").read_text()
            except OSError:
                continue
        return found

    def assert_left_nothing(self):
        until(lambda: not self.running(), f"an end to all on {self.name}", 30)
        assert self.run("ls", "-A", "/dev/shm").stdout == ""

    def power_off(self):
        if self.holder is not None and self.holder.poll() is None:
            os.kill(self.holder.pid, signal.SIGKILL)
            self.holder.communicate()


class Network:
    """The hosts `alpha` and `beta`, joined by a virtual cable that a test can cut."""

    def __init__(self, folder):
        self.folder = folder
        self.hosts = self.alpha, self.beta = [Host(folder, name) for name in ADDRESSES]

    def up(self):
        needs("unshare", "nsenter", "ip", root=True)
        self.name_hosts(0)
        for index, host in enumerate(self.hosts):
            host.boot(self.folder / "hosts", index * 10**6)
        ends = [["name", "eth0", "netns", str(host.init)] for host in self.hosts]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        for host in self.hosts:
            host.run("ip", "address", "add", f"{ADDRESSES[host.name][0]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")

    def name_hosts(self, family):
        """Write the hosts file, with IPv4 addresses for family 0 and IPv6 for family 1."""
        lines = [f"{ADDRESSES[name][family]} {name}\n" for name in ADDRESSES]
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def use_ipv6(self):
        self.name_hosts(1)
        for host in self.hosts:
            host.run("ip", "address", "flush", "dev", "eth0")
            host.run(
                "ip", "address", "add", f"{ADDRESSES[host.name][1]}/64", "dev", "eth0", "nodad"
            )
            del host.env["GLOO_SOCKET_IFNAME"]

    def write(self, *parts, name="train.py"):
        for host in self.hosts:
            host.write(*parts, name=name)
        return self

    def cut(self):
        """Drop all packets between the hosts silently, so that neither side gets an error."""
        for host, other in zip(self.hosts, reversed(self.hosts), strict=True):
            address = ADDRESSES[other.name][0]
            host.run(
                "ip", "neigh", "replace", address, "lladdr", "02:00:00:00:00:09", "dev", "eth0"
            )

    def heal(self):
        for host, other in zip(self.hosts, reversed(self.hosts), strict=True):
            host.run("ip", "neigh", "del", ADDRESSES[other.name][0], "dev", "eth0")

    def block_ports(self, ports, blocked=True):
        """Drop or allow the TCP packets that beta sends to a range of ports."""
        change = "add" if blocked else "del"
        self.beta.run("ip", "rule", change, "ipproto", "tcp", "dport", ports, "blackhole")

    @contextlib.contextmanager
    def remote_shell(self):
        """Yield a program that acts as `ssh HOST COMMAND` does: the command outlives its caller."""
        path = self.folder / "login"
        path.write_text(f"#!{sys.executable} -IS\n{_SSH}")
        path.chmod(0o755)
        kept = ("PATH", "HOME", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "DS_ACCELERATOR")
        login = [f"{name}={self.alpha.env[name]}" for name in kept]
        by_name = {host.name: host for host in self.hosts}

        # A server, since no process can enter a PID namespace beside its own.
        class Login(socketserver.BaseRequestHandler):
            def handle(self):
                words, streams, *_ = socket.recv_fds(self.request, 2**20, 2)
                name, command = words.decode().split("\0")
                argv = [*by_name[name].enter, "env", "-i", *login, "bash", "-c", command]
                shell = subprocess.Popen(argv, stdout=streams[0], stderr=streams[1])
                for stream in streams:
                    os.close(stream)
                with contextlib.suppress(OSError):
                    self.request.send(bytes([shell.wait() % 256]))

        with tempfile.TemporaryDirectory(dir="/tmp") as short:
            server = socketserver.ThreadingUnixStreamServer(f"{short}/socket", Login)
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"{path} {short}/socket"
            finally:
                server.shutdown()
                server.server_close()

    def down(self):
        for host in self.hosts:
            host.power_off()
            host.end()


class Slurm:
    """A private Slurm cluster with the nodes n1, n2 and n3.

    A batch job's output goes to the files of `job`, so the test reads it in the usual way.
    """

    script = Path(__file__).with_name("slurm-cluster")

    def __init__(self, job):
        self.job = job
        self.state = None

    def up(self, conf=""):
        """Start the cluster. `conf` holds further lines for its slurm.conf."""
        needs("slurmctld", "slurmd", "munged", "sbatch")
        self.state = tempfile.mkdtemp(prefix="slurm-", dir="/tmp")  # short, for its sockets
        worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
        self.port = 28000 + 100 * worker
        self.job.env |= {
            "SLURM_CLUSTER_PORT": str(self.port),
            # Jobs of different clusters meet in /dev/shm, and are found there by their id.
            "SLURM_CLUSTER_CONF": f"FirstJobId={1000 * (worker + 1)}\n{conf}",
            "SLURM_CONF": f"{self.state}/slurm.conf",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.port + 60),
        }
        self.run("env", "-u", "TEST_JOB", self.script, "up", self.state)  # no part of the job

    def run(self, *command, check=True, **options):
        done = subprocess.run(
            command,
            cwd=self.job.folder,
            env=self.job.env,
            capture_output=True,
            text=True,
            timeout=WAIT_LIMIT_S,
            **options,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def submit(self, *args, options=(), **run_options):
        """Run `hangwatch OPTIONS sbatch ARGS`, and remember the job's id."""
        log = ["--output=stdout", "--error=stderr", "--open-mode=append"]
        for name in ("stdout", "stderr"):
            (self.job.folder / name).touch()
        command = ["hangwatch", "--out=out", *options, "sbatch", "--parsable", *log, *args]
        self.id = str(int(self.run(*command, **run_options).stdout))
        return self

    def field(self, name):
        """Return a field of `scontrol show job` for the submitted job."""
        shown = self.run("scontrol", "show", "job", self.id).stdout
        return re.search(rf" {name}=(.*?)(?: \w+=|$)", shown, re.MULTILINE)[1].strip()

    def wait(self):
        """Wait until the submitted job has left the queue, and return its exit status."""
        until(
            lambda: not self.run("squeue", "-h", "-j", self.id).stdout, "the job's end", pause_s=0.5
        )
        return int(self.field("ExitCode").partition(":")[0])

    def verdicts(self):
        return until(self.job.incidents, "a verdict")

    def printed(self, text):
        until(lambda: text in self.job.stdout, repr(text))

    def assert_healthy(self):
        assert (self.wait(), self.job.incidents(), self.job.said) == (0, [], []), self.job.stderr

    def down(self):
        if self.state is not None:
            self.run(self.script, "down", self.state)
            shutil.rmtree(self.state)
            for pid in self.job.processes() if self.job.process is None else ():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)  # Without cgroups, Slurm loses sight of orphans.
            if self.job.process is None and (self.job.folder / "stderr").exists():
                print(self.job.stderr)
