"""Reading saved incidents: those of revision 0, and those beside an unreadable file."""

import json
import random

import msgspec
import pytest
from msgspec.structs import replace
from pages import hang, incident_of, mismatch, stuck_job
from simulation import Layout, Play

from hangwatch.diagnosis import diagnose
from hangwatch.model import ReportedSuspect, from_runs
from hangwatch.model.calls import MAX_RANKS
from hangwatch.model.incident import NamedRanks
from hangwatch.model.old_incident import parse_ranks
from hangwatch.model.saved import read_incident
from hangwatch.model.status import Dump
from hangwatch.report import files, page, text
from hangwatch.report.page.roles import listed
from hangwatch.report.wording.suspects import _VERBS
from hangwatch.runtime import words

TYPED_FIELDS = {"revision", "role", "name", "meaning", "ranks", "shape", "cells", "channel"}
TYPED_FIELDS |= {"group", "seq", "column_ranks", "row_ranks"}


def without_typed_fields(value):
    """Return the JSON of an incident or a dump as the first release wrote it."""
    found = json.loads(
        msgspec.json.encode(value),
        object_hook=lambda fields: {k: v for k, v in fields.items() if k not in TYPED_FIELDS},
    )
    return json.dumps(found).encode()


def generated_faults():
    yield stuck_job(512, 21)
    for seed in range(40):
        dice = random.Random(seed)
        layout = Layout(dice, dice.choice(["gloo", "nccl"]))
        layout.inject_fault(dice)
        play = Play(layout, dice)
        list(play.run())
        if diagnose(found := play.snapshot(overdue=play.hung)):
            yield found


def test_an_incident_of_revision_0_gives_the_same_text_and_page():
    shapes = set()
    for found in generated_faults():
        new = incident_of(found)
        old = read_incident(without_typed_fields(new))
        shapes.add(old.calls and old.calls.shape)
        assert text.render(old, full=True) == text.render(new, full=True)
        for snapshot in (found, None):
            assert page.render(old, snapshot, None) == page.render(new, snapshot, None)
    assert shapes == {None, "sides", "cycle"}


def test_every_verb_of_revision_0_gets_its_meaning():
    newer = ("slow gpu", "running", "awaited", "timed out", "cut off")
    verbs = {meaning: verb for meaning, verb in _VERBS.items() if meaning not in newer}
    suspects = [ReportedSuspect(rank=0, verb=verb) for verb in verbs.values()]
    old = read_incident(without_typed_fields(incident_of(mismatch(), suspects=suspects)))
    assert [suspect.meaning for suspect in old.suspects] == list(verbs)


def test_the_words_of_a_current_incident_are_not_parsed():
    incident = incident_of(mismatch())
    incident.stacks = [replace(group, who="rank 9") for group in incident.stacks]
    assert incident.stacks and read_incident(files.as_json(incident)) == incident


def test_ranks_are_read_back_as_they_were_written():
    chance = random.Random(3)
    for _ in range(500):
        runs = [range(a := chance.randrange(99), a + 40, chance.randint(1, 20)) for _ in range(2)]
        ranks = {*runs[0], *(200 + rank for rank in runs[1] if runs[0][0] % 2)}
        shown, more = listed(parse_ranks(words.ranks(ranks, "wait")))
        assert shown <= ranks and len(shown) + more == len(ranks)


def test_a_long_label_shows_the_same_ranks_whether_it_is_parsed_or_typed():
    ranks = [2 * n * n for n in range(20)]
    assert listed(NamedRanks.of(ranks)) == (set(ranks[:8]), 12)
    assert listed(parse_ranks(words.ranks(ranks))) == (set(ranks[:8]), 12)


def test_a_label_cannot_name_more_ranks_than_a_job_can_have():
    named = parse_ranks("ranks 999999999," + "0-999999999," * 99)
    assert len(named.runs) <= 16 and max(from_runs(named.runs)) == MAX_RANKS - 1


def test_a_dump_from_the_first_release_is_shown_in_full():
    dump = Dump(512, incident_of(stuck_job(512, 21)).stacks, [])
    old = msgspec.json.decode(without_typed_fields(dump), type=Dump)
    assert old != dump and text.render_dump("7", old) == text.render_dump("7", dump)


@pytest.mark.parametrize("name", ["snapshot-0001.json", "job.json"])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_bytes(b'{"size'), "it is damaged ("),
        (lambda path: path.mkdir(), "it cannot be read (Is a directory)"),
    ],
)
def test_an_unreadable_file_is_named_and_the_page_is_written(tmp_path, capfd, name, spoil, reason):
    incident, found, record = hang(mismatch())
    files.save(tmp_path, None, incident, found)
    files.write(tmp_path / "job.json", msgspec.json.encode(replace(record, incidents=[1])))
    (tmp_path / name).unlink()
    [path] = files.rebuild_pages(tmp_path, None, None)
    without_it = path.read_bytes()
    assert capfd.readouterr().err == "", "a file that was never written is no problem"

    path.unlink()
    spoil(tmp_path / name)
    assert files.rebuild_pages(tmp_path, None, None) == [path] and path.read_bytes() == without_it
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith(f"hangwatch: {tmp_path / name} is left out: {reason}")
