"""Real Ray on the hosts of the `network` fixture, whose namespaces reach nothing else."""

import contextlib
import json
import shutil
import subprocess
import tempfile

from clusters import ADDRESSES
from jobs import WAIT_LIMIT_S, Job

HEAD = f"{ADDRESSES['alpha'][0]}:6379"
SMALL = ("--num-cpus=1", "--object-store-memory=80000000", "--disable-usage-stats")
# A raylet gives its agents only 15 s to choose their ports, which is too little on a busy machine.
_PORTS = (
    "--dashboard-agent-grpc-port=7001",
    "--dashboard-agent-listen-port=7002",
    "--metrics-export-port=7003",
    "--runtime-env-agent-port=7004",
)
# Put before a script. `ray.init` cannot be given those ports, so `start_ray` tries again.
PRELUDE = """\
import asyncio, os, threading, time
import ray
import hangwatch
HERE = os.getcwd()
def released(name):
    return os.path.exists(f"{HERE}/{name}")
def start_ray(tries=4):
    try:
        with hangwatch.phase("startup", timeout=9999):
            ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80_000_000)
    except Exception as error:
        assert tries and "timed out during startup" in str(error), error
        start_ray(tries - 1)
actor = ray.remote(num_cpus=0)
"""


@contextlib.contextmanager
def ray_ready(network):
    """Give the hosts the variables for a Ray that is patient with a busy machine."""
    folder = tempfile.mkdtemp(prefix="ray")  # The path of a socket must be short.
    try:
        for host in network.hosts:
            host.env |= {
                "RAY_TMPDIR": f"{folder}/{host.name}",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_AUTH_MODE": "disabled",
                "RAY_agent_register_timeout_ms": str(1000 * WAIT_LIMIT_S),
                "RAY_health_check_timeout_ms": str(1000 * WAIT_LIMIT_S),
                "RAY_worker_register_timeout_seconds": str(WAIT_LIMIT_S),
                "RAY_memory_monitor_refresh_ms": "0",
            }
        yield network
    finally:
        network.down()
        shutil.rmtree(folder, ignore_errors=True)


def run_on(host, *command):
    """Run a command on a host, with the environment of its job. Return what it prints."""
    with tempfile.TemporaryFile("w+") as output:  # What it leaves running would hold a pipe open.
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        done = subprocess.run(
            [*host.enter, *command], env=host.env, timeout=WAIT_LIMIT_S, **streams
        )
        output.seek(0)
        assert done.returncode == 0, output.read()
        return output.read()


def status(host):
    return json.loads(run_on(host, "hangwatch", "status", "--json", "out"))["jobs"][0]


def start_cluster(network):
    """Start Ray on both hosts. Each has a resource of its own name, by which to place actors."""
    for host, role in zip(
        network.hosts,
        (("--head", "--include-dashboard=false"), (f"--address={HEAD}",)),
        strict=True,
    ):
        own = (f"--node-ip-address={ADDRESSES[host.name][0]}", f'--resources={{"{host.name}": 9}}')
        run_on(host, "python", "-m", "ray.scripts.scripts", "start", *role, *own, *_PORTS, *SMALL)


def another_job(host, name):
    """Return a further job on the host, in a folder of its own."""
    job = Job(host.folder / name)
    job.folder.mkdir()
    job.enter = [*host.enter[:-1], f"--chdir={job.folder}"]
    job.env = host.env | {"TEST_JOB": str(job.folder)}
    return job
