"""`hangwatch analyze` on dumps made by hand, both sound and damaged."""

import contextlib
import json
import os
import pickle
import random
import shutil

import pytest
from dumps import DONE, OPEN, dump, entry
from seeds import seeds

from hangwatch.cli.unwatched import examine
from hangwatch.diagnosis import diagnose
from hangwatch.runtime.errors import HangwatchError
from hangwatch.sources.dumps import folder

SEED = int(os.environ.get("TEST_FUZZ_SEED", "0"))
CASES = int(os.environ.get("TEST_FUZZ_CASES", "800"))


def analyze(tmp_path, dumps):
    for rank, one in dumps.items():
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(one))
    verdict = diagnose(folder.read(tmp_path, None))
    return verdict and (verdict.kind, [suspect.rank for suspect in verdict.suspects])


@pytest.mark.parametrize("odd", range(4))
@pytest.mark.parametrize(
    ("entries", "kind"),
    [
        ([DONE], "lagging_rank"),
        ([DONE, entry("all_reduce", 2, "scheduled", given=(2, 3))], "collective_mismatch"),
        ([DONE, entry("all_reduce", 2, "scheduled", taken=(5,))], "collective_mismatch"),
        (None, "missing_rank"),
    ],
    ids=["behind", "size", "output", "no dump"],
)
def test_the_odd_rank_is_named_whichever_file_it_has(tmp_path, odd, entries, kind):
    dumps = {rank: dump([DONE, OPEN]) for rank in range(4) if rank != odd}
    assert analyze(tmp_path, dumps | ({odd: dump(entries)} if entries else {})) == (kind, [odd])


def test_calls_that_match(tmp_path):
    assert analyze(tmp_path, {rank: dump([DONE]) for rank in range(4)}) is None
    stalled = {rank: dump([DONE, OPEN]) for rank in range(4)}
    assert analyze(tmp_path, stalled) == ("communication_stall", [])
    finished = {rank: dump([DONE, entry("all_reduce", 2)]) for rank in (0, 1, 3)}
    assert analyze(tmp_path, stalled | finished) == ("communication_stall", [2])


def test_buffers_that_begin_at_different_calls(tmp_path):
    history = [entry("all_reduce", seq, given=(seq,)) for seq in range(50, 60)]
    last = entry("all_reduce", 60, "started")
    dumps = {
        rank: dump([*history[rank:], last][: -1 if rank == 2 else None], first=99)
        for rank in range(4)
    }
    assert analyze(tmp_path, dumps) == ("lagging_rank", [2])


def test_ranks_that_make_one_call_from_different_lines_keep_their_own(tmp_path):
    library = {"name": "all_reduce", "filename": "/site-packages/lib.py", "line": 1}

    def at(line, one):
        return one | {"frames": [library, {"name": "main", "filename": "train.py", "line": line}]}

    for rank in range(3):
        (tmp_path / f"rank_{rank}").write_bytes(
            pickle.dumps(dump([at(5, DONE), at(7 + rank, OPEN)], 3))
        )
    states = folder.read(tmp_path, None).ranks.values()
    lines = [[call.site[0].line for call in state.calls] for state in states]
    assert lines == [[5, 7], [5, 8], [5, 9]]


def test_groups_in_opposite_order(tmp_path):
    calls = [entry("all_reduce", 1, "scheduled", group) for group in "ab"]
    groups = {"a": [0, 1, 2], "b": [0, 1, 2]}
    dumps = {rank: dump(calls[:: -1 if rank == 1 else 1], 3, **groups) for rank in range(3)}
    assert analyze(tmp_path, dumps) == ("deadlock", [1])


def test_a_batch_of_messages_has_the_state_of_the_entry_that_ends_it(tmp_path):
    def batch(number, state):
        parts = [
            entry(name, 0, "scheduled", "pp", message=number) for name in ("send 0->1", "recv 0<-1")
        ]
        return [*parts, entry("coalesced", 0, state, "pp", message=number)]

    peer = dump([DONE], pp=[1, 3])
    assert analyze(tmp_path, {1: dump([DONE, *batch(1, "completed")], pp=[1, 3]), 3: peer}) is None
    waiting = dump([DONE, *batch(1, "completed"), *batch(2, "started")], pp=[1, 3])
    assert analyze(tmp_path, {1: waiting, 3: peer}) == ("lagging_rank", [3])


def test_the_dumps_of_torch_2_3_number_their_groups_by_process(tmp_path):
    def old(number, name):
        one = {"pg_id": number, "seq_id": 1, "profiling_name": f"nccl:{name}", "input_sizes": [[4]]}
        return {"version": "1.4", "pg_config": {number: [0, 1, 2]}, "entries": [one]}

    dumps = {0: old(1, "all_reduce"), 1: old(2, "all_reduce"), 2: old(3, "broadcast")}
    assert analyze(tmp_path, dumps) == ("collective_mismatch", [2])


def sound_dumps():
    frames = [{"name": "main", "filename": "train.py", "line": 7}]
    batch = [entry(name, 0, "started", "pp", message=1) for name in ("send 0->1", "coalesced")]
    gather = entry("all_gather", 2, "scheduled", taken=(12,))
    return [
        json.loads(json.dumps(dump([one | {"frames": frames} for one in entries], 3, pp=[0, 2])))
        for entries in ([DONE, *batch, OPEN], [DONE, OPEN], [DONE, gather])
    ]


def outcome(tmp_path, files, as_json=False):
    """Anything but a text that can be printed, or a refusal, fails the test."""
    for rank, data in enumerate(files):
        (tmp_path / f"rank_{rank}").write_bytes(data)
    out = str(tmp_path / ".out") if as_json else None
    try:
        text = examine(folder.read(tmp_path, None), out, as_json)
    except HangwatchError:
        return "refused"
    finally:
        shutil.rmtree(tmp_path / ".out", ignore_errors=True)
    assert 0 < len(text.encode()) < 2**20
    return "read"


def serialise(dice, one):
    if dice.random() < 0.3:
        with contextlib.suppress(TypeError, ValueError):
            return json.dumps(one).encode()
    return pickle.dumps(one, 2)


def test_damaged_dumps_are_refused_or_read_and_never_crash(tmp_path):
    dice, outcomes = random.Random(SEED), set()
    for _ in seeds(CASES):
        files = [bytearray(serialise(dice, one)) for one in sound_dumps()[: dice.randint(1, 3)]]
        data = dice.choice(files)
        for _ in range(dice.randint(1, 3)):
            at, source = dice.randrange(len(data)), dice.randrange(len(data))
            patch = dice.choice([b"", dice.randbytes(1), data[source : source + 9]])
            data[at : at + dice.choice([1, len(patch)])] = patch
        outcomes.add(outcome(tmp_path, files))
    assert outcomes == {"refused", "read"}


NUMBERS = [0, 1, 2, 3, -1, 999, 2**31, 2**63 - 1, -(2**63), 2**64, 10**400, 10**5000]
NAMES = ["barrier", "coalesced", "ALLGATHER_coalesced", "recv 0<-0", "send 9->1", "recv", "scatter"]
TEXTS = [
    *("", "0", "pp", "completed", "\x1b[2J\n\0", "\udc80", "\ud800", "数据", "/", "x" * 10**5),
    *("[]", "[0]", "[2, 2, 1]", "[0, 5000]", "[-1]", "[999999999]", "[\u0663]"),
    *(f"{backend}:{name}" for backend in ("nccl", "gloo") for name in NAMES),
]
OTHERS = [
    None,
    True,
    1.5,
    float("nan"),
    b"x",
    [],
    {},
    [[]],
    [[2**62] * 60],
    [[2**62] * 999],
    [0, 0],
]


def spots(value):
    """Each container within, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from spots(value[key])


def test_absurd_values_are_refused_or_read_and_never_crash(tmp_path):
    dice, outcomes = random.Random(SEED), set()
    for _ in seeds(CASES):
        dumps = sound_dumps()[: dice.randint(1, 3)]
        for holder, key in dice.sample(
            [s for one in dumps for s in spots(one)], dice.randint(1, 4)
        ):
            alike = {int: NUMBERS, str: TEXTS}.get(type(holder[key]), OTHERS)
            holder[key] = dice.choice(alike if dice.random() < 0.9 else OTHERS)
        outcomes.add(
            outcome(tmp_path, [serialise(dice, one) for one in dumps], dice.random() < 0.3)
        )
    assert outcomes == {"refused", "read"}


@pytest.mark.parametrize(
    "swollen",
    [
        {"input_sizes": [[1] * 50] * 1000},
        {"frames": [{"name": "x" * 4000}] * 10},
    ],
    ids=lambda swollen: next(iter(swollen)),
)
def test_a_small_pickle_that_repeats_itself_into_a_huge_dump_is_refused(tmp_path, swollen):
    data = pickle.dumps({"version": "2.10", "entries": [DONE | swollen] * 10**4}, 2)
    assert len(data) < 10**5 and outcome(tmp_path, [data]) == "refused"


def test_one_absurd_member_does_not_make_a_million_of_every_group(tmp_path):
    one = dump([DONE, OPEN]) | {"pg_config": {"x": {"ranks": "[1048575]"}}}
    assert outcome(tmp_path, [pickle.dumps(one)] * 4) == "refused"
