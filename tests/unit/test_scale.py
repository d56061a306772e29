"""The parts that keep the messages, memory and text of a very large job small."""

import random

from msgspec.structs import replace
from states import beat, channel

from hangwatch.coordinator.core.step_history import StepHistory
from hangwatch.coordinator.core.worlds import Worlds
from hangwatch.model import Step
from hangwatch.model.record import MAX_POINTS
from hangwatch.node.pacing import HeartbeatPacer
from hangwatch.runtime import words
from hangwatch.transport import wire


def test_keepalives_hold_every_ranks_age_within_a_second_and_never_older_than_it_is():
    chance, group = random.Random(7), channel(range(8))
    pacer, worlds = HeartbeatPacer(0.5), Worlds()
    pacer.on_ack(wire.Ack(wire.SendPolicy(heartbeat_s=64, quiet_s=3)))
    moved_at, calls, heartbeats = [0.0] * 8, [0] * 8, 0
    for now in range(1, 600):
        for rank in range(8):
            if rank != now // 100 or now % 100 < 50:  # Each in turn sticks for 50 s.
                moved_at[rank], calls[rank] = now - chance.random(), calls[rank] + 1
        beats = [
            beat(rank, [(group, calls[rank])], size=8, progress_age_s=now - moved_at[rank])
            for rank in range(8)
        ]
        sent = pacer.choose(wire.Heartbeat("n1", "n1", beats), False, now)
        message = wire.decode(wire.encode(sent))
        if isinstance(message, wire.Keepalive):
            worlds.note_movement(message, now)
        else:
            worlds.update("n1", message.beats, now)
            heartbeats += 1
        for rank, known in worlds.all[0].beats(now).items():
            assert -1e-9 <= beats[rank].progress_age_s - known.progress_age_s <= 1
            assert known.progress_age_s < 12 or known.counts == beats[rank].counts
    assert heartbeats < 60


def test_a_months_step_history_takes_bounded_memory_and_keeps_its_shape():
    history, step = StepHistory(), Step(0, 0, 1.0)
    for number in range(1, 20_001):
        history.add(replace(step, number=number, length_s=1.0 if number <= 10_000 else 3.0))
    points = history.points()
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS
    assert (points[0].length_s, points[-1].length_s, points[-1].step) == (1.0, 3.0, 20_000)
    assert points[0].gpu is None


def test_ranks_at_a_stride_are_written_short():
    assert words.ranges(range(5, 4096, 8)) == "5,13,...,4093"
    assert words.ranges({*range(0, 800, 8)} - {400}) == "0,8,...,392,408,416,...,792"
