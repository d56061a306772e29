"""The snapshot as data: its formats, its coverage and its evidence."""

import json

import msgspec
import pytest
from msgspec.structs import replace
from states import channel, reported, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import (
    DUMP_COVERAGE,
    Absence,
    Awaited,
    Coverage,
    Gpu,
    GpuReading,
    Snapshot,
    Unavailable,
    evidence,
)
from hangwatch.model.saved import UnreadableFileError, read_snapshot
from hangwatch.report import files, loading

WORLD = channel(range(2))
READING = GpuReading(1, Gpu("GPU-b", 1, xids=[79]))
FROM_THE_FUTURE = {"type": "infiniband", "host": "n1", "errors": 7}


def lagging(**fields):
    states = state(0, [(WORLD, "all_reduce", 5)]), state(1, line=8)
    return snapshot(*states, overdue=True, **fields)


def as_data(found):
    return json.loads(msgspec.json.encode(found))


def unversioned(found):
    return {name: value for name, value in as_data(found).items() if name != "format"}


def read(data):
    return read_snapshot(json.dumps(data).encode())


def test_a_snapshot_is_saved_with_its_format_and_read_back_unchanged():
    unread = Unavailable("gpu", "n1", "no NVIDIA driver", (0,))
    found = lagging(coverage=DUMP_COVERAGE, evidence=(READING, unread))
    assert as_data(found)["format"] == 1
    assert read(as_data(found)) == found


def test_format_0_gets_its_coverage_from_offline():
    assert read(unversioned(lagging())).coverage == Coverage()
    assert read({**unversioned(lagging()), "offline": True}).coverage == DUMP_COVERAGE


def test_format_0_gets_its_evidence_from_the_ranks():
    old = unversioned(lagging())
    old["ranks"]["0"]["no_gpu_because"] = "NVML does not answer"
    old["ranks"]["1"]["gpu"] = {"uuid": "GPU-b", "index": 1, "xids": [79]}
    assert read(old).evidence == (READING, Unavailable("gpu", "n1", "NVML does not answer", (0,)))


@pytest.mark.parametrize(
    ("text", "kind", "path", "builder"),
    [
        ("the file lock /tmp/a.lock, held by rank 0 (pid 100)", "lock", "/tmp/a.lock", None),
        ("the stale lock file /x/lock (no process is building)", "build", "/x/lock", None),
        ("an extension build by rank 0 (pid 100) (lock file /x/lock)", "build", None, "rank 0"),
        ("standard input", "stdin", None, None),
    ],
)
def test_format_0_has_a_lock_only_in_words(text, kind, path, builder):
    found = lagging()
    found.ranks[1].process.main.awaited = Awaited(text, kind)
    awaited = read(unversioned(found)).ranks[1].process.awaits
    assert (awaited.text, awaited.path, awaited.builder) == (text, path, builder)


def test_format_0_has_node_ranks_only_in_words():
    old = Snapshot(0, 0, {}, absence=Absence(["with --node-rank 2"], ["n1", "n2"], 3))
    assert read(unversioned(old)).absence == Absence([], ["n1", "n2"], 3, node_ranks=[2])


def test_a_newer_format_is_refused_with_the_remedy(tmp_path, capfd):
    newer = {"format": 2, "ranks": "in another layout"}
    with pytest.raises(UnreadableFileError, match="format 2; upgrade hangwatch"):
        read(newer)
    path = tmp_path / "snapshot-0001.json"
    path.write_text(json.dumps(newer))
    assert files._load_or_warn(loading.load_snapshot, path) is None
    assert f"{path} is left out: it has format 2" in capfd.readouterr().err


@pytest.mark.parametrize("data", [b"", b"[]", b'{"format": "1"}', b'{"world": 0}', b"\xff"])
def test_a_damaged_snapshot_is_refused(data):
    with pytest.raises(UnreadableFileError, match="damaged"):
        read_snapshot(data)


def test_evidence_with_an_unknown_tag_is_skipped_in_a_file_and_in_a_message():
    items = [FROM_THE_FUTURE, msgspec.to_builtins(READING)]
    assert read({**as_data(lagging()), "evidence": items}).evidence == (READING,)
    assert evidence.unpack(msgspec.msgpack.encode(items)) == [READING]
    assert evidence.unpack(b"\xc1") == []


def test_the_saved_snapshot_of_a_large_world_keeps_only_the_evidence_of_its_ranks():
    ranks = range(300)
    on_node = Unavailable("gpu", "n2", "no NVIDIA driver")
    readings = [GpuReading(rank, Gpu("GPU-a", 0)) for rank in ranks]
    unread = Unavailable("gpu", "n1", "NVML does not answer", (3, 299))
    states = (state(rank, abridged=True) for rank in ranks)
    kept = files.trimmed(snapshot(*states, evidence=(*readings, unread, on_node)))
    assert len(kept.ranks) == 256
    assert kept.evidence == (*readings[:256], replace(unread, ranks=(3,)), on_node)


def test_each_part_of_a_verdict_depends_on_its_own_part_of_the_coverage():
    def parts(**coverage):
        incident = reported(lagging(coverage=Coverage(**coverage)))
        return incident.step, bool(incident.stacks)

    assert parts() == (5, True)
    assert parts(steps=False) == (None, True)
    assert parts(stacks=False) == (5, False)


def test_rules_about_calls_do_not_run_where_calls_were_not_read():
    assert diagnose(lagging(coverage=Coverage(calls=False))) is None


def test_without_timing_only_an_unfinished_call_shows_a_hang():
    def kind(in_flight, **coverage):
        states = (state(r, [(WORLD, "all_reduce", 5)], in_flight=in_flight) for r in range(2))
        verdict = diagnose(snapshot(*states, overdue=True, coverage=Coverage(**coverage)))
        return verdict and verdict.kind

    assert kind(in_flight=False) == "communication_stall"
    assert kind(in_flight=False, timing=False) is None
    assert kind(in_flight=True, timing=False) == "communication_stall"


def test_a_missing_member_is_blamed_only_if_that_means_it_left_no_dump():
    states = [state(rank, [(channel(range(3)), "all_reduce", 5)]) for rank in range(2)]
    found = replace(snapshot(*states, overdue=True), size=3)
    assert diagnose(found) is None
    verdict = diagnose(replace(found, coverage=Coverage(missing_rank="no dump")))
    assert (verdict.kind, [suspect.rank for suspect in verdict.suspects]) == ("missing_rank", [2])
