"""`hangwatch doctor --node`, on stand-ins for the NVIDIA driver and for sysfs."""

import json
import os
import sys

import pytest
from commands import hangwatch
from jobs import ROOT, needs, skip_or_fail
from rdma_tree import DOWN, RdmaTree


@pytest.fixture
def tree(job, driver):
    needs("unshare", "mount")
    made = RdmaTree(job.folder / "class")
    made.add_usual()
    job.enter = made.enter
    job.env |= {"LD_LIBRARY_PATH": str(driver), "FAKE_NVML": str(job.folder / "trouble")}
    job.env["FAKE_NVML_GPUS"] = "8"
    return made


def check(job, trouble, wait="60"):
    """Return the status, and the level and text of each result by the name of its check."""
    job.write(trouble, name="trouble")
    done = hangwatch(job, "doctor", "--node", "--json", "--wait", wait)
    said, found = json.loads(done.stdout), {}
    for one in said["checks"]:
        found.setdefault(one["name"], []).append(f"{one['level']} {one['text']}")
    assert (said["usable"], done.stderr) == (done.returncode == 0, "")
    return done.returncode, found


def test_old_errors_and_uncabled_ports_leave_a_node_usable(job, tree):
    done = hangwatch(job, "doctor", "--node", "--wait=60")
    rows = [line.split(maxsplit=2) for line in done.stdout.splitlines()]
    assert (done.returncode, rows[0]) == (0, ["ok", "GPUs", "8 GPUs without a fault"])
    assert rows[1][:2] == ["ok", "RDMA"] and rows[1][2].startswith("9 ports active; 2 down")
    assert {row[1] for row in rows[2:]} == {"network", "memory", "pressure", "space", "mounts"}


def test_what_only_limits_a_node_is_said_and_does_not_fail_it(job, tree):
    tree.set("mlx5_1", rate="100 Gb/sec (1X NDR)")
    tree.set("mlx5_2", state="2: INIT")
    tree.set("mlx5_3", state="nonsense")
    status, found = check(job, "pending width=8 links=17 action=4")
    assert status == 0
    assert [line.split()[:4] for line in found["GPUs"]] == [
        ["limited", "GPU", "1", word] for word in ("awaits", "lacks", "has")
    ]
    assert found["RDMA"][:3] == [
        "limited port mlx5_1:1 runs at 100 Gb/s, and others at 400",
        "limited port mlx5_2:1 has a link but is INIT; see whether a subnet manager runs",
        "unknown port mlx5_3:1 has a state that cannot be read",
    ]


def test_each_fault_that_makes_a_node_unusable_is_named(job, tree):
    tree.set("mlx5_1", **DOWN)
    job.env["NCCL_IB_HCA"] = "=mlx5_0,mlx5_1"
    fill = 'mount -t tmpfs -o size=64k full /dev/shm; cat /dev/zero >/dev/shm/old 2>&-; exec "$@"'
    job.enter = [*job.enter, "sh", "-c", fill, "sh"]
    status, found = check(job, "action=7 unmappable hot")
    [gpu] = found["GPUs"]
    assert status == 1 and gpu.startswith("broken GPU 1 needs a reboot")
    assert "failed to remap" in gpu and "half speed for heat" in gpu
    assert found["RDMA"][0].startswith("broken port mlx5_1:1 is DOWN, but NCCL_IB_HCA names it")
    assert "broken /dev/shm is full; remove what was left there" in found["space"]


def test_a_mount_on_which_another_process_sleeps_is_named_and_not_touched(job):
    needs("unshare", root=True)
    if not os.path.exists("/dev/fuse"):
        skip_or_fail("/dev/fuse")
    job.write("data", name="files/stall.bin")
    (job.folder / "data").mkdir()
    script = (
        f"{sys.executable} {ROOT}/tests/support/stalling_fuse.py files data asked; "
        'cat data/stall.bin >/dev/null 2>&1 & until [ -s asked ]; do sleep 0.1; done; exec "$@"'
    )
    job.enter = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh"]
    status, found = check(job, "")
    said = f"limited a process waits for {job.folder}/data (fuse.mirror)"
    assert (status, found["mounts"]) == (0, [said])
    assert len(set((job.folder / "asked").read_text().split())) == 1


@pytest.mark.parametrize(
    ("trouble", "wait", "status", "said"),
    [
        ("blocks", "6", 1, "broken GPU 1 leaves a call to the driver hanging"),
        ("starting", "1", 0, "unknown NVML does not answer in 1 s"),
    ],
)
def test_a_driver_that_hangs_fails_a_node_and_one_that_starts_slowly_does_not(
    job, tree, trouble, wait, status, said
):
    found = check(job, trouble, wait)
    assert found[0] == status and found[1]["GPUs"][0].startswith(said)


@pytest.mark.parametrize(
    "args", [("--wait=5",), ("--node", "--python=x"), ("--node", "--wait=nan")]
)
def test_options_that_do_not_fit_are_refused(job, args):
    done = hangwatch(job, "doctor", *args)
    assert (done.returncode, done.stdout) == (125, "") and "--" in done.stderr
