"""What must hold for any sequence of faults, under any settings. See `fake_job.py`."""

import math

from fake_job import FakeJob
from hypothesis import example, given
from hypothesis import strategies as st

from hangwatch.coordinator.core import effects
from hangwatch.coordinator.core.events import IncidentSaved
from hangwatch.model.notices import ActionDue

SIZE = 4
ranks = st.integers(0, SIZE - 1)
lengths = st.sampled_from([0.5, 2, 5, 12, math.inf])
actions = st.sampled_from(["report", "kill", "restart", "requeue"])
timeouts = st.sampled_from([3.0, 8.0, "auto", "off"])

lasting_faults = st.one_of(
    st.tuples(st.just("stick"), ranks, st.just(math.inf), st.sampled_from([None, "work"])),
    st.tuples(st.just("mismatch"), ranks),
    st.tuples(st.just("crash"), ranks, st.booleans()),
    st.tuples(st.just("leave"), ranks),
    st.tuples(st.just("cut"), st.just("n2")),
)
faults = st.one_of(
    lasting_faults,
    st.tuples(st.just("interrupt")),
    st.tuples(st.just("stick"), ranks, lengths, st.sampled_from([None, "work", "progress"])),
    st.tuples(st.just("cut"), st.just("n2"), lengths, st.booleans()),
    st.tuples(st.just("end"), st.sampled_from([0, 1]), st.sampled_from([None, "n1", "n2"])),
)
# Each fault is followed by this many seconds.
sequences = st.lists(st.tuples(faults, st.sampled_from([0.2, 1, 4, 11])), min_size=1, max_size=4)


class ObservedJob(FakeJob):
    """Notes how the ranks really stand at the moment when the coordinator decides to kill."""

    decided_at = None

    def interrupt(self):
        self.nodes["n1"].fields["interrupted"] = True

    def handle(self, event):
        super().handle(event)
        if self.decided_at is None and self.core.job.is_killing:
            self.decided_at = now = self.now
            still_s = {one.rank: now - one.progress_at for one in self.ranks}
            still_s["step"] = now - max(one.stepped_at for one in self.ranks)
            working = (one for one in self.ranks if one.active_at and now - one.active_at < 0.1)
            busy = {one.rank for one in working if now - one.stuck_since > 2}
            failed = any(node.status for node in self.nodes.values())
            died = failed or all(one.dead for one in self.ranks)
            self.truth = still_s, busy, died, self.core.job.interrupted


def play(sequence, timeout, action, recovers=False, saving_s=0.0, last_s=12):
    job = ObservedJob(SIZE, nodes=2, tick_s=0.2, timeout={"default": timeout}, on_hang=action)
    job.saving_takes_s = saving_s
    job.ranks[0].fields["recovers"] = recovers
    job.run(2)
    for (fault, *arguments), seconds in sequence:
        getattr(job, fault)(*arguments)
        job.run(seconds)
    job.run(last_s, until=lambda: job.core.job.is_killing)
    return job.run(6 if job.core.job.is_killing else 0)


@given(sequences, timeouts, actions, st.booleans())
@example([(("mismatch", 1), 11)], "auto", "kill", True)
@example([(("stick", 1, math.inf, "work"), 11)], 3.0, "kill", False)
def test_nothing_is_killed_unless_the_policy_allows_it(sequence, timeout, action, recovers):
    job = play(sequence, timeout, action, recovers)
    if job.killed_at is None:
        return
    assert action != "report"
    kill = job.effects(effects.Kill)[0][1]
    saved = [e for _, e in job.effects(effects.SaveIncident) if e.incident == kill.incident][-1]
    assert not (saved.verdict.advisory or saved.verdict.crashed)
    # The simulation knows how the ranks stood, whatever the coordinator believes.
    still_s, busy, died, interrupted = job.truth
    recovers = recovers and any(beat.recovers for beat in saved.snapshot.beats.values())
    by_proof = saved.verdict.proven and not recovers and still_s["step"] >= 10
    suspects = {suspect.rank for suspect in saved.verdict.suspects}
    by_timeout = isinstance(timeout, float) and still_s["step"] >= timeout
    if by_timeout and saved.verdict.kind == "lagging_rank":
        stretch = 5 if suspects & busy else 1
        by_timeout = all(still_s[rank] >= stretch * timeout for rank in suspects)
    assert by_proof or by_timeout or (died and not interrupted and action != "kill")


@given(sequences, st.sampled_from([3.0, "auto"]), st.sampled_from([0.0, 1.0, 4.0, math.inf]))
def test_the_report_comes_before_the_kill(sequence, timeout, saving_s):
    job = play(sequence, timeout, "restart", saving_s=saving_s)
    assert (job.killed_at is None) == (job.decided_at is None)
    if job.killed_at is None:
        return
    kill = job.effects(effects.Kill)[0][1]
    before = [entry for _, entry in job.log[: job.log.index((job.killed_at, kill))]]
    own = [entry for entry in before if getattr(entry, "incident", None) == kill.incident]
    [note] = [entry for entry in own if getattr(entry, "note", None) == ActionDue("restart")]
    assert isinstance(own[0], effects.SaveIncident) and own[0].announce
    written = IncidentSaved(kill.incident, note.revision) in own
    assert written or job.killed_at - job.decided_at >= 5
    assert job.killed_at - job.decided_at < 5.3


@given(lasting_faults, st.floats(0, 1), actions, st.sampled_from([None, 0, 1]))
def test_one_fault_is_one_incident(fault, offset_s, action, final_status):
    sequence = [(("run", offset_s), 0), (fault, 18)]
    sequence += [] if final_status is None else [(("end", final_status), 0)]
    [incident] = play(sequence, 3.0, action, last_s=4).incidents
    culprits = {2, 3} if fault[0] == "cut" else {fault[1]}
    assert {suspect.rank for suspect in incident.suspects} == culprits


@given(st.lists(st.tuples(ranks, st.floats(0, 2), st.booleans()), max_size=5), actions)
def test_pauses_within_the_timeout_raise_no_alarm(pauses, action):
    sequence = [
        (("stick", rank, *((3 * seconds, "progress") if long else (seconds,))), 3 * seconds + 0.6)
        for rank, seconds, long in pauses
    ]
    job = play([*sequence, (("end",), 0)], 3.0, action)
    assert job.exited and not job.incidents and not job.kills
