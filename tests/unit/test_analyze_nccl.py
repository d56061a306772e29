"""`hangwatch analyze` on dumps with the shape of NCCL's, which may list only unfinished calls."""

import json
import pickle

import pytest
from dumps import DONE, OPEN, dump, entry
from states import blamed

from hangwatch.diagnosis import diagnose, wrong_data
from hangwatch.report import render
from hangwatch.sources.dumps import folder

GROUPS = {"35": [0, 1, 2, 3], "72": [0, 1, 2, 3]}
NUMBERS = {"0": 0, "35": 5, "72": 11}  # Each process numbers its groups for the status.


def read(tmp_path, dumps, prefix="rank_"):
    for rank, one in enumerate(dumps):
        (tmp_path / f"{prefix}{rank}").write_bytes(pickle.dumps(one))
    return folder.read(tmp_path, None)


def reported(tmp_path, dumps):
    snapshot = read(tmp_path, dumps)
    return render(diagnose(snapshot), snapshot)


def active(finished, issued, started=None, numbers=NUMBERS):
    """Return a dump with only the unfinished calls. The counts are of groups 35 and 72."""
    entries, rows = [], {"0": (194, -1, 194)}
    for group, done, last, begun in zip(GROUPS, finished, issued, started or (-1, -1), strict=True):
        rows[group] = (last, begun, done)
        for seq in range(done + 1, last + 1):
            one = entry("all_reduce", seq, "started" if seq <= begun else "scheduled", group)
            entries.append(one | {"pg_id": numbers[group]})
    fields = [f"last_{what}_collective" for what in ("enqueued", "started", "completed")]
    status = {str(numbers[name]): dict(zip(fields, row, strict=True)) for name, row in rows.items()}
    return dump(entries, first=194_104, **GROUPS) | {"pg_status": status}


def without_entries(one):
    return {key: value for key, value in one.items() if key != "entries"}


def on_nccl2(one):
    """Return the dump as torch 2.16 writes it, whose status counts `op_id` from 0."""
    for made in one["entries"]:
        made["profiling_name"] = made["profiling_name"].replace("nccl:", "nccl2:")
        made["op_id"] = made["collective_seq_id"] - 1
    for row in one.get("pg_status", {}).values():
        row.update({name: max(number - 1, -1) for name, number in row.items()})
    return one


@pytest.mark.parametrize("op", ["scatter", "gather"])
def test_a_healthy_scatter_or_gather_is_no_mismatch(tmp_path, op):
    root = entry(op, 1) | {"output_sizes": [[4]] * 4}
    snapshot = read(tmp_path, [dump([one]) for one in (root, *[entry(op, 1, taken=(0,))] * 3)])
    assert (diagnose(snapshot), wrong_data(snapshot)) == (None, [])


def test_a_scatter_into_a_tensor_of_another_size_is_one(tmp_path):
    root = entry("scatter", 1, "scheduled") | {"output_sizes": [[4]] * 4}
    others = [entry("scatter", 1, "scheduled", given=(size,), taken=(0,)) for size in (4, 5, 4)]
    incident = reported(tmp_path, [dump([one]) for one in (root, *others)])
    assert (incident.kind, blamed(incident)) == ("collective_mismatch", [(2, None)])


@pytest.mark.parametrize("status", ["as its peers'", "numbered otherwise", "missing"])
def test_a_rank_without_entries_is_behind_at_the_calls_true_number(tmp_path, status):
    numbers = {"0": 0, "35": 4, "72": 5} if status == "numbered otherwise" else NUMBERS
    dumps = [active((88_683, 45_264), (88_683, 45_267))] * 4
    dumps[2] = active((88_683, 45_264), (88_683, 45_264), numbers=numbers)
    if status == "missing":  # Its ring holds only the calls of another group.
        dumps[2] = dump([entry("all_reduce", 194)], first=9000, **GROUPS)
    incident = reported(tmp_path, dumps)
    assert (incident.kind, blamed(incident)) == ("lagging_rank", [(2, None)])
    assert "all_reduce #45265" in incident.headline


def test_nccl2s_status_counts_from_zero(tmp_path):
    dumps = [active((9, 7), (9, 7 if rank == 2 else 8)) for rank in range(4)]
    incident = reported(tmp_path, map(on_nccl2, dumps))
    assert incident.headline.startswith(
        "rank 2 is behind; ranks 0-1,3 wait for it in all_reduce #8"
    )


def test_nccl2s_status_tells_that_an_unmarked_call_has_finished(tmp_path):
    dumps = [active((9, 7), (9, 8)) for _ in range(4)]
    for one in dumps:
        one["pg_status"]["11"]["last_completed_collective"] = 8
    assert diagnose(read(tmp_path, map(on_nccl2, dumps))) is None


@pytest.mark.parametrize("op", ["all_gather", "reduce_scatter"])
def test_an_uneven_list_on_nccl2_is_no_mismatch(tmp_path, op):
    own, each = ("input", "output") if op == "all_gather" else ("output", "input")
    sizes = [[1], [2], [3], [4]]
    calls = [entry(op, 1) | {f"{own}_sizes": [size], f"{each}_sizes": sizes} for size in sizes]
    snapshot = read(tmp_path, [on_nccl2(dump([one])) for one in calls])
    assert (diagnose(snapshot), wrong_data(snapshot)) == (None, [])


def test_a_status_that_lags_behind_the_entries_is_no_hang(tmp_path):
    """torch lists no call as unfinished, but its watchdog has yet to see the last one end."""
    dumps = [active((9, 7), (9, 8)) | {"entries": []} for _ in range(4)]
    assert diagnose(read(tmp_path, dumps)) is None


@pytest.mark.parametrize("calls", [30, 90_000])
def test_the_row_of_another_group_is_not_taken_for_a_rank_that_numbers_otherwise(tmp_path, calls):
    dumps = [active((calls, 45_264), (calls, 45_265))] * 4
    dumps[2] = active((calls, 45_264), (calls, 45_264), numbers={"0": 0, "35": 11, "72": 12})
    dumps[2]["pg_config"]["80"] = {"ranks": "[2]"}  # It has no row, so the order tells nothing.
    incident = reported(tmp_path, dumps)
    assert incident.headline.startswith("rank 2 is behind") and "#45265" in incident.headline


ROW = {"last_enqueued_collective": 8, "last_completed_collective": 7}


@pytest.mark.parametrize(
    "status",
    [
        None,
        [ROW],
        {"11": None},
        {"11": {}},
        {"x": ROW},
        {"11": ROW | {"last_enqueued_collective": "many"}},
        {"11": ROW | {"last_enqueued_collective": 2**70}},
        {"11": ROW | {"last_completed_collective": -5}},
        {"11": ROW | {"last_completed_collective": 900}},
    ],
)
def test_a_damaged_status_does_not_cost_the_entries(tmp_path, status):
    dumps = [active((9, 7), (9, 7 if rank == 2 else 8)) for rank in range(4)]
    incident = reported(tmp_path, [one | {"pg_status": status} for one in dumps])
    assert incident.headline.startswith("rank 2 is behind") and "#8" in incident.headline


def test_the_status_of_a_json_dump_has_its_numbers_as_text(tmp_path):
    for rank in range(4):
        one = without_entries(active((9, 7), (9, 7 if rank == 3 else 8)))
        for row in one["pg_status"].values():
            row.update({name: str(number) for name, number in row.items()})
        (tmp_path / f"rank_{rank}.json").write_text(json.dumps(one))
    assert blamed(diagnose(folder.read(tmp_path, None))) == [(3, None)]


def test_the_call_that_most_ranks_wait_in_is_listed_first(tmp_path):
    dumps = [active((9, 7), (9 + (rank == 0), 7 + (rank != 2))) for rank in range(4)]
    for one in dumps:
        one["pg_config"]["35"] = {"ranks": "[0, 2]"}
    assert reported(tmp_path, dumps).evidence[0].startswith("Ranks 0-1,3 called")


def test_only_the_status_shows_that_the_peers_have_finished_a_call(tmp_path):
    dumps = [active((87_760, 44_790), (87_760, 44_796))] * 4
    dumps[1] = active((87_748, 44_787), (87_760, 44_790))
    incident = reported(tmp_path, dumps)
    assert (blamed(incident), incident.waiting) == ([(1, None)], [0, 2, 3])
    assert "has not finished all_reduce f32[4] #87749" in incident.headline


def test_dumps_with_a_status_and_no_entries_still_show_who_is_behind(tmp_path):
    dumps = [without_entries(active((9, 7), (9, 7 if rank == 3 else 8))) for rank in range(4)]
    assert (
        "rank 3 is behind; ranks 0-2 wait for it in call #8" in reported(tmp_path, dumps).headline
    )
    assert diagnose(read(tmp_path, [active((9, 7), (9, 7))] * 4)) is None


def test_a_rank_of_which_the_status_tells_nothing_is_not_taken_to_be_behind(tmp_path):
    dumps = [without_entries(active((9, 7), (9, 8))) for _ in range(4)]
    for one in dumps:
        one["pg_config"]["72"] = {"ranks": "[1, 2, 3]"}
    dumps[0]["pg_status"] = {}
    incident = reported(tmp_path, dumps)
    assert (incident.kind, incident.suspects) == ("communication_stall", [])


def test_the_numbers_of_messages_in_a_status_are_not_taken_for_collectives(tmp_path):
    stuck = entry("all_reduce", 195, "scheduled", message=14_000)
    dumps = [active((9, 7), (9, 7)) for _ in range(4)]
    dumps[1]["pg_status"]["0"] = {
        "last_enqueued_collective": 14_000,
        "last_completed_collective": 14_000,
    }
    for rank in (0, 2, 3):
        dumps[rank]["entries"] = [stuck | {"record_id": 9000}]
    incident = reported(tmp_path, dumps)
    assert (incident.kind, blamed(incident)) == ("lagging_rank", [(1, None)])


def test_start_events_name_the_gpu_that_has_not_reached_the_call(tmp_path):
    dumps = [active((9, 7), (9, 8), started=(9, 7 if rank == 2 else 8)) for rank in range(4)]
    incident = reported(tmp_path, dumps)
    assert (incident.kind, blamed(incident)) == ("lagging_rank", [(2, None)])
    assert incident.headline.startswith("rank 2 is stuck on its GPU, after call #7")
    dumps[2] = active((9, 7), (9, 8))  # Timing is off on this rank alone.
    assert reported(tmp_path, dumps).kind == "communication_stall"


def test_torchs_own_dumps_are_found_among_the_other_files_in_its_cache(tmp_path):
    (tmp_path / "kernel_86").write_text("compiled")
    dumps = [dump([DONE] if rank == 1 else [DONE, OPEN]) for rank in range(4)]
    assert blamed(diagnose(read(tmp_path, dumps, "comm_lib_trace_rank_"))) == [(1, None)]
