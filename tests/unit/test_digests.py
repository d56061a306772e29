"""What the digests in heartbeats spare a very large world, and that its verdict stays the same."""

import random
import zlib
from copy import copy
from functools import cache
from itertools import product

import pytest
from fake_job import BARRIER, FakeJob
from msgspec.structs import replace
from simulation import Layout, Play, _with_fault
from states import beat, blamed, channel

from hangwatch.agent.layout import MARK_PERIODS
from hangwatch.coordinator.core import focus, heartbeats, schedule
from hangwatch.coordinator.core.sharing import SharedParts
from hangwatch.diagnosis import diagnose
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, Count
from hangwatch.node.abridging import abridge
from hangwatch.node.recorded import open_mark
from hangwatch.sources.live import SnapshotBuilder
from hangwatch.transport import wire


def marks_of(shapes):
    """Return the marks of a channel on which calls of these shapes were made."""
    numbers = dict.fromkeys(len(shapes) // period * period for period in MARK_PERIODS)
    return tuple(n << 32 | zlib.crc32(repr(shapes[:n]).encode()) for n in numbers if n)


def graph_of(*histories):
    """Return the graph of one group, from each rank's calls. None is a rank without marks."""
    group = channel(range(len(histories)))
    counts = [Count(group, len(histories[0]), marks=marks_of(h or "")) for h in histories]
    return Graph({r: replace(beat(r), counts=[count]) for r, count in enumerate(counts)})


@pytest.mark.parametrize(
    ("last", "expected"),
    [("aaaaaaaaab", [2]), ("abaaaaaaaa", []), ("aaaaaaaaa", []), (None, [])],
    ids=["just now", "long ago", "only behind", "no marks"],
)
def test_only_a_digest_that_has_just_changed_sides_is_a_recent_dissent(last, expected):
    assert focus.recent_dissenters(graph_of("a" * 10, "a" * 10, last)) == expected


def test_ranks_without_marks_do_not_hide_a_dissent():
    assert focus.recent_dissenters(graph_of(*["a" * 9] * 2, "a" * 8 + "b", *[None] * 4)) == [2]


@pytest.mark.parametrize(
    ("group", "seq", "op", "elements", "expected"),
    [
        ("dp", 9, "broadcast", 4, [2]),
        ("dp", 9, "all_gather", 8, [2]),
        ("dp", 9, "all_gather", 4, []),
        ("dp", 8, "broadcast", 4, []),
        ("tp", 9, "broadcast", 4, []),
    ],
    ids=["op", "size", "alike", "an earlier call", "another group"],
)
def test_a_recorded_rank_dissents_by_its_open_call(group, seq, op, elements, expected):
    calls = [
        *[Call("dp", 9, "all_gather", elements=4)] * 2,
        Call(group, seq, op, elements=elements),
    ]
    marks = [(open_mark(call.channel, call.seq, call),) for call in calls]
    graph = Graph({rank: beat(rank, open_marks=own) for rank, own in enumerate(marks)})
    assert focus.recent_dissenters(graph) == expected
    assert focus.may_prove(graph) == bool(expected)


def test_the_sizes_of_an_all_to_all_are_no_dissent():
    one, other = (open_mark("ep", 3, Call("ep", 3, "all_to_all", elements=n)) for n in (4, 8))
    assert one == other


def test_sharing_changes_no_heartbeat():
    group = channel(range(3))
    beats = [beat(rank, [(group, 4 + rank // 2)], size=3) for rank in range(3)]
    received = wire.decode(wire.encode(wire.Heartbeat("n1", "n1", beats))).beats
    SharedParts().share(received)
    first, second, third = (one.counts[0] for one in received)
    assert received == beats and first is second and first.channel is third.channel


class DigestingJob(FakeJob):
    """A job whose heartbeats have marks. The mark before the last call is the same for all."""

    def _beat(self, one):
        odd = bool(one.calls) and one.calls[-1].op == "barrier"
        marks = (one.issued << 32 | odd, 1 << 32)
        return replace(super()._beat(one), counts=[Count(self.group, one.issued, marks=marks)])


@pytest.fixture
def job(monkeypatch):
    """A job that counts as very large, and whose deadline is near 4 s after it has stalled."""
    monkeypatch.setattr(schedule, "SMALL_WORLD", 1)
    monkeypatch.setattr(schedule, "_LEAD_S_PER_RANK", 4.0)
    monkeypatch.setattr(heartbeats, "_BEATS_PER_S", 1)
    return DigestingJob(size=4, nodes=4, timeout=20).run(5)


def test_differing_digests_lead_straight_to_stacks_and_the_proof_waits_for_no_deadline(job):
    job.mismatch(2)
    [incident] = job.run(6).incidents
    assert blamed(incident) == [(2, BARRIER)]
    assert all(request.stacks for _, request in job.requests)
    assert job.states_of() == ["Checking", "Confirming", "Hung"]


def test_a_stalling_world_is_checked_once_its_nodes_have_said_so_whatever_that_costs(job):
    [monitor] = job.core.monitors.values()
    plan, quiet = monitor.schedule, job.core.job.nodes.quiet
    plan.checked_at, plan.cost_s, plan.deadline_at = 4.0, 100.0, 5.0

    def is_due(now, *names):
        quiet.update(names)
        return plan.is_due(monitor.state, False, now)

    assert not is_due(6.0, "n1") and plan.has_priority(6.0) and not is_due(7.0, "n2")
    assert is_due(7.1, "n3", "n4")
    plan.begin(7.1)
    plan.cost_s = 100.0
    assert not is_due(8.0)


def test_a_node_that_alone_is_quiet_puts_the_check_off_only_briefly(job):
    [monitor] = job.core.monitors.values()
    job.core.job.nodes.quiet.add("n2")
    due = [monitor.schedule.is_due(monitor.state, False, now) for now in (6.0, 7.0, 7.6, 60.0)]
    assert due == [False, False, True, True]


@cache
def generated_hang(seed, odd_ranks):
    """Return the snapshot of 48 ranks, of which these make another call than their replicas."""
    dice = random.Random(seed)
    layout = Layout(dice, ("gloo", "nccl")[seed % 2])
    layout.dp, layout.tp, layout.pp = 24, 2, 1
    layout.places = list(product(range(1), range(24), range(2)))
    layout.programs = [layout._program(rank) for rank in range(48)]
    program = layout.programs[0]
    later = range(program.index("step") + 1, len(program) - 2)
    calls = (i for i in later if not isinstance(program[i], str))
    index = dice.choice([i for i in calls if program[i][0].channel.label != "mesh_tp"])
    for program in (layout.programs[rank] for rank in odd_ranks):
        program[index : index + 2] = _with_fault("op", program[index], program[index + 1])
    play = Play(layout, dice)
    play._has_status = True  # as on every torch that has a usable Flight Recorder
    for _ in play.run():
        pass
    snapshot = play.snapshot()
    for state in snapshot.ranks.values():
        for count in state.beat.counts:
            own = (call for call in state.calls if call.channel == count.channel.key)
            count.marks = marks_of([(call.op, call.elements) for call in own])
    return snapshot


def as_fetched(snapshot):
    """Return what the coordinator gets of the snapshot, by its own code and that of the relays."""
    beats, builder = snapshot.beats, SnapshotBuilder()
    full = {beats[rank].id for rank in focus.choose(beats, Graph(beats), [])}
    whole, similar = abridge(list(snapshot.ranks.values()), full, {})
    reply = wire.decode(wire.encode(wire.StateReply("n1", 1, whole, similar)))
    builder.add_reply(reply, {one.id: one for one in beats.values()}.get)
    return replace(snapshot, ranks=dict(sorted(builder.states.items())))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("recorded", [0, 2, 1], ids=["hooked", "half recorded", "recorded"])
@pytest.mark.parametrize("odd_ranks", [(37,), range(32, 40)], ids=["a rank", "a node"])
def test_the_verdict_is_the_same_as_from_every_ranks_full_state(seed, recorded, odd_ranks):
    snapshot = generated_hang(seed, odd_ranks)
    snapshot = replace(snapshot, ranks={r: copy(state) for r, state in snapshot.ranks.items()})
    for state in list(snapshot.ranks.values())[recorded - 1 :: recorded] if recorded else ():
        state.calls = [replace(c, root=None, reduce_op=None, recorded=True) for c in state.calls]
        state.beat = replace(state.beat, counts=[replace(c, marks=()) for c in state.beat.counts])
    fetched = as_fetched(snapshot)
    assert any(state.abridged for state in fetched.ranks.values())
    expected, found = (
        verdict and (verdict.kind, verdict.proven, {suspect.rank for suspect in verdict.suspects})
        for verdict in (diagnose(snapshot), diagnose(fetched))
    )
    assert found == expected and found[2] <= set(odd_ranks)
