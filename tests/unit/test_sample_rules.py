"""The rules that judge a job by stack samples alone, as `hangwatch attach` takes them."""

import pytest
from msgspec.structs import replace
from states import C10D, at, blamed, channel, snapshot, state

from hangwatch import report
from hangwatch.diagnosis import diagnose
from hangwatch.model import (
    ATTACH_COVERAGE,
    Awaited,
    Coverage,
    Ending,
    Frame,
    Gpu,
    GpuReading,
    Process,
    RankHeartbeat,
    RankState,
    Snapshot,
    Thread,
    gaps,
)
from hangwatch.model.samples import (
    ProcessSamples,
    ResourceUse,
    Sampling,
    StackSample,
    ThreadSamples,
)
from hangwatch.model.saved import read_snapshot
from hangwatch.report import files, loading

IDLE, BUSY = ResourceUse(), ResourceUse(cpu_share=1.0)


def process(*stacks, use=IDLE, loop=None, letter="S", gpu=False, ending=None, **fields):
    """Return a maker of a rank that was seen in each of `stacks` once. The first is the usual."""

    def make(rank):
        pid = 100 + rank
        counts = [(StackSample(s, (), False), stacks.count(s)) for s in dict.fromkeys(stacks)]
        sampled = (ThreadSamples("MainThread", True, tuple(counts), use, loop),) if stacks else ()
        threads = [Thread("MainThread", stack, main=True) for stack in stacks[:1]]
        beat = RankHeartbeat(
            id=str(pid), host="n1", pid=pid, rank=rank, phase="train", left=bool(ending)
        )
        own = Process(pid, source="py-spy" if stacks else None, threads=threads, **fields)
        samples = ProcessSamples(pid, letter * 6, use, use, sampled, uses_gpu=gpu)
        return RankState(beat, own, ending=ending), samples

    return make


def stuck(line=20, **fields):
    return process(*[(at(line),)] * 6, **fields)


def calls(op, line=10):
    return process(*[(at(line), Frame(C10D, 1, op))] * 6)


def job(*makers, size=None, evidence=(), **sampling):
    states, samples = zip(*(make(rank) for rank, make in enumerate(makers)), strict=True)
    evidence = (Sampling(5.0, **sampling), *samples, *evidence)
    ranks = dict(enumerate(states))
    return Snapshot(0, size or len(ranks), ranks, coverage=ATTACH_COVERAGE, evidence=evidence)


BARRIER, REDUCE, RECV = calls("barrier"), calls("all_reduce", 11), calls("recv", 12)
JOINING = calls("init_process_group")
MOVING = process(*[(at(line),) for line in range(6)])
STOPPED = stuck(letter="T", state="stopped")
SLEEP = Frame("/app/train.py", 30, "main", user=True, code="time.sleep(1)")
POLLING = process(*[(SLEEP,)] * 6, loop="wait")
LEFT = process(*[()] * 6, ending=Ending("return", 0.0, "train"))
ON_GPU = stuck(use=BUSY, gpu=True)
WAITS_FOR_RANK_0 = stuck(21, awaited=Awaited("a lock", "lock", holders=(100,)))
NO_STACK, BUSY_NO_STACK = process(), process(use=BUSY)
BROKEN_GPU = [GpuReading(1, Gpu("GPU-1", 1, xids=[79]))]

HANGS = {
    "stuck": (job(BARRIER, stuck()), "lagging_rank", [(1, 20)]),
    "stuck before joining": (job(JOINING, stuck()), "missing_rank", [(1, 20)]),
    "all stuck": (job(stuck(), stuck(21)), "all_stalled", [(0, 20), (1, 21)]),
    "stopped, while another moves": (job(MOVING, STOPPED), "lagging_rank", [(1, 20)]),
    "polling": (job(BARRIER, POLLING), "lagging_rank", [(1, 30)]),
    "polling for a stuck rank": (job(POLLING, stuck()), "lagging_rank", [(1, 20)]),
    "behind a rank's lock": (job(stuck(), WAITS_FOR_RANK_0), "lagging_rank", [(0, 20)]),
    "exited": (job(BARRIER, size=2, exited=(1,)), "rank_exited", [(1, None)]),
    "left its script": (job(BARRIER, LEFT), "rank_exited", [(1, None)]),
    "another collective": (job(REDUCE, BARRIER, REDUCE), "collective_mismatch", [(1, 10)]),
    "a receive and a barrier": (job(RECV, BARRIER), "deadlock", [(0, 12), (1, 10)]),
    "one call": (job(BARRIER, BARRIER), "communication_stall", []),
    "ranks on other nodes": (job(REDUCE, BARRIER, REDUCE, size=8), "communication_stall", []),
    "waiting for the GPU": (job(ON_GPU, BARRIER, ON_GPU), "communication_stall", []),
    "a single rank in a call": (job(BARRIER), "all_stalled", [(0, 10)]),
    "idle without stacks": (job(NO_STACK, NO_STACK), "all_stalled", []),
    "busy on a broken GPU": (
        job(NO_STACK, BUSY_NO_STACK, evidence=BROKEN_GPU),
        "communication_stall",
        [(1, None)],
    ),
}
NO_HANGS = {
    "one rank works": job(BARRIER, MOVING, stuck()),
    "one rank works on a broken GPU": job(BARRIER, MOVING, evidence=BROKEN_GPU),
    "a rank has only just exited": job(BARRIER, size=2, exited=(1,), exited_meanwhile=True),
    "a busy rank has no stack": job(BARRIER, BUSY_NO_STACK, stuck()),
}


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_named_and_never_proven(name):
    sampled, kind, suspects = HANGS[name]
    verdict = diagnose(sampled)
    assert (verdict.kind, blamed(verdict)) == (kind, suspects)
    assert not verdict.proven and not verdict.crashed and verdict.step is None


@pytest.mark.parametrize("name", NO_HANGS)
def test_a_job_that_may_be_working_gets_no_verdict(name):
    assert diagnose(NO_HANGS[name]) is None


@pytest.mark.parametrize("name", HANGS)
def test_a_saved_snapshot_gives_the_same_incident(name, tmp_path):
    sampled = HANGS[name][0]
    files.save(tmp_path, None, report.render(diagnose(sampled), sampled), sampled)
    saved = read_snapshot((tmp_path / "snapshot-0001.json").read_bytes())
    assert report.render(diagnose(saved), saved) == loading.load_incident(
        tmp_path / "incident-0001.json"
    )


@pytest.mark.parametrize(("odd_samples", "hung"), [(1, True), (2, False)])
def test_one_odd_sample_is_no_progress(odd_samples, hung):
    rank = process(*[(at(20),)] * 5, *[(at(21),)] * odd_samples)
    assert (diagnose(job(BARRIER, rank)) is not None) == hung


def test_ranks_that_have_exited_are_not_looked_for_on_other_nodes():
    verdict = diagnose(job(stuck(), size=4, exited=(1,)))
    assert [gap.ranks for gap in verdict.gaps if isinstance(gap, gaps.NotInSnapshot)] == [(2, 3)]


def test_no_timeout_is_advised_for_a_job_that_nothing_watches():
    def advises_timeout(one):
        return any("--timeout" in line for line in report.render(diagnose(one), one).advice)

    working = state(0)
    working.beat.progress_age_s, working.beat.active_age_s = 31.0, 0.5
    assert advises_timeout(snapshot(working, overdue=True))
    assert not advises_timeout(job(stuck()))


@pytest.mark.parametrize("name", HANGS)
def test_the_sample_rules_need_samples_in_the_coverage(name):
    assert diagnose(replace(HANGS[name][0], coverage=Coverage())) is None


def test_the_rules_on_counts_need_calls_in_the_coverage():
    world = channel(range(2))
    counted = snapshot(state(0, [(world, "all_reduce", 11)]), state(1, [(world, "barrier", 10)]))
    assert diagnose(counted).proven
    moving = job(MOVING, MOVING)
    assert diagnose(replace(moving, ranks=counted.ranks)) is None
