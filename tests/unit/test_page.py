"""What the report page says."""

import html
import random
import re
from itertools import product

import msgspec
import pytest
from msgspec.structs import replace
from pages import LIMIT, hang, incident_of, mismatch, record_of, slowdown, stuck_job, with_suffix
from seeds import seeds
from simulation import Layout, Play
from states import at, channel, snapshot, state

from hangwatch.diagnosis import diagnose
from hangwatch.model import (
    Frame,
    Lost,
    ReportedSuspect,
    StackGroup,
    Stall,
)
from hangwatch.model.incident import NamedRanks
from hangwatch.model.record import Point
from hangwatch.report import page
from hangwatch.runtime import words


def said(rendered, section):
    """A section's words, as a screen reader has them."""
    [body] = re.findall(rf'<section id="{section}".*?</section>', rendered.decode(), re.S)
    body = re.sub(r"</?(span|code|b|bdi|i)\b[^>]*>", "", body)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_a_mismatch_is_aligned_with_more_context_than_the_text_has():
    rendered = page.render(*hang(mismatch()))
    assert "rank 2 (suspect) is at train.py:20 in main 20pass" in said(rendered, "verdict")
    calls = said(rendered, "calls")
    assert "call ranks 0-1 (waiting) rank 2 (suspect) #4 all_reduce" in calls
    assert "#10 ▶ differ here all_reduce f32[4] train.py:10, step 5 barrier train.py:20" in calls
    assert "rank 2 called barrier at train.py:20" in said(rendered, "waits")


def test_an_earlier_parting_is_marked_in_the_same_table():
    world = channel(range(3))
    usual = [(world, "all_reduce", 10, {"step": step}) for step in range(1, 31)]
    skipping = [*usual[:9], *usual[10:], (world, "barrier", 20, {"step": 30})]
    found = snapshot(state(0, usual), state(1, usual), state(2, skipping))
    calls = said(page.render(incident_of(found), found, None), "calls")
    marks = ["#10 ▶ parted here", "#11 ≠ unlike", "calls left out", "#30 ▶ differ here"]
    assert sorted(marks, key=calls.index) == marks and calls.count("Calls in group") == 1


def test_waits_are_folded_and_lead_to_the_suspect():
    rendered = page.render(*hang(stuck_job(512, 21)))
    waits = said(rendered, "waits")
    assert 'ranks 16-20,22-23 wait in all_reduce #413 in mesh dimension "tp"' in waits
    assert (
        '63 ranks ranks 5,13,29,37,...,509 wait in all_reduce #413 in mesh dimension "dp"' in waits
    )
    assert "441 ranks wait in" in waits and "or in 6 other calls" in waits
    # Abridged ranks join the side whose last call is theirs.
    calls = said(rendered, "calls")
    assert "ranks 5,13,29,37,...,509 (waiting) rank 21 (suspect) #407" in calls
    assert "#413 ▶ waiting here all_reduce bf16[16777216] train.py:97, step 412 not called" in calls
    stacks = said(rendered, "stacks")
    assert stacks.count("train(model, loader)") == 1
    assert "data.py:88 __getitem__ ◀ here record = self.shard.read(length)" in stacks


def test_ranks_that_a_saved_snapshot_leaves_out_keep_their_node_and_role():
    incident, found, record = hang(stuck_job(512, 21))
    found = msgspec.structs.replace(found, ranks={rank: found.ranks[rank] for rank in range(32)})
    rendered = page.render(incident, found, record)
    ranks = said(rendered, "ranks")
    assert "512 ranks on 64 nodes suspect 1 rank waiting 511 ranks" in ranks
    assert "gpu-0002 16 (waiting)" in ranks and "21 (suspect)" in ranks and "63 nodes" in ranks
    assert "ranks 32-511 wait, directly or through others" in said(rendered, "waits")
    assert "whose calls are not in the snapshot" in said(rendered, "calls")
    assert "more wait in each call than is shown" in said(rendered, "waits")


def test_a_rank_that_is_left_out_does_not_pass_for_absent_at_the_rendezvous():
    joining = channel(range(4), kind="init")
    found = snapshot(*(state(r, [(joining, "init_process_group", 5)][: r < 3]) for r in range(4)))
    for one in found.ranks.values():
        one.beat.epoch = 0
    incident = incident_of(replace(found, stall=Stall((0, 1, 2, 3), 31.0, 30.0)))
    del found.ranks[2]
    assert said(page.render(incident, found, None), "waits").endswith("init_process_group rank 3")


def test_a_lost_node_is_on_the_map():
    found = stuck_job(16, 12)
    beats = [found.ranks.pop(rank).beat for rank in range(8, 16)]
    lost, unanswered = [Lost("gpu-0001", 40.0, beats)], [found.ranks.pop(7).beat.rank]
    found = msgspec.structs.replace(found, lost=lost, unanswered=unanswered)
    ranks = said(page.render(incident_of(found), found, None), "ranks")
    assert "gpu-0001 blamed as a whole 8 (suspect)" in ranks and "node unknown 7 (unheard)" in ranks


@pytest.mark.parametrize("ranks", [range(0, 40, 2), [2 * n * n for n in range(20)]])
def test_a_list_that_is_cut_short_is_not_blamed_as_a_whole(ranks):
    incident = incident_of(mismatch(), waiting=[])
    incident.suspects = [ReportedSuspect(rank=rank) for rank in ranks[:8]]
    incident.stacks = [StackGroup(words.ranks(ranks), "", (at(1),), ranks=NamedRanks.of(ranks))]
    assert "(suspect)" not in said(page.render(incident, None, None), "stacks")


@pytest.mark.parametrize("has", list(product((True, False), repeat=3)))
def test_what_is_lacking_is_said_to_be(has):
    parts = [part if given else None for part, given in zip(hang(mismatch()), has, strict=True)]
    rendered = page.render(*parts)
    assert ("Unknown" in said(rendered, "setup")) != has[2]
    assert ("no record" in said(rendered, "course")) != has[2]
    assert ("HANG in train" in said(rendered, "verdict")) == has[0]
    assert ("no rank is recorded" in said(rendered, "ranks")) != any(has)
    if has[0]:
        assert "differ here" in said(rendered, "calls")
        assert ("no snapshot" in said(rendered, "calls")) != has[1]


def test_the_top_tells_how_things_stand():
    def top(incident=None, **fields):
        return said(page.render(incident, None, record_of(2, **fields)), "verdict")

    assert top().startswith("No incident so far The job was running")
    assert top(ended="now").startswith("No incident The job ended after 412 steps")
    assert top(ended="now", failed=True).startswith("Failed")
    assert top(incident_of(mismatch(), resolved=True)).startswith("Resolved: HANG")
    assert "Not proven" in top(incident_of(stuck_job(8, 1))) and "Not" not in top(
        hang(mismatch())[0]
    )


def test_no_reading_is_unknown_and_never_zero():
    rendered = page.render(None, None, record_of(2, gpu=False))
    assert "GPU use Unknown" in said(rendered, "course") and "0%" not in said(rendered, "course")
    rendered = page.render(*slowdown())
    [line] = re.findall(r'class="gpu-line" d="(.*?)"', rendered.decode())
    assert line.count("M") == 2 and "V100" not in line
    course = said(rendered, "course")
    assert "slower from step 30 incident at step 110" in course
    assert "train.py:7 pass 100 ms 800 ms" in course
    assert "2 unknown 1,410 MHz unknown unknown Xid 79; throttled: heat" in course


@pytest.mark.parametrize(
    ("points", "words"),
    [
        ([Point(0, 0.0, 0.0)], "other ranks is unknown"),
        ([Point(1, float("nan"), 0.0)], "no step was timed"),
        ([Point(n % 5, 1.0, 2.0, float("inf"), -1.0) for n in range(9)], "fall back"),
        ([Point(n, 90.0 if n == 1 else 0.5, 0.0) for n in range(1, 99)], "up to 90 s"),
        ([Point(n, 1.0, 0.0) for n in range(5000)], "Only 500 points"),
    ],
)
def test_odd_records_are_drawn_within_the_plot(points, words):
    rendered = page.render(None, None, replace(record_of(2), points=points))
    assert words in said(rendered, "course")
    for path in re.findall(r'class="part-\w+" d="(.*?)"', rendered.decode()):
        assert all(0 <= float(y) <= 220 for y in re.findall(r"V([^HZ]+)", path))


def test_every_generated_fault_is_drawn_as_the_verdict_has_it():
    kinds = set()
    for seed in seeds(80):
        dice = random.Random(seed)
        layout = Layout(dice, dice.choice(["gloo", "nccl"]))
        layout.inject_fault(dice)
        play = Play(layout, dice)
        list(play.run())
        found = play.snapshot(overdue=play.hung)
        if diagnose(found) is None:
            continue
        incident = incident_of(found)
        kinds.add(incident.kind)
        for rendered in (page.render(incident, found, None), page.render(incident, None, None)):
            marked = re.findall(r"(\d+) \(suspect\)", said(rendered, "ranks"))
            assert set(map(int, marked)) == {s.rank for s in incident.suspects}, seed
            assert (b'class="ring"' in rendered) == (incident.kind == "deadlock"), seed
        assert "No verdict" in said(page.render(None, found, None), "verdict")
    assert kinds >= {"deadlock", "collective_mismatch", "lagging_rank", "rank_exited"}


def test_the_size_is_bounded_whatever_the_texts():
    long = '"' * 3000  # The character that grows most when it is escaped.
    incident, found, record = with_suffix(hang(stuck_job(64, 21)), long)
    frames = tuple(Frame(long, line, long, True, long) for line in range(1000))
    incident.stacks = [
        StackGroup(f"rank {n}", long, frames[n:], notable=n % 2 == 0, ranks=NamedRanks.of([n]))
        for n in range(500)
    ]
    incident.suspects += [
        ReportedSuspect(rank=n, host=long, file=long, line=n, code=long, details=[long] * 50)
        for n in range(500)
    ]
    incident.evidence = incident.unknown = incident.advice = incident.notes = [long] * 500
    record.nodes = {f"{n}{long}": [(8 * n, 8 * n + 8, 1)] for n in range(2048)}
    record.nodes["endless"] = [(0, 1, 0), (-(10**12), -(10**12) + 2, 1)]
    record.setup = {f"{n}{long}": long for n in range(500)}
    found = msgspec.structs.replace(found, size=16384)
    rendered = page.render(incident, found, record)
    assert len(rendered) < LIMIT
    assert "more places are left out" in said(rendered, "verdict")
    assert re.search("frames left out.*more stacks left out, of 250", said(rendered, "stacks"))
    assert "400 more lines left out" in said(rendered, "setup")
