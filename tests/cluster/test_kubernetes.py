"""The manifests in launcher/kubernetes, on a real API server and in pods played by namespaces."""

import contextlib
import json
import os
import signal
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest
import yaml
from clusters import ADDRESSES
from commands import status_when
from jobs import BIN, ROOT, TRAINING, free_port, needs, until

MANIFESTS = ROOT / "launcher/kubernetes"
SERVICE, JOB = yaml.safe_load_all((MANIFESTS / "job.yaml").read_text())
RUNTIME, TRAIN_JOB = yaml.safe_load_all((MANIFESTS / "trainjob.yaml").read_text())
# As the kubelet does, this mounts a file into a /dev of the container's own. Then the command takes
# the place of the first process.
CONTAINER = """\
mkdir -p dev && mount -t tmpfs dev dev && mkdir dev/shm && : >message &&
for name in null zero urandom; do touch dev/$name && mount --bind /dev/$name dev/$name; done &&
touch dev/termination-log && mount --bind message dev/termination-log &&
mount -t tmpfs shm dev/shm && mount --move dev /dev && exec "$@"
"""


@pytest.fixture
def dry_run(tmp_path):
    """A function that has a real API server validate an object, and returns its complaint."""
    needs("etcd", "kube-apiserver", "openssl")
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    (tmp_path / "tokens").write_text("token,admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "key"], check=True)
    etcd = ["etcd", f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
    server = f"""kube-apiserver --etcd-servers={client} --secure-port={port} --cert-dir=.
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=192.0.2.0/24 --token-auth-file=tokens
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer=test"""
    unverified = ssl.create_default_context()
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=unverified)
    )

    def validate(found):
        group = "api" if found["apiVersion"] == "v1" else "apis"
        path = f"{group}/{found['apiVersion']}/namespaces/default/{found['kind'].lower()}s"
        request = urllib.request.Request(
            f"https://127.0.0.1:{port}/{path}?dryRun=All&fieldValidation=Strict",
            json.dumps(found).encode(),
            {"Authorization": "Bearer token", "Content-Type": "application/json"},
        )
        try:
            opener.open(request).close()
        except urllib.error.HTTPError as error:
            with error:
                return error.read().decode()
        except OSError as error:
            return str(error)
        return None

    with contextlib.ExitStack() as stack:
        for command in ([*etcd, f"--listen-peer-urls={peer}"], server.split()):
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)
        ports = {"ports": [{"port": 1}]}
        trial = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "a"}, "spec": ports}
        until(lambda: validate(trial) is None, "the API server", pause_s=0.5)
        yield validate


def test_the_api_server_accepts_the_jobs(dry_run):
    [replicated] = RUNTIME["spec"]["template"]["spec"]["replicatedJobs"]
    of_runtime = JOB | {"spec": replicated["template"]["spec"]}
    assert [dry_run(found) for found in (SERVICE, JOB, of_runtime)] == [None] * 3
    mistaken = json.loads(json.dumps(JOB).replace('"Never"', '"OnFailure"'))
    assert "podFailurePolicy" in dry_run(mistaken)


def start_pods(network, **variables):
    """Run the Job's container on both hosts, with the manifest's command and variables."""
    [container] = JOB["spec"]["template"]["spec"]["containers"]
    program, *args = container["command"] + container["args"]
    assert [program, *args] == [
        *(trainer := TRAIN_JOB["spec"]["trainer"])["command"],
        *trainer["args"],
    ]
    with open(network.folder / "hosts", "a") as hosts:
        hosts.write(f"{ADDRESSES['alpha'][0]} train-0.train\n")
    for index, pod in enumerate(
        network.write(
            TRAINING.replace("time.sleep", "print('stuck', flush=True), time.sleep")
        ).hosts
    ):
        referred = {"HANGWATCH_SECRET": "from the Secret", "PET_NODE_RANK": str(index)}
        pod.env |= {e["name"]: e.get("value") or referred[e["name"]] for e in container["env"]}
        pod.env |= {"PET_NPROC_PER_NODE": "1", "HOME": "/nonexistent", "HANG": "1", **variables}
        del pod.env["HANGWATCH_TERMINATION_LOG"]
        own = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", CONTAINER, "sh"]
        pod.launch([*own, str(BIN / os.path.basename(program)), *args])


def message(pod):
    return (pod.folder / "message").read_text()


def test_every_pod_of_a_hung_job_ends_with_124_and_the_verdict(network):
    start_pods(network, HANGWATCH_TIMEOUT="3s,startup=2m")
    [rule] = JOB["spec"]["podFailurePolicy"]["rules"]
    for pod in network.hosts:
        assert [pod.wait()] == rule["onExitCodes"]["values"] == [124], pod.stderr
        assert message(pod).startswith("hangwatch: HANG in train, step 3: rank 1 is stuck")
        assert "rank 1 (beta, pid " in message(pod) and f"train.py:{pod.line()}" in message(pod)


def first_process(pod):
    """Return the pid, as the test sees it, of the process that has pid 1 in the container."""
    for pid in pod.processes():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
            if any(line.startswith("NSpid") and line.endswith("\t1\n") for line in status):
                return pid
    raise AssertionError("the container has ended")


def test_a_deleted_job_leaves_where_its_ranks_stood(network):
    start_pods(network)
    head = network.alpha
    network.beta.printed("stuck")
    head.enter = ["nsenter", f"--target={first_process(head)}", "--all"]  # as `kubectl exec` does
    status_when(head, lambda status: status["worlds"][0]["stall_s"] > 2, name="1")
    for pod in network.hosts:
        os.kill(first_process(pod), signal.SIGTERM)
    assert [pod.wait() for pod in network.hosts] == [1, 1]  # torchrun's own answer
    assert message(head).startswith("hangwatch: the job was told to stop. Where its ranks stood")
    assert "alpha" in message(head) and "beta" in message(head)
    assert list(head.folder.glob("hangwatch-logs/*/standing-0001.txt"))
    assert not list(head.folder.glob("hangwatch-logs/*/incident*"))
