"""How the coordinator treats nodes that are late, silent or back, on a fake clock."""

import pytest
from fake_job import FAULT_AT, FakeJob, after_fault, training

from hangwatch.coordinator.core import effects
from hangwatch.coordinator.core.events import (
    HandshakeRefused,
    ListenFailed,
    OwnerExited,
    Peer,
    Received,
    Tick,
    TickMeasured,
)
from hangwatch.transport import wire


@pytest.mark.parametrize(
    ("action", "rerun"), [("restart", True), ("requeue", True), ("kill", False)]
)
def test_a_job_that_dies_of_its_hang_is_rerun_on_every_node(action, rerun):
    job = training(size=4, nodes=2, on_hang=action)
    job.saving_takes_s = 1
    job.mismatch(3)
    job.run(3)
    job.end(1)
    [incident] = job.run(30).incidents
    assert job.exited and {node for _, node in job.kills} == ({"n1", "n2"} if rerun else set())
    assert incident.notes == [
        f"ending the job (--on-hang {action})"
        if rerun
        else "the job ended with the hang unresolved"
    ]


def test_a_lost_node_is_reported_before_any_deadline_and_resolved_when_it_is_back():
    job = training(size=4, nodes=2)
    job.cut("n2", 20)
    [incident] = job.run(19).incidents
    assert (incident.kind, incident.bad_nodes) == ("node_lost", ["n2"])
    assert job.reported_at == after_fault(9.7)
    assert job.run(5).incidents[0].resolved
    assert job.warnings == ["node n2 has not answered for 10 s", "node n2 answers again"]


def test_a_node_whose_processes_are_all_killed_is_named_after_the_crash():
    job = training(size=2, nodes=2)
    job.cut("n2")
    job.run(0.3).crash(0, text="RuntimeError: Connection closed by peer [192.0.2.2]:4711")
    job.run(0.5).end(1, "n1")
    [incident] = job.run(60).incidents
    assert (incident.kind, [suspect.host for suspect in incident.suspects]) == ("node_lost", ["n2"])
    assert job.exited and not job.kills


def test_a_node_whose_relay_alone_is_cut_off_is_no_incident():
    job = training(size=4, nodes=2, timeout=3, on_hang="kill")
    job.cut("n2", ranks_too=False)
    assert not job.run(60).incidents and job.warnings == ["node n2 has not answered for 10 s"]


def test_a_job_is_not_killed_for_a_lost_node_whose_ranks_may_be_at_work():
    job = training(size=4, nodes=2, timeout=3, on_hang="kill")
    job.cut("n2", ranks_too=False)
    job.run(20).stick(3)
    [incident] = job.run(60).incidents
    assert incident.kind == "node_lost" and not job.kills


def test_a_node_that_was_out_of_touch_gets_the_kill_order_when_it_is_back():
    job = training(size=4, nodes=2, timeout=3, on_hang="kill")
    job.stick(0)
    job.run(5, until=lambda: job.reported_at).cut("n2", 2)
    job.run(30)
    assert [node for _, node in job.kills] == ["n1", "n2"] and job.exited


def test_ranks_on_other_nodes_get_fifteen_seconds_after_the_head_nodes_command():
    job = training(size=4, nodes=2, timeout={"default": "off"}, on_hang="kill")
    for rank in (2, 3):
        job.stick(rank, doing="progress")
    job.end(node="n1")
    [(ended_at, _)] = job.run(30).effects(effects.Exit)
    assert ended_at == after_fault(15.3)


def test_a_nodes_own_incident_ends_when_the_head_node_watches_again():
    job = training(timeout=3)
    job.stick(1)
    job.run(5).nodes["n1"].fields.update(reports_to_head=True, beats=[])
    [incident] = job.run(5).incidents
    assert incident.resolved and "the head node is watching again" in incident.notes[-1]
    assert job.states_of("job") == ["Active", "Standby"]


@pytest.mark.parametrize(("timeout", "reported_s", "killed_s"), [(20, 20, 20), ({}, 300, 480)])
def test_a_node_that_never_arrives_is_named(timeout, reported_s, killed_s):
    job = FakeJob(size=0, nodes=2, timeout=timeout, on_hang="kill", tick_s=0.5)
    for index, node in enumerate(job.nodes.values()):
        node.fields["launcher"] = wire.LauncherInfo(
            1, "torchrun", "id", min_nodes=3, node_rank=index, hostlist="n[1-3]", waiting=True
        )
    [incident] = job.run(600).incidents
    assert (incident.kind, incident.bad_nodes) == ("missing_rank", ["n3"])
    assert (job.reported_at, job.killed_at) == pytest.approx((reported_s, killed_s), abs=1.1)


def test_an_orphaned_coordinator_stays_for_as_long_as_its_relay_reports():
    job = training()
    job.handle(OwnerExited())
    assert not job.run(20).exited
    job.cut("n1")
    [(ended_at, _)] = job.run(20).effects(effects.Exit)
    assert ended_at == after_fault(29.7)


def test_a_flood_of_messages_puts_off_a_verdict_by_seconds_at_most():
    class Flooded(FakeJob):
        def deliver(self, messages):
            for event in (Received(messages, self.now, backlog=True), Tick(), TickMeasured(0.0)):
                self.handle(event)

    job = Flooded(timeout=3).run(FAULT_AT)
    job.stick(1)
    assert FAULT_AT + 3 < job.run(20).reported_at < FAULT_AT + 7


def test_a_node_of_the_next_run_is_not_told_to_kill_it():
    job = training(size=4, nodes=2, timeout=3, on_hang="restart")
    job.stick(0)
    job.run(5, until=lambda: job.killed_at)
    newcomer = Peer(False, b"next")
    job.deliver([(newcomer, wire.Heartbeat("n2/next", "n2", []))])
    assert job.kills and all(newcomer not in kill.peers for _, kill in job.effects(effects.Kill))


def test_no_deadline_applies_while_the_connections_of_a_returned_node_heal():
    job = training(size=4, nodes=2, timeout=3, on_hang="kill")
    job.cut("n2", 15, ranks_too=False)
    job.run(15.5).stick(3)
    assert not job.run(25).incidents and job.run(15).incidents


def test_ranks_that_only_keepalives_report_are_seen_to_move():
    job = training(timeout=3)
    job.cut("n1", ranks_too=False)
    for moved, asked in (((7, 7, 0), False), ((0, 0, 0), True)):
        for _ in range(10):
            keepalive = wire.Keepalive("n1", 0, moved, False, 1, "train", job.now)
            job.deliver([(job.nodes["n1"].peer, keepalive)])
            job.run(1)
        assert ("Checking" in job.states_of()) == asked


@pytest.mark.parametrize("event", [ListenFailed(), HandshakeRefused()])
def test_nodes_that_cannot_connect_are_not_called_absent(event):
    job = FakeJob(size=0, timeout=3)
    waiting = wire.LauncherInfo(1, "torchrun", "id", min_nodes=2, waiting=True)
    job.nodes["n1"].fields["launcher"] = waiting
    job.run(1).handle(event)
    assert not job.run(10).incidents


def test_a_scan_that_a_node_did_not_answer_is_repeated():
    job = training(size=4, nodes=2, timeout={"default": "off"})
    receive = job.receive

    def overloaded(peer, message):
        if not (peer.identity == b"n2" and job.now < FAULT_AT + 20):
            receive(peer, message)

    job.receive = overloaded
    job.mismatch(2)
    assert not job.run(19).incidents
    [incident] = job.run(10).incidents
    assert (incident.kind, incident.proven) == ("collective_mismatch", True)
