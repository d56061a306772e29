"""A proof may not rest on a wait that something could still end."""

import textwrap

import pytest
from msgspec.structs import replace
from states import C10D, at, blamed, channel, dead, reported, snapshot, state

from hangwatch.agent import layout
from hangwatch.agent.journal import Journal
from hangwatch.agent.progress import ProgressTracker
from hangwatch.agent.timeouts import FailedCalls
from hangwatch.diagnosis import diagnose, wrong_data
from hangwatch.model import Ending, Error, Frame, Thread
from hangwatch.model.ranks import Escapes
from hangwatch.probes import escapes

BOTH = channel([0, 1])


def cycle(timeout_s=600.0, escape=None, waited_s=1.0, backend="gloo", op="barrier"):
    """Rank 0 is in a side group with this timeout, and rank 1 in the default group."""
    side = replace(channel([0, 1], "side", backend), timeout_s=timeout_s)
    first, second = state(0, [(side, op, 10)]), state(1, [(BOTH, "all_reduce", 20)])
    first.process.main.escapes, first.beat.progress_age_s = escape, waited_s
    return first, second


CATCHES = Escapes(catches=True)


@pytest.mark.parametrize(
    ("options", "proven"),
    [
        ({}, True),
        ({"timeout_s": 5.0}, False),
        ({"timeout_s": 60.0}, True),
        ({"timeout_s": 60.0, "waited_s": 50.0}, False),
        ({"timeout_s": 5.0, "waited_s": 20.0}, True),  # It has not applied.
        ({"timeout_s": 60.0, "escape": CATCHES}, False),
        ({"timeout_s": 1800.0, "escape": CATCHES}, True),
        ({"escape": Escapes(timeout_s=5.0)}, False),
        ({"timeout_s": 5.0, "escape": Escapes(timeout_s=600.0)}, True),
        ({"timeout_s": 60.0, "escape": CATCHES, "backend": "nccl"}, True),
        (
            {"timeout_s": 60.0, "escape": replace(CATCHES, no_watchdog=True), "backend": "nccl"},
            False,
        ),
        ({"escape": Escapes(aborts=True), "backend": "nccl"}, False),
        ({"escape": Escapes(aborts=True)}, True),  # Nothing cancels a call on gloo.
    ],
)
def test_a_cycle_is_proven_only_if_nothing_could_end_its_waits(options, proven):
    verdict = diagnose(snapshot(*cycle(**options)))
    assert (verdict and (verdict.kind, verdict.proven)) == (("deadlock", True) if proven else None)


@pytest.mark.parametrize(("timeout_s", "proven"), [(60.0, False), (1800.0, True)])
def test_a_library_may_catch_the_short_timeout_of_its_own_group(timeout_s, proven):
    probing, other = cycle(timeout_s)
    user, call = probing.process.main.stack
    site = (user, Frame("/venv/site-packages/health.py", 1, "probe"))
    probing.process.main.stack, probing.calls[0] = (
        (*site, call),
        replace(probing.calls[0], site=site),
    )
    assert (diagnose(snapshot(probing, other)) is not None) == proven


def test_at_the_deadline_the_fault_is_reported_with_what_is_unknown():
    incident = reported(snapshot(*cycle(60.0, CATCHES), overdue=True))
    assert (incident.kind, incident.proven) == ("deadlock", False)
    assert "whether the job would go on once the call of rank 0 has timed out" in incident.unknown


def mismatch():
    return [state(0, [(BOTH, "broadcast", 10)]), state(1, [(BOTH, "all_reduce", 20)])]


@pytest.mark.parametrize(
    ("code", "proven"),
    [("work.wait()", True), ("work.wait(limit)", False), ("store.wait(", False)],
)
def test_a_wait_that_was_given_a_timeout_proves_nothing(code, proven):
    ranks = mismatch()
    ranks[0].process.main.stack = (replace(at(11), code=code),)
    assert (diagnose(snapshot(*ranks)) is not None) == proven


def test_the_timeout_of_another_threads_call_counts_too():
    ranks = mismatch()
    probing = (at(5), Frame(C10D, 1, "monitored_barrier"))
    ranks[0].process.threads.append(Thread("probe", probing, escapes=Escapes(timeout_s=5.0)))
    assert diagnose(snapshot(*ranks)) is None


def test_calls_that_were_left_open_do_not_explain_a_wait_in_another_group():
    side = channel([0, 1], "side")
    ranks = (
        state(0, [(side, "broadcast", 10), (BOTH, "barrier", 30)]),
        state(1, [(side, "all_reduce", 20)], blocked=False, line=25),
    )
    assert diagnose(snapshot(*ranks)) is None
    verdict = diagnose(snapshot(*ranks, overdue=True))
    assert (verdict.kind, blamed(verdict)) == ("lagging_rank", [(1, 25)])


@pytest.mark.parametrize(("timeout_s", "wrong"), [(5.0, False), (1800.0, True)])
def test_a_call_that_may_have_expired_gives_no_wrong_data(timeout_s, wrong):
    side = replace(channel([0, 1], "side"), timeout_s=timeout_s)
    first, later = (side, "all_reduce", 10, {"step": 1}), (side, "all_reduce", 20, {"elements": 9})
    ranks = state(0, [first, later], blocked=False), state(1, [later], blocked=False)
    for rank in ranks:
        rank.beat.step = 50
    assert bool(wrong_data(snapshot(*ranks))) == wrong


RETURNED = Ending("return", 30.0, "train", 0)
RAISED = Ending("exception", 30.0, "train", 1, error=Error("ValueError"))


@pytest.mark.parametrize("ending", [RETURNED, RAISED])
@pytest.mark.parametrize("doing", ["its own work", "another call", "the receive"])
def test_a_rank_that_has_ended_is_not_missed_by_a_receive_that_was_left_open(ending, doing):
    calls = [(channel([0, 1], "1>0", kind="pair"), "recv", 10)]
    calls += [(channel([0, 2], "side"), "barrier", 20)] * (doing == "another call")
    ranks = state(0, calls, blocked=doing != "its own work"), dead(state(1), ending), state(2)
    assert (diagnose(snapshot(*ranks)) is not None) == (doing == "the receive")


def read(tmp_path, source, variables=None):
    """Return the escapes of a thread that stands at the source's call of `probe`."""
    lines = textwrap.dedent(source).splitlines()
    (file := tmp_path / "train.py").write_text("\n".join(lines))
    [line] = [number for number, text in enumerate(lines, 1) if "probe()" in text]
    return escapes.find((Frame(str(file), line, "f", True),), None, variables or {}) or Escapes()


MANAGER = "class Quiet:\n def __exit__(self, *error): return {}\nwith Quiet(): probe()"


@pytest.mark.parametrize(
    ("source", "catches"),
    [
        ("try: probe()\nexcept RuntimeError: pass", True),
        ("try: probe()\nexcept (OSError, dist.DistError): log()", True),
        ("try: probe()\nexcept:\n if last: raise", True),
        ("try: probe()\nexcept Exception:\n if early: return\n raise", True),
        ("with contextlib.suppress(Exception): probe()", True),
        (
            "@contextmanager\ndef q():\n try: yield\n except Exception: pass\nwith q(): probe()",
            True,
        ),
        (MANAGER.format(True), True),
        (MANAGER.format(False), False),
        ("try: probe()\nexcept KeyboardInterrupt: pass", False),
        ("try: probe()\nexcept Exception:\n log()\n raise", False),
        ("try: probe()\nexcept Exception: sys.exit(1)", False),
        ("try: probe()\nfinally: close()", False),
        ("try: step()\nexcept Exception: probe()", False),
        ("with torch.no_grad(): probe()", False),
        ("probe() is no Python", False),
    ],
)
def test_the_source_tells_whether_a_timeout_would_be_caught(tmp_path, source, catches):
    assert read(tmp_path, source).catches == catches


@pytest.mark.parametrize(
    ("call", "aborts"),
    [
        ("c10d._abort_process_group(group)", True),
        ("group.abort()", True),
        ("os.abort()", False),
        ("engine.abort(request)", False),
    ],
)
def test_the_source_tells_whether_a_group_could_be_aborted(tmp_path, call, aborts):
    assert read(tmp_path, f"def recover(): {call}\nprobe()").aborts == aborts


@pytest.mark.parametrize(
    ("variables", "raises"),
    [
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, True),
        ({"NCCL_ASYNC_ERROR_HANDLING": "2"}, True),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, False),
    ],
)
def test_nccl_raises_its_timeout_only_if_set_to(tmp_path, variables, raises):
    assert read(tmp_path, "try: probe()\nexcept: pass", variables).no_watchdog == raises


@pytest.mark.parametrize("then", ["cleans up", "steps", "keeps calling", "ends well"])
def test_a_failed_calls_channel_is_distrusted_once_the_rank_goes_on(tmp_path, then):
    journal, tracker, distrusted = Journal(str(tmp_path / "j"), {}), ProgressTracker(), []
    journal.distrust = distrusted.append
    failed = FailedCalls(journal, tracker)
    failed.note([3])
    journal.counters[layout.CALLS] += 20 if then == "keeps calling" else 1
    if then == "steps":
        tracker.declared_step()
    failed.check(ended_well=then == "ends well")
    assert distrusted == ([] if then == "cleans up" else [3])
