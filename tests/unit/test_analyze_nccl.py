"""`hangwatch analyze` on dumps with the shape of NCCL's, which may list only unfinished calls."""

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


def test_only_the_status_shows_that_the_peers_have_finished_a_call(tmp_path):
    dumps = [active((87_760, 44_790), (87_760, 44_796))] * 4
    dumps[1] = active((87_748, 44_787), (87_760, 44_790))
    incident = reported(tmp_path, dumps)
    assert (blamed(incident), incident.waiting) == ([(1, None)], [0, 2, 3])
    assert "has not finished all_reduce f32[4] #87749" in incident.headline


def test_dumps_with_a_status_and_no_entries_still_show_who_is_behind(tmp_path):
    dumps = [active((9, 7), (9, 7 if rank == 3 else 8)) | {"entries": []} for rank in range(4)]
    assert (
        "rank 3 is behind; ranks 0-2 wait for it in call #8" in reported(tmp_path, dumps).headline
    )
    assert diagnose(read(tmp_path, [active((9, 7), (9, 7))] * 4)) is None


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
