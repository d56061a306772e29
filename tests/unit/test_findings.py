"""How findings are ranked, and that every kind of reason, fact and gap has its wording."""

import inspect

import pytest
from msgspec.structs import replace
from states import beat, blamed, channel, reported, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import Gpu, GpuReading, Lost, from_runs
from hangwatch.model.findings import Reason
from hangwatch.model.gaps import Gap
from hangwatch.model.reasons import CallStalled, GpuFault, Lagging, Mismatch, NodeLost
from hangwatch.model.suspects import Fact
from hangwatch.report.wording import gaps, suspects
from hangwatch.report.wording.passage import describe

WORLD = channel(range(3))
CALL = (WORLD, "all_reduce", 5)


def job(*last_calls, faulty=(), overdue=True):
    """Return a snapshot with a rank on a host of its own for each call. None is a stuck rank."""
    states = [state(rank, [call] if call else []) for rank, call in enumerate(last_calls)]
    for one in states:
        one.beat.host = f"n{one.beat.rank}"
    evidence = tuple(GpuReading(rank, Gpu(f"GPU-{rank}", 0, xids=[79])) for rank in faulty)
    return snapshot(*states, overdue=overdue, evidence=evidence)


def reasons(verdict):
    return [type(finding.reason) for finding in verdict.findings]


def test_a_gpu_fault_outranks_a_stalled_call_and_leaves_that_finding_as_it_was():
    verdict = diagnose(job(CALL, CALL, CALL, faulty=[1]))
    assert reasons(verdict) == [GpuFault, CallStalled]
    assert (blamed(verdict), verdict.waiting, verdict.bad_nodes) == ([(1, 5)], {0, 2}, ["n1"])
    assert verdict.findings[1:] == diagnose(job(CALL, CALL, CALL)).findings


def test_a_gpu_fault_explains_its_rank_only_if_that_waits_for_the_gpu():
    found = job(CALL, CALL, None, faulty=[0, 2])
    assert (reasons(diagnose(found)), diagnose(found).bad_nodes) == ([Lagging], [])
    found.ranks[2].beat.awaits_gpu = True
    verdict = diagnose(found)
    assert reasons(verdict) == [GpuFault, Lagging]
    assert (verdict.kind, blamed(verdict), verdict.bad_nodes) == ("lagging_rank", [(2, 99)], ["n2"])
    [advice] = reported(found).advice
    assert "have node n2 checked" in advice


def test_a_gpu_fault_under_a_waiting_rank_is_only_shown():
    found = job(CALL, CALL, None, faulty=[0])
    assert (reasons(diagnose(found)), diagnose(found).bad_nodes) == ([Lagging], [])
    assert any("Xid 79" in line for line in reported(found).evidence)


def test_a_gpu_fault_does_not_excuse_calls_that_differ():
    verdict = diagnose(job(CALL, CALL, (WORLD, "barrier", 7), faulty=[2]))
    assert (reasons(verdict), verdict.bad_nodes) == ([Mismatch], [])


def test_a_gpu_fault_alone_is_no_verdict():
    assert diagnose(job(CALL, CALL, CALL, faulty=[1], overdue=False)) is None


@pytest.mark.parametrize(
    ("second_call", "expected"),
    [(CALL, NodeLost), (None, Lagging), ((WORLD, "barrier", 7), Mismatch)],
)
def test_a_lost_node_outranks_all_but_a_proof_and_a_rank_that_waits_for_nobody(
    second_call, expected
):
    found = replace(job(CALL, second_call), size=3, lost=[Lost("n2", 40.0, [beat(2)])])
    assert reasons(diagnose(found)) == [expected]


def test_a_verdict_tells_a_tie_from_a_majority():
    pair = channel(range(2))
    assert diagnose(job((pair, "all_reduce", 5), (pair, "barrier", 7))).is_tie
    assert not diagnose(job(CALL, CALL, (WORLD, "barrier", 7))).is_tie


def test_an_incident_names_the_ranks_of_its_tables_and_stacks_as_data():
    def ranks(labels):
        return [list(from_runs(named.runs)) for named in labels]

    incident = reported(job(CALL, (WORLD, "barrier", 7), CALL))
    table = incident.calls
    assert (table.shape, table.channel, table.seq) == ("sides", WORLD.key, 1)
    assert ranks(table.column_ranks) == [[], [0, 2], [1]]
    assert ranks(group.ranks for group in incident.stacks) == [[1], [0, 2]]

    one, other = channel(range(2), "one"), channel(range(2), "other")
    table = reported(job((one, "barrier", 5), (other, "barrier", 7))).calls
    assert table.shape == "cycle"
    assert [[f"rank {r}" for r in row] for row in ranks(table.row_ranks)] == [
        row[:1] for row in table.rows
    ]


def kinds(base):
    """Return the subclasses of `base` that have none themselves."""
    return [leaf for one in base.__subclasses__() for leaf in kinds(one) or [one]]


def test_every_reason_has_its_wording():
    assert Mismatch in kinds(Reason)
    fallback = describe.dispatch(object)
    assert [kind for kind in kinds(Reason) if describe.dispatch(kind) is fallback] == []


@pytest.mark.parametrize(("base", "module"), [(Gap, gaps), (Fact, suspects)])
def test_every_gap_and_fact_has_its_wording(base, module):
    source = inspect.getsource(module)
    names = [kind.__name__ for kind in kinds(base)]
    assert names
    assert [name for name in names if f"{name}(" not in source and f"{name}:" not in source] == []
