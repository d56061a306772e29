"""Faults of a host, each in a mount namespace of the job's own. The cgroups are stand-ins."""

import json
import os
import signal
import sys

from jobs import KILL, ROOT, WORLD, blamed, forked, give_mounts, skip_or_fail, summary

READS = """\
import os, hangwatch
print(os.getpid(), flush=True)
os.system("mount --bind link out")  # Any earlier, hangwatch would refuse it for being read-only.
hangwatch.step()
with open("link/stall.bin", "rb") as file:
    file.read()  # here
"""


def test_a_stalled_mount_is_named_though_the_script_and_the_reports_lie_on_it(job):
    if not os.path.exists("/dev/fuse"):
        skip_or_fail("/dev/fuse")
    job.write(READS).write(READS, name="files/train.py").write("data", name="files/stall.bin")
    mount = job.folder / "the data"
    mount.mkdir()
    (job.folder / "out").mkdir()
    (job.folder / "link").symlink_to(mount)
    give_mounts(
        job, f'{sys.executable} {ROOT}/tests/support/stalling_fuse.py files "{mount}" asked'
    )
    job.env["TMPDIR"] = str(job.folder)
    # Not even SIGKILL ends the rank, which must not keep the wrapper from exiting or requeueing.
    assert job.start(["python", "link/train.py"], KILL).wait() == 124
    [copy] = job.folder.glob("hangwatch-logs-*/incident-0001.json")
    incident = json.loads(copy.read_text())
    assert "/out does not answer, so a copy" in job.stderr and "HANG in train" in job.stderr
    assert f"the FUSE (mirror) mount {mount} does not answer rank 0; " in incident["headline"]
    assert summary(incident) == ("all_stalled", "train", [(0, job.line())])
    assert incident["bad_nodes"] == []
    # Only the rank and the coordinator have touched the mount.
    assert len({*(job.folder / "asked").read_text().split(), job.stdout.strip()}) == 2


KILLED = """\
import os, pathlib, signal, hangwatch
hangwatch.step()
with hangwatch.phase("train", timeout=999):
    # The probe has read the counter once this pipe has been opened at its other end.
    with open("/sys/fs/cgroup/memory.current", "w") as pipe:
        os.unlink(pipe.name)
        pipe.write(str(2**31 - 2**27))
    pathlib.Path("/sys/fs/cgroup/memory.events").write_text("oom 4\\noom_kill 4\\n")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_for_lack_of_memory_is_told_with_the_limit_and_the_ranks_memory(job):
    give_mounts(
        job,
        "mount -t tmpfs cgroup /sys/fs/cgroup",
        "echo 2147483648 > /sys/fs/cgroup/memory.max",
        "mkfifo /sys/fs/cgroup/memory.current",
        r"printf 'oom 3\noom_kill 3\n' > /sys/fs/cgroup/memory.events",
    )
    assert job.write(KILLED).start().wait() == -signal.SIGKILL
    [incident] = job.incidents()
    assert "the out-of-memory killer ended rank 0 (the limit is 2 GiB); " in incident["headline"]
    assert (incident["kind"], incident["bad_nodes"]) == ("rank_exited", [])
    assert "without children: rank 0 " in incident["evidence"][-2]
    assert "Then 1.9 GiB of the limit" in incident["evidence"][-1]
    assert "the out-of-memory killer ended" in (job.folder / "out/incident-0001.html").read_text()


LARGE_BATCH = """\
class Data(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return torch.empty(2**25 if index == 3 else 4)
loader = torch.utils.data.DataLoader(Data(), None, sampler=range(9), num_workers=1)
with hangwatch.phase("train", timeout=999):
    batches = iter(loader)
    next(batches), next(batches), next(batches), train(1)
next(batches)  # here
"""


def test_a_loader_that_hangs_for_lack_of_shared_memory(job):
    give_mounts(job, "mount -t tmpfs -o size=64m shm /dev/shm")
    assert job.write(WORLD, LARGE_BATCH).start(forked(1), KILL).wait() == 124
    [incident] = job.incidents()
    assert "/dev/shm is probably too small" in incident["headline"]
    assert (blamed(incident), incident["bad_nodes"]) == ([(0, job.line())], [])
