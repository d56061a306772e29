"""Blames the ranks on which an exception has ended the thread whose call the others wait for."""

from hangwatch.diagnosis import callers, suspects
from hangwatch.diagnosis.causes import parties
from hangwatch.diagnosis.endings import is_peer_error
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Snapshot
from hangwatch.model.causes import CallerDied
from hangwatch.model.findings import Finding
from hangwatch.model.suspects import InThread, Raised


def caller_died(snapshot: Snapshot, finding: Finding) -> Finding | None:
    """Find the cycle's ranks whose main threads have gone on without the thread that died."""
    if finding.kind != "deadlock":
        return None
    states = (snapshot.ranks[rank] for rank in parties.involved(snapshot, finding))
    died = {s.beat.rank: s.thread_error for s in states if s.thread_error is not None}
    if not died:
        return None
    graph = Graph(snapshot.beats)
    owing = {
        rank: (name, error)
        for rank, (name, error) in died.items()
        if callers.family(name) in callers.owing_families(snapshot, graph, rank)
        if not is_peer_error(error)
    }
    if not owing:
        return None
    found = (
        suspects.at(snapshot.ranks[rank], error.stack, "raised", [Raised(error), InThread(name)])
        for rank, (name, error) in owing.items()
    )
    return parties.blaming(finding, CallerDied(tuple(owing), *owing[min(owing)]), found)
