"""When a host's reading leads the verdict, when it is one line, and when it makes a bad node."""

import signal

import pytest
from fake_job import FakeJob
from golden_files import ROOT
from msgspec.structs import replace
from states import channel, dead, reported, snapshot, state

from hangwatch.coordinator.core.effects import Kill
from hangwatch.diagnosis import explain_trend
from hangwatch.model import Ending, Error, Gpu, GpuReading, evidence
from hangwatch.model.host import (
    CoreLoad,
    CoreWaits,
    LowSpace,
    MountWait,
    NearLimit,
    OomKill,
    Pressure,
    Throttling,
)
from hangwatch.model.ports import PortReading
from hangwatch.report import loading, page, render
from hangwatch.transport import wire

CALL = (channel(range(3)), "all_reduce", 5)
SHM = LowSpace(host="n2", mount="/dev/shm", size=2**26)
DISK = LowSpace(host="n2", mount="/scratch", size=2**40)
KILL = OomKill(host="n2", age_s=1.0, kills=1, in_job=True, limit=2**36, resident=((2, 2**35),))
WAIT = MountWait(host="n2", rank=2, pid=102, main=True, file_system="nfs4", mount="/data")
SIGKILL = Ending("signal", 1.0, "train", signal=signal.SIGKILL)


def job(*found, behind=(2,), ending=None):
    """Return a job with one rank on each of three hosts, in which some have not made the call."""
    states = [state(rank, [] if rank in behind else [CALL]) for rank in range(3)]
    for one in states:
        one.beat.host = f"n{one.beat.rank}"
    if ending:
        dead(states[2], ending)
    return snapshot(*states, overdue=True, evidence=found)


def raised(text):
    return Ending("exception", 1.0, "train", 1, error=Error(text))


def roles(found):
    """Return whether each odd reading is a cause, and the bad nodes."""
    incident = render(explain_trend(found), found) if found.trend else reported(found)
    return [reading.cause for reading in incident.odd_readings or ()], incident.bad_nodes


@pytest.mark.parametrize(
    ("reading", "ending", "cause"),
    [
        (KILL, SIGKILL, "on n2, the out-of-memory killer ended rank 2 (the limit is 64 GiB); "),
        (KILL, Ending("unknown", 1.0, "train", 137), "killer ended rank 2"),
        (
            KILL,
            raised("DataLoader worker (pid 9) is killed by signal: Killed."),
            "a child of rank 2",
        ),
        (KILL, raised("ValueError: bad batch"), None),
        (KILL, replace(SIGKILL, signal=signal.SIGSEGV), None),
        (replace(KILL, age_s=600.0), SIGKILL, None),
        (replace(KILL, host="n1"), SIGKILL, None),
        (SHM, replace(SIGKILL, signal=signal.SIGBUS), "/dev/shm is full (its size is 64 MiB); "),
        (replace(SHM, seen_full=False), raised("unable to write to file </torch_1>"), "too small"),
        (SHM, raised("ValueError: bad batch"), None),
        (DISK, raised("OSError: [Errno 28] No space left on device"), "the disk at /scratch is"),
        (DISK, raised("unable to write to file </torch_1>: No space left on device"), None),
    ],
)
def test_memory_and_space_explain_only_a_death_that_fits_and_blame_no_node(reading, ending, cause):
    found = job(reading, ending=ending)
    incident = reported(found)
    assert (incident.kind, incident.proven) == ("rank_exited", True)
    assert roles(found) == ([bool(cause)], [])
    if cause:
        assert cause in incident.headline
    else:
        assert incident.headline == reported(job(ending=ending)).headline
        assert incident.evidence[-1].startswith("Not shown to be the cause: on n")


def test_a_neighbours_kill_and_a_small_shm_are_not_mentioned():
    assert roles(job(replace(KILL, in_job=False), replace(SHM, seen_full=False))) == ([], [])


def test_a_faulty_gpu_does_not_take_the_blame_for_a_kill():
    gpu = GpuReading(2, Gpu("GPU-2", 0, xids=[48]))
    assert roles(job(KILL, gpu, ending=SIGKILL)) == ([True, False], [])


def test_a_mount_that_stalls_on_one_node_makes_it_a_bad_node():
    incident = reported(job(WAIT))
    assert incident.headline.startswith("on n2, the NFS mount /data does not answer rank 2; rank 2")
    assert (incident.kind, incident.bad_nodes) == ("lagging_rank", ["n2"])
    assert [suspect.line for suspect in incident.suspects] == [99]


def test_a_mount_blames_no_node_if_it_may_be_the_server():
    other = replace(WAIT, host="n1", rank=1, pid=101)
    assert roles(job(WAIT, other, behind=(1, 2))) == ([True, True], [])
    assert roles(job(WAIT, replace(other, mount="/home"), behind=(1, 2))) == ([True, True], [])
    assert roles(job(WAIT, replace(other, main=False))) == ([True], [])
    assert roles(job(replace(WAIT, host="n0", rank=0, pid=100), behind=(0,))) == ([True], [])


def test_a_mount_is_no_cause_while_a_suspect_is_stuck_in_its_own_code():
    assert roles(job(WAIT, behind=(1, 2))) == ([False], [])
    assert roles(job(replace(WAIT, main=False))) == ([False], [])


def test_a_sleep_in_the_kernel_makes_a_bad_node_only_beside_a_driver_that_hangs():
    for unanswered_s, bad in ((None, []), (9.0, ["n2"])):
        found = job(GpuReading(2, Gpu("GPU-2", 0, unanswered_s=unanswered_s)))
        found.ranks[2].process.state = "disk"
        assert reported(found).bad_nodes == bad


@pytest.mark.parametrize("resource", ["memory", "io"])
def test_pressure_explains_only_a_rank_that_sleeps_in_the_kernel(resource):
    found = job(Pressure(host="n2", resource=resource, share=0.9))
    assert roles(found) == ([False], [])
    found.ranks[2].process.state = "disk"
    assert roles(found) == ([True], [])


def straggler(*found):
    """Return a saved job whose ranks 2 and 3, on n2, are late, with this evidence."""
    [path] = (ROOT / "slow/whole-node-late-4/input").iterdir()
    return replace(loading.load_snapshot(path), evidence=found)


def quota(host, ranks, share):
    return Throttling(host=host, ranks=ranks, quota_cores=2.0, share=share)


def loads(host, ranks, running, waiting):
    return CoreWaits(host=host, loads=tuple(CoreLoad(rank, running, waiting, 1) for rank in ranks))


@pytest.mark.parametrize(
    ("readings", "causes"),
    [
        ([], []),
        ([quota("n2", (2, 3), 0.7)], [True]),
        ([quota("n2", (2, 3), 0.7), loads("n2", (2, 3), 0.2, 0.7)], [True]),
        ([quota("n2", (2, 3), 0.1)], [False]),
        ([quota("n2", (2, 3), 0.7), quota("n1", (0, 1), 0.7)], [False, False]),
        ([loads("n2", (2, 3), 0.2, 0.7)], [True]),
        ([loads("n2", (2, 3), 0.2, 0.7), loads("n1", (0, 1), 0.2, 0.7)], []),
        ([loads("n2", (2, 3), 0.4, 0.6), loads("n1", (0, 1), 0.1, 0.1)], []),
        ([Pressure(host="n2", resource="io", share=0.9)], [False]),
    ],
)
def test_a_lack_of_cpu_explains_a_straggler_only_if_it_spares_the_others(readings, causes):
    assert roles(straggler(*readings)) == (causes, [])


def test_the_page_marks_the_node_and_keeps_its_text_as_text():
    found = job(replace(WAIT, mount="/<b>data"), replace(DISK, host="n0"))
    cards = page.render(reported(found), found, None).decode().partition('class="cards"')[2]
    first, second, third = cards.split("<li ")[1:4]
    assert "Odd reading:</b> on n0, the disk at /scratch is full" in first
    assert "reading" not in second
    assert "Cause:</b> on n2, the NFS mount /&lt;b&gt;data" in third


class ProbedJob(FakeJob):
    """Each answer of n2 carries `found`, and it sends `ahead` once, unasked."""

    found = ahead = ()

    def _speak(self, node):
        for message in super()._speak(node):
            if isinstance(message, wire.StateReply) and node.name == "n2":
                message.evidence = evidence.pack(list(self.found))
            yield message
        if self.ahead and node.name == "n2":
            found, self.ahead = evidence.pack(list(self.ahead)), ()
            yield wire.StateReply(node.name, None, [], evidence=found)


def test_the_order_to_requeue_names_the_bad_node():
    fake = ProbedJob(size=2, nodes=2, timeout=5, on_hang="requeue")
    fake.found = [replace(WAIT, rank=1)]
    fake.run(3).stick(1)
    fake.run(15)
    assert {tuple(kill.bad_nodes) for _, kill in fake.effects(Kill)} == {("n2",)}


def test_evidence_sent_with_a_death_outlives_its_relay():
    fake = ProbedJob(size=2, nodes=2)
    fake.run(3).crash(1, text="OSError: [Errno 28] No space left on device")
    fake.ahead = [DISK]
    fake.run(0.3).cut("n2")
    [incident] = fake.run(20).incidents
    assert incident.headline.startswith("on n2, the disk at /scratch was full")


@pytest.mark.parametrize(
    ("reading", "said", "bad"),
    [
        (NearLimit(host="n2", limit=2**36, used=2**36 - 2**30), "63 GiB of its limit of 64", []),
        (KILL, "killer had just struck", []),
        (replace(KILL, age_s=600.0), "killer ended 1 process 10 min", ["n2"]),
        (PortReading(host="n2", port="mlx5_0:1", trouble="down"), "mlx5_0:1 of n2 went", ["n2"]),
    ],
)
def test_a_lost_node_is_judged_with_what_it_had_sent_ahead(reading, said, bad):
    fake = ProbedJob(size=2, nodes=2, timeout=10)
    fake.run(3).ahead = [reading]
    fake.run(1).cut("n2")
    [incident] = fake.run(30).incidents
    assert (incident.kind, incident.bad_nodes) == ("node_lost", bad)
    assert said in " ".join(incident.evidence)
    assert ("more memory" in incident.advice[0]) == (not bad)
