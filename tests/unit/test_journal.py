"""What the agent writes is what the relay reads, and damage is never believed."""

import json
import os
import random
import struct
from collections import Counter
from zlib import crc32

import pytest
from msgspec import msgpack
from seeds import seeds
from states import CHANNEL

from hangwatch.agent import layout
from hangwatch.agent.journal import Journal
from hangwatch.agent.layout import encode, runs
from hangwatch.model import MAX_RANKS, RankHeartbeat, RankState, Step
from hangwatch.node import states
from hangwatch.node.journal import JournalReader
from hangwatch.node.tracker import RankTracker
from hangwatch.probes.frames import FrameBuilder
from hangwatch.transport import wire


@pytest.fixture
def ends(tmp_path):
    path = tmp_path / "1-1.journal"
    journal = Journal(str(path), {})
    reader = JournalReader(path)
    yield journal, journal.define("channel", {"world": "w", "channel": CHANNEL}), reader
    reader.close()


def test_the_ring_keeps_the_latest_calls(ends):
    journal, channel, reader = ends
    total = 2 * layout.RING_RECORDS + 5
    for size in range(total):
        journal.issue(channel, 0, journal.name("all_reduce"), size, journal.name("torch.int64"))
    calls = reader.recent_calls(3)
    assert [(c.seq, c.elements, c.dtype) for c in calls] == [
        (n + 1, n, "int64") for n in range(total - 3, total)
    ]
    assert [count.issued for count in reader.counts("w", 1)] == [total]


def test_a_rejected_call_never_happened(ends):
    journal, channel, reader = ends
    journal.issue(channel, 0, journal.name("broadcast"))
    journal.retract(channel)
    assert (reader.recent_calls(9), reader.counts("w", 1)) == ([], [])
    journal.issue(channel, 0, journal.name("barrier"))
    assert [(call.seq, call.op) for call in reader.recent_calls(9)] == [(1, "barrier")]


def test_a_full_heap_refuses_and_keeps_what_it_has(ends):
    journal, channel, reader = ends
    journal.issue(channel, 0, journal.name("barrier"))
    numbers = [journal.define("site", [("x" * 9999, 1, "f")]) for _ in range(200)]
    assert numbers[0] == 1 and numbers[-1] == 0
    assert [call.op for call in reader.recent_calls(9)] == ["barrier"]


def test_damaged_records_are_dropped(ends, tmp_path):
    journal, channel, reader = ends
    for _ in range(200):
        journal.issue(channel, 0, journal.name("all_reduce"), 64)
    sound, dice = set(reader.recent_calls(999)), random.Random(0)
    (tmp_path / "1-1.journal").chmod(0o600)
    with open(tmp_path / "1-1.journal", "r+b", buffering=0) as file:
        for _ in range(50):
            file.seek(layout.RING_START + dice.randrange(200 * layout.RECORD_SIZE))
            file.write(dice.randbytes(3))
    assert set() < set(reader.recent_calls(999)) < sound


def test_runs_give_back_their_ranks():
    dice = random.Random(0)
    for _ in range(300):
        ranks = dice.sample(range(40), dice.randrange(20))
        assert [rank for run in runs(ranks) for rank in range(*run)] == sorted(ranks)
    assert runs(list(range(3, 131072, 8))) == [(3, 131068, 8)]


def test_the_agents_json():
    value = {"a": [1, 2.5, None, True, ('"\n训\x1b',)], "inf": float("inf"), "file": "x\udcff"}
    expected = {"a": [1, 2.5, None, True, ['"\n训\x1b']], "inf": None, "file": "x\\udcff"}
    assert json.loads(encode(value)) == expected


def test_only_a_whole_message_of_this_version_is_decoded():
    data = wire.encode(wire.StateRequest(7, ["a"], True))
    assert wire.decode(data) == wire.StateRequest(7, ["a"], True)
    assert wire.decode(b"\x7f" + data[1:]) is None
    assert [wire.decode(data[:size]) for size in range(len(data))] == [None] * len(data)


NUMBERS = [0, 1, 2, -1, 7, 4095, 2**31, 2**63 - 1, 2**64 - 1, 2**64, -(2**70)]
ABSURD = [*NUMBERS, 1e308, -1e308, 0.5, None, True, "", "a/b/c", "1/pair/0:9>x/", "\0训", [], {}]
ROWS = [["/app/train.py", 3, "main"]]
ERROR = {"text": "E", "causes": [], "stack": ROWS}
PLAN = {"done": 1, "total": 9, "source": "max_steps", "stack": ROWS, "dry": None}
SLOTS = {
    layout.IDENTITY_SLOT: {
        "pid": os.getpid(),
        "parent": None,
        "key": "w",
        "rank": 0,
        "size": 2,
        "epoch": 1,
        "variable": None,
        "asked": ["w", 0],
        "recovers": False,
        "versions": {"torch": "2"},
        "user": ["/app/"],
        "library": [],
        "frameworks": ["torch"],
    },
    layout.SAMPLE_SLOT: {
        "at": 5.0,
        "since": [1, 0],
        "phase": None,
        "flags": ["fetching"],
        "place": ROWS,
        "bar": {"label": "", "n": 1, "total": 2, "left_s": 1.0},
        "collections": 0,
    },
    layout.DECLARED_SLOT: {"phase": "train", "timeout_s": 9.0},
    layout.ENDING_SLOT: {
        "how": "return",
        "at": 6.0,
        "status": 0,
        "stack": ROWS,
        "error": ERROR,
        "phase": "train",
        "plan": PLAN,
    },
    layout.THREAD_ERROR_SLOT: {"thread": "t", "at": 1.0, "error": ERROR},
    layout.VARIABLES_SLOT: {"NCCL_ALGO": "ring"},
}
DEFINITIONS = [
    {"number": 1, "channel": {"world": "w", "channel": CHANNEL}},
    {"number": 2, "channel": {"world": "w", "channel": CHANNEL | {"kind": "pair"}}},
    {"number": 1, "site": ROWS},
    {"number": 1, "name": "all_reduce"},
]


def warped(value, dice):
    if dice.random() < 0.04:
        return dice.choice(ABSURD)
    if isinstance(value, dict):
        return {name: warped(part, dice) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [warped(part, dice) for part in value]
    if isinstance(value, (int, float)) and dice.random() < 0.15:
        return dice.choice([*NUMBERS, value + 7 * dice.randrange(9)])
    return value


def framed(value):
    data = json.dumps(value).encode()
    return struct.pack(layout.FRAME, len(data), crc32(data)) + data


def sealed(form, order, dice):
    """A record with a valid checksum, whose numbers are small, extreme or any."""
    words = (
        b"\0" * 4,
        b"\0" * 4,
        b"\1\0\0\0",
        b"\1\0\0\0",
        b"\xff" * 4,
        b"\0\0\x80\x7f",
        b"\0\0\0?",
    )
    size = struct.calcsize(form) - 8
    data = struct.pack("<Q", order) + b"".join(dice.choices(words, k=size // 4))
    return data + struct.pack("<I", crc32(data))


def scribbles(dice, turn, heap):
    """Where to write what, for one more state of a journal."""
    order = dice.choice([turn, turn, 2**64 - 1])
    counters = [dice.choice([0, 1, 2**64 - 1]) for _ in range(8)]
    counters[layout.PHASE - 1] = dice.randrange(len(layout.PHASES) + 1)
    counters[layout.CALLS - 1] = counters[layout.TIMED - 1] = order
    yield 0, layout.MAGIC + struct.pack("=8Q", *counters)
    for slot, value in SLOTS.items():
        yield slot[0], framed(warped(value, dice))
    heap += framed(warped(dice.choice(DEFINITIONS), dice))
    yield layout.HEAP_START, heap
    yield layout.CHANNELS_START, dice.randbytes(24 * layout.CHANNEL_NUMBERS)
    at = layout.RING_START + order % layout.RING_RECORDS * layout.RECORD_SIZE
    yield at, sealed(layout.RECORD, order, dice)
    at = layout.STEPS_START + order % layout.STEP_RECORDS * layout.STEP_SIZE
    yield at, sealed(layout.STEP_RECORD, order, dice)
    if dice.random() < 0.3:
        yield dice.randrange(dice.choice([200, layout.HEAP_START])), dice.randbytes(40)


def test_whatever_a_journal_holds_becomes_a_sound_message(tmp_path):
    seen = Counter()
    for seed in seeds(50):
        dice, path = random.Random(seed), tmp_path / f"{os.getpid()}-{seed}.journal"
        heap = bytearray(b"".join(map(framed, DEFINITIONS[: seed % 5])))
        watched = None
        with open(path, "wb", buffering=0) as file:
            for turn in range(1, 30):
                for at, data in scribbles(dice, turn, heap):
                    os.pwrite(file.fileno(), data, at)
                if dice.random() < 0.05:
                    file.truncate(dice.randrange(layout.HEAP_START))
                try:
                    watched = watched or RankTracker(path, "host", 0.0)
                except ValueError:
                    seen["refused"] += 1
                    continue
                watched.poll(turn, frozenset())
                beat, steps = watched.heartbeat(turn), watched.take_steps()
                reading = states.read(watched, turn, 64)
                [state] = states.complete(tmp_path, [reading], frozenset(), False, False)
                state.periods = [watched.history.period(0, 2**64, FrameBuilder(watched.identity))]
                state.line_samples = watched.history.by_step.line_samples(
                    FrameBuilder(watched.identity)
                )
                message = [beat, steps, state, watched.setup()]
                kind = tuple[RankHeartbeat, list[Step], RankState, dict[str, str]]
                assert msgpack.decode(msgpack.encode(message), type=kind)[:2] == (beat, steps)
                assert beat.pid == os.getpid()
                assert all(count.channel.size <= MAX_RANKS for count in beat.counts)
                seen.update(steps=len(steps), calls=len(state.calls), counts=len(beat.counts))
        watched.close()
    assert min(seen[what] for what in ("refused", "steps", "calls", "counts")) >= 10, seen
