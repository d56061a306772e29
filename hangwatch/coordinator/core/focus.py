"""Chooses the ranks of a large world whose full call histories a verdict may need.

Fetching every rank's journal would take minutes. The odd ranks are fetched in full, along with
enough ordinary ones to outvote them, and of the rest only the last call is fetched.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankHeartbeat, Snapshot
from hangwatch.model.findings import Verdict
from hangwatch.model.reasons import CallStalled, GpuStuck

SMALL_WORLD = 256  # In a world of up to this many ranks, every rank is fetched in full.
_FEW = 32
_SMALL_GROUP = 16


def choose(beats: Mapping[int, RankHeartbeat], graph: Graph, late: list[int]) -> set[int]:
    """Return the ranks to fetch in full. `late` are the stragglers, if there are any."""
    ended = (rank for rank, beat in beats.items() if beat.dead or beat.left)
    first_ended = sorted(ended, key=lambda rank: -beats[rank].quiet_s)[:_FEW]
    roots = sorted(graph.roots(rank for wait in graph.waits for rank in wait.laggards))[:_FEW]
    dissenters, majority = _by_digest(graph)
    rare, usual = _by_position(beats)
    odd = [
        rank for rank in (*late[:_FEW], *dissenters, *first_ended, *roots, *rare) if rank in beats
    ]
    chosen = {*odd, *majority, *usual}
    chosen.update(wait.waiters[0] for wait in graph.on(odd)[:_FEW])
    chosen.update(wait.waiters[0] for wait in graph.waits[:_FEW])
    for rank in odd[:4]:  # A small group has no majority unless all of it is fetched.
        for count in beats[rank].counts[:_SMALL_GROUP]:
            if count.channel.size <= _SMALL_GROUP:
                chosen.update(count.channel.members)
    return chosen & beats.keys()


def worth_a_second_look(verdict: Verdict, snapshot: Snapshot) -> set[int]:
    """Return the ranks at which the GPUs' waits end, if their full calls may narrow the verdict.

    Heartbeats do not show a stuck GPU, so `choose` cannot have picked these ranks beforehand.
    """
    reasons = (finding.reason for finding in verdict.findings)
    ends = {
        rank for one in reasons if isinstance(one, (CallStalled, GpuStuck)) for rank in one.ranks
    }
    lacking = len(ends) <= SMALL_WORLD and any(snapshot.ranks[rank].abridged for rank in ends)
    return ends if lacking else set()


def may_prove(graph: Graph) -> bool:
    """Return whether the heartbeats show enough to be worth reading a large world's journals."""
    beats = graph.beats
    gone = [r for r, beat in beats.items() if beat.dead or beat.failed or beat.phase == "shutdown"]
    creating = (beat.last_call and beat.last_call[1] == "new_group" for beat in beats.values())
    return bool(graph.on(gone) or graph.cycle(beats) or any(creating) or _by_digest(graph)[0])


def recent_dissenters(graph: Graph) -> list[int]:
    """Return some ranks whose digest agreed with their group's at an earlier call, but not now.

    A difference lasts for ever, so one that goes further back need not be why the ranks wait. One
    in a call that is still open is always recent.
    """
    found = _by_open_call(graph.beats)[0]
    for by_marks in _uneven_marks(graph):
        usual = max(by_marks, key=lambda marks: len(by_marks[marks]))
        for marks, ranks in by_marks.items():
            same_call = marks[0] >> 32 == usual[0] >> 32
            if same_call and marks[0] != usual[0] and not set(usual).isdisjoint(marks):
                found += ranks[:_FEW]
    return found


def _uneven_marks(graph: Graph) -> Iterator[dict[tuple[int, ...], list[int]]]:
    """Yield the ranks by their marks, for each channel on which these are not all alike.

    A rank has no marks if Flight Recorder has its calls. `_by_open_call` compares such ranks.
    """
    for counts in graph.counts.values():
        if len({count.marks for count in counts.values()} - {()}) > 1:
            by_marks: dict[tuple[int, ...], list[int]] = {}
            for rank, count in counts.items():
                if count.marks:
                    by_marks.setdefault(count.marks, []).append(rank)
            yield by_marks


def _by_digest(graph: Graph) -> tuple[list[int], list[int]]:
    """Return some ranks whose calls differ from their group's, and more that agree with it."""
    dissenters, majority = _by_open_call(graph.beats)
    for by_marks in _uneven_marks(graph):
        few, many = _by_call(by_marks, _FEW - len(dissenters))
        dissenters, majority = dissenters + few, majority + many
    return dissenters, majority


def _by_open_call(beats: Mapping[int, RankHeartbeat]) -> tuple[list[int], list[int]]:
    """Return the same for the unfinished calls that the relays have read from Flight Recorder."""
    by_marks: dict[tuple[int, ...], list[int]] = {}
    for rank, beat in beats.items():
        if beat.open_marks:
            by_marks.setdefault(beat.open_marks, []).append(rank)
    return _by_call(by_marks, _FEW)


def _by_call(
    by_marks: Mapping[tuple[int, ...], list[int]], wanted: int
) -> tuple[list[int], list[int]]:
    """Split the ranks at each call whose marks differ, until `wanted` dissenters are found."""
    by_call: dict[int, dict[int, list[int]]] = {}
    for marks, ranks in by_marks.items():
        for mark in marks:
            by_call.setdefault(mark >> 32, {}).setdefault(mark, []).extend(ranks)
    dissenters: list[int] = []
    majority: list[int] = []
    for digests in by_call.values():
        if len(digests) > 1 and len(dissenters) < wanted:
            few, many = _split(digests.values())
            dissenters, majority = dissenters + few, majority + many
    return dissenters, majority


def _by_position(beats: Mapping[int, RankHeartbeat]) -> tuple[list[int], list[int]]:
    alike: dict[object, list[int]] = {}
    for rank, beat in beats.items():
        position = (beat.step, beat.phase, beat.place, *[count.issued for count in beat.counts])
        alike.setdefault(position, []).append(rank)
    return _split(alike.values())


def _split(sides: Iterable[list[int]]) -> tuple[list[int], list[int]]:
    """Return some ranks of each smaller side, and enough of the largest side to outvote them."""
    *smaller, largest = sorted(sides, key=len) or [[]]
    few = list(islice((rank for side in smaller for rank in side[: _FEW // 4]), _FEW))
    return few, largest[: 2 * len(few) + 2]
