"""The probes of a host, on stand-ins for the cgroups of both versions and for /proc."""

import os
from types import SimpleNamespace

import pytest

from hangwatch.model import Unavailable
from hangwatch.model.host import CoreWaits, LowSpace, Pressure, Throttling
from hangwatch.probes import cgroups, cores, mount_waits, procfs, space
from hangwatch.probes.base import ProbeTarget
from hangwatch.probes.changes import ChangeLog
from hangwatch.probes.cores import CoreProbe
from hangwatch.probes.memory import MemoryProbe, PressureProbe
from hangwatch.probes.mounts import MountTable
from hangwatch.probes.space import SpaceProbe

GIB = 2**30
PID = os.getpid()
TARGETS = [ProbeTarget(3, PID, {})]
JOB = "slurm/job_7"
TASK = f"{JOB}/step_0/task_3"
CGROUP = {2: f"0::/{TASK}\n", 1: f"5:cpu,cpuacct:/{TASK}\n4:memory:/{TASK}\n0::/\n"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A node with a clock. `own` replaces files of /proc/PID, and `write` makes any other file."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))

    node, read = SimpleNamespace(own={}, write=write, folder=tmp_path, now=100.0), procfs.read
    monkeypatch.setattr(procfs, "read", lambda pid, name: node.own.get(name) or read(pid, name))
    monkeypatch.setattr(cgroups, "ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "PROC", tmp_path / "proc")
    for module in (cores, space):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: node.now))
    return node


def started(kind):
    probe = kind("n1")
    probe.start()
    probe.poll(TARGETS)
    return probe


def count_kills(host, version, folder, kills):
    if version == 2:
        host.write(f"cgroup/{folder}/memory.events", f"low 0\nmax 9\noom 1\noom_kill {kills}\n")
    else:
        text = f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n"
        host.write(f"cgroup/memory/{folder}/memory.oom_control", text)


def with_memory(host, version):
    """Give the job a limit, which Slurm sets above the task's own folder, and some old kills."""
    host.own["cgroup"] = CGROUP[version]
    host.own["statm"] = f"9 {3 * GIB // os.sysconf('SC_PAGE_SIZE')} 0"
    files = {
        2: {
            f"{JOB}/memory.max": 4 * GIB,
            f"{JOB}/memory.current": GIB,
            f"{TASK}/memory.max": "max",
        },
        1: {
            f"memory/{JOB}/memory.limit_in_bytes": 4 * GIB,
            f"memory/{JOB}/memory.usage_in_bytes": GIB,
            f"memory/{TASK}/memory.limit_in_bytes": 9223372036854771712,
        },
    }
    for name, text in files[version].items():
        host.write(f"cgroup/{name}", text)
    for folder in (TASK, JOB, "slurm"):
        count_kills(host, version, folder, 2)
    host.write("proc/vmstat", "pgfault 5\noom_kill 6\n")
    return started(MemoryProbe)


@pytest.mark.parametrize("version", [1, 2])
def test_only_a_new_kill_in_the_job_counts_and_comes_with_the_memory_before_it(host, version):
    probe = with_memory(host, version)
    count_kills(host, version, "slurm", 3)
    host.write("proc/vmstat", "oom_kill 7\n")
    assert probe.collect(TARGETS, 1) == []

    count_kills(host, version, TASK, 3)
    host.own |= {"statm": "0 0 0", "cgroup": "0::/gone\n"}
    [kill] = probe.collect(TARGETS, 1)
    assert (kill.kills, kill.in_job, kill.limit, kill.used) == (1, True, 4 * GIB, GIB)
    assert kill.resident == ((3, 3 * GIB),)
    assert probe.collect(TARGETS, 1)[0].kills == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_kill_is_still_seen_when_the_tasks_cgroup_has_gone(host, version):
    probe = with_memory(host, version)
    for file in (host.folder / "cgroup").glob(f"**/{TASK}/*"):
        file.unlink()
    assert probe.collect(TARGETS, 1) == []
    count_kills(host, version, JOB, 3)
    host.write("proc/vmstat", "oom_kill 7\n")
    [kill] = probe.collect(TARGETS, 1)
    assert (kill.kills, kill.in_job, kill.limit) == (1, False, 4 * GIB)


@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_that_is_near_is_told_ahead_unless_cached_files_fill_it(host, version):
    probe = with_memory(host, version)
    folder, used, total = (
        (f"cgroup/{JOB}", "memory.current", "")
        if version == 2
        else (f"cgroup/memory/{JOB}", "memory.usage_in_bytes", "active_file 0\ntotal_")
    )
    host.write(f"{folder}/{used}", 4 * GIB)
    for cached, expected in ((GIB, []), (8, [4 * GIB - 8]), (GIB, [])):
        host.write(f"{folder}/memory.stat", f"{total}active_file {cached}\n")
        assert probe.collect(TARGETS, 1) == []
        assert [near.used for near in probe.ahead[1]] == expected


def test_a_container_sees_its_cgroup_as_the_root(host):
    host.own["cgroup"] = "4:memory:/docker/0123abcd\n"
    count_kills(host, 1, ".", 0)
    probe = started(MemoryProbe)
    count_kills(host, 1, ".", 1)
    [kill] = probe.collect(TARGETS, 1)
    assert (kill.in_job, kill.limit) == (True, None)


@pytest.mark.parametrize("kind", [MemoryProbe, PressureProbe])
def test_what_cannot_be_read_is_unknown(host, kind):
    host.write("proc/vmstat", "oom_kill N/A\n")
    host.write("proc/pressure/memory", "\0garbage")
    assert isinstance(started(kind).collect(TARGETS, 1), Unavailable)


def test_only_pressure_that_has_risen_is_sent(host):
    def press(name, percent):
        host.write(
            name, f"some avg10={percent:.2f} avg60=0.00 avg300=0.00 total=5\nfull avg10=0.00"
        )

    host.own["cgroup"] = CGROUP[2]
    press("proc/pressure/memory", 0)
    press("proc/pressure/io", 30)
    probe = started(PressureProbe)
    assert probe.collect(TARGETS, 1) == []
    press(f"cgroup/{TASK}/memory.pressure", 60)
    assert probe.collect(TARGETS, 1) == [Pressure(host="n1", resource="memory", share=0.6)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_quota_is_sent_once_it_bites(host, version):
    def throttle(seconds):
        folder, line = {
            2: (JOB, f"throttled_usec {seconds * 10**6}"),
            1: (f"cpu/{JOB}", f"throttled_time {seconds * 10**9}"),
        }[version]
        host.write(f"cgroup/{folder}/cpu.stat", f"nr_periods 90\nnr_throttled 9\n{line}\n")

    host.own |= {"cgroup": CGROUP[version], "schedstat": "1 1 1"}
    host.write(f"cgroup/{JOB}/cpu.max", "150000 100000\n")
    host.write(f"cgroup/cpu/{JOB}/cpu.cfs_quota_us", 150000)
    host.write(f"cgroup/cpu/{JOB}/cpu.cfs_period_us", 100000)
    throttle(500)
    probe = started(CoreProbe)
    host.now += 20
    assert probe.collect(TARGETS, 1) == []
    host.now += 4
    throttle(503)
    assert probe.collect(TARGETS, 1) == [
        Throttling(host="n1", ranks=(3,), quota_cores=1.5, share=0.75, earlier_share=0.0)
    ]


def test_waits_for_a_core_are_sent_only_if_they_are_long(host):
    host.own["schedstat"] = f"{10**9} {90 * 10**9} 7"
    probe = started(CoreProbe)
    host.now += 10
    host.own["schedstat"] = f"{9 * 10**9} {90 * 10**9} 7"
    assert probe.collect(TARGETS, 1) == []
    host.now += 4
    host.own["schedstat"] = f"{10 * 10**9} {93 * 10**9} 7"
    [found] = probe.collect(TARGETS, 1)
    assert isinstance(found, CoreWaits)
    assert [(load.rank, load.running, load.waiting) for load in found.loads] == [(3, 0.25, 0.75)]
    host.now += 4  # A wait that is over, as during the imports, explains nothing.
    assert probe.collect(TARGETS, 1) == []


def mount(host, *mounts):
    rows = (("/", "ext4"), *mounts)
    host.own["mountinfo"] = "".join(
        f"{n} 1 0:{n} / {point} rw,relatime shared:1 - {kind} source rw\n"
        for n, (point, kind) in enumerate(rows, 20)
    )


def test_a_disk_that_fills_is_remembered_and_no_remote_mount_is_asked(host, monkeypatch):
    local = [("/dev/shm", "tmpfs"), ("/scratch", "xfs"), ("/always-full", "xfs")]
    mount(host, *local, ("/data", "nfs4"), ("/data/local", "ext4"), ("/s3", "fuse.s3fs"))
    free = {"/": 900, "/dev/shm": 1900, "/scratch": 900, "/always-full": 0}

    def statvfs(point):
        return SimpleNamespace(f_blocks=2048, f_frsize=2**20, f_bavail=free[point], f_files=0)

    monkeypatch.setattr(os, "statvfs", statvfs)
    probe = started(SpaceProbe)
    assert probe.collect(TARGETS, 1) == []
    free["/dev/shm"] = 1
    probe.poll(TARGETS)
    free |= {"/dev/shm": 900, "/scratch": 0}
    host.now += 5
    assert probe.collect(TARGETS, 1) == [
        LowSpace(host="n1", mount="/dev/shm", size=2 * GIB, age_s=5),
        LowSpace(host="n1", mount="/scratch", size=2 * GIB),
    ]


def test_links_are_followed_up_to_a_remote_mount_and_no_further(host):
    remote = host.folder / "my data"
    remote.mkdir()
    (remote / "out").symlink_to("/")
    (host.folder / "link").symlink_to("my data")
    (host.folder / "loop").symlink_to("loop")
    mount(host, (str(remote).replace(" ", r"\040"), "lustre"))
    table = MountTable(PID)
    assert table.holding(f"{host.folder}/link/out/file").point == str(remote)
    assert table.holding(f"{host.folder}/link/../my data2").point == "/"
    assert table.holding(f"{host.folder}/loop/file").point == "/"


@pytest.mark.parametrize(
    ("function", "state", "reads", "expected"),
    [
        ("rpc_wait_bit_killable", "D", True, ("nfs4", "data", False)),
        ("folio_wait_bit_common", "D", True, ("nfs4", "data", False)),
        ("0", "D", True, ("nfs4", "data", False)),
        ("rpc_wait_bit_killable", "D", False, ("nfs4", "data", True)),
        ("ptlrpc_set_wait", "S", False, ("lustre", "lustre", True)),
        ("cxiWaitEventWait", "D", False, ("gpfs", None, False)),
        ("os_acquire_rwlock_write", "D", False, None),
        ("futex_wait", "S", True, None),
        ("fuse_dev_do_read", "S", False, None),
    ],
)
def test_a_sleeping_thread_is_matched_with_its_mount(
    host, monkeypatch, function, state, reads, expected
):
    kinds = {"data": "nfs4", "home": "nfs", "lustre": "lustre", "a": "gpfs", "b": "gpfs"}
    mount(host, *((host.folder / name, kind) for name, kind in kinds.items()))
    host.write("data/shard", "")
    task = f"task/{PID}"
    host.own |= {f"{task}/wchan": function, f"{task}/stat": f"1 (python) {state} 1"}
    host.own[f"{task}/status"] = "voluntary_ctxt_switches:\t7\n"
    monkeypatch.setattr(mount_waits, "_SETTLE_S", 0)
    monkeypatch.setattr(procfs, "thread_ids", lambda pid: [PID] if pid == PID else [])
    with open(host.folder / "data/shard") as file:
        call = ("read", [file.fileno(), 0, 0, 0, 0, 0]) if reads else None
        monkeypatch.setattr(mount_waits.syscalls, "blocked_in", lambda pid, tid: call)
        probe = mount_waits.MountProbe("n1")
        waits = probe.collect(TARGETS, 1)
        found = [(w.file_system, w.mount and os.path.basename(w.mount), w.guessed) for w in waits]
        assert found == ([expected] if expected else [])

        def wake(seconds):
            host.own[f"{task}/status"] = "voluntary_ctxt_switches:\t8\n"

        monkeypatch.setattr(mount_waits, "time", SimpleNamespace(sleep=wake))
        assert probe.collect(TARGETS, 1) == []


def test_a_change_is_dated_even_if_it_has_been_undone():
    now = 0.0
    log = ChangeLog(lambda: now)
    for now, state in [(0.0, "up"), (10.0, "down"), (12.0, "up"), (20.0, "up")]:  # noqa: B007
        log.update({"port": state, "uncabled": "down"})
    assert log.changed() == {"port": (8.0, 10.0)}
