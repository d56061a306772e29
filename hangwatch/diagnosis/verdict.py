"""Puts the lines of inquiry in order, the surest first, and completes the verdict."""

from collections import Counter

from hangwatch.diagnosis import (
    cycles,
    early,
    gpus,
    mismatch,
    nodes,
    replay,
    slowness,
    stacks,
    stalls,
)
from hangwatch.diagnosis.endings import Deaths, has_left
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.suspects import stuck_children
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import RankState, Snapshot, StackGroup, Verdict
from hangwatch.runtime import words


def may_prove(snapshot: Snapshot) -> bool:
    """Whether the journals alone show enough to be worth disturbing the ranks for stacks."""
    beats = snapshot.beats
    graph = Graph(beats)
    gone = [rank for rank, beat in beats.items() if beat.dead or beat.failed]
    if graph.on(gone) or graph.cycle(beats):
        return True
    creating = [r for r, s in snapshot.ranks.items() if s.calls and s.calls[-1].op == "new_group"]
    if len({snapshot.ranks[rank].calls[-1].elements for rank in creating}) > 1:
        return True
    return any(map(mismatch.may_hang, mismatch.find_all(snapshot, graph)))


def wrong_data(snapshot: Snapshot) -> list[Verdict]:
    """The mismatches after which the job has gone on, with wrong data."""
    return [_complete(snapshot, found, False, advisory=True) for found in mismatch.passed(snapshot)]


def explain_trend(snapshot: Snapshot) -> Verdict | None:
    if snapshot.trend is None or not any(state.periods for state in snapshot.ranks.values()):
        return None
    return _complete(snapshot, slowness.explain(snapshot, snapshot.trend), False, advisory=True)


def early_exit(snapshot: Snapshot) -> Verdict | None:
    finding = early.explain(snapshot)
    return None if finding is None else _complete(snapshot, finding, False, advisory=True)


def merged_stacks(snapshot: Snapshot, native: bool) -> tuple[list[StackGroup], list[str]]:
    """The stacks of a job that need not hang, the rarest first, and what is unknown of them."""
    groups = stacks.merge(snapshot, waiting=(), blamed=None)
    unknown = _blind_spots(snapshot, set(), with_stacks=True)
    plain = [r for r, s in snapshot.ranks.items() if not (s.process.native or s.beat.dead)]
    if native and plain:
        why = "py-spy could not read them; `hangwatch doctor` there tells why"
        unknown.append(f"the C frames of {words.ranks(plain)}: {why}")
    return groups, unknown


def diagnose(snapshot: Snapshot, graph: Graph | None = None) -> Verdict | None:
    """None unless a fault is proven, a deadline has passed, or the job has crashed.

    `graph` is that of the snapshot's beats, where the caller has it already.
    """
    if not snapshot.ranks:
        if snapshot.absence is None:
            return None
        return _complete(snapshot, nodes.absent(snapshot.absence, set()), snapshot.over)
    graph = graph or Graph(snapshot.beats)
    deaths = Deaths(snapshot, graph)
    finding = (
        deaths.first_failure(in_python=True)
        or mismatch.examine(snapshot, graph)
        or deaths.first_failure(in_python=False)
        or (
            _after_the_end(snapshot, deaths)
            if deaths.over
            else _among_the_living(snapshot, graph, deaths)
        )
    )
    finding = nodes.weigh(snapshot, finding, deaths.victims)
    if finding is None:
        return None
    if not (finding.proven or snapshot.stall or deaths.over or finding.kind == "node_lost"):
        return None
    return _complete(snapshot, finding, deaths.over)


def _after_the_end(snapshot: Snapshot, deaths: Deaths) -> Finding | None:
    if not deaths.victims:
        return None
    graph = deaths.graph
    awaited = graph.downstream(deaths.victims)
    if finding := deaths.without_cause():
        return finding
    if roots := graph.roots(awaited) - deaths.victims:
        finding = stalls.behind(snapshot, graph, roots)
    elif cycle := graph.cycle(awaited):
        finding = stalls.circular(snapshot, graph, cycle)
    else:
        return deaths.unexplained()
    gave_up = words.ranks(deaths.victims, "gave up waiting, and failed only for that")
    finding.evidence.append(words.sentence(gave_up))
    return finding


def _among_the_living(snapshot: Snapshot, graph: Graph, deaths: Deaths) -> Finding | None:
    stall = snapshot.stall
    ranks = set(stall.ranks) if stall else set(snapshot.ranks)
    roots = graph.roots(graph.downstream(ranks))
    gone = [rank for rank in sorted(roots & set(deaths.endings)) if has_left(snapshot.ranks[rank])]
    needed = [rank for rank in gone if snapshot.ranks[rank].beat.dead and deaths.needs(rank)]
    if stall is None and deaths.victims and snapshot.ranks.keys() <= deaths.endings.keys():
        return None  # Every rank is on its way out, so this will be a crash and no hang.
    if deaths.victims and (gone or stall) and (finding := deaths.without_cause()):
        return finding
    if needed:
        return deaths.departure(needed, proven=True)
    if stall and stall.looping:
        return stalls.looping(snapshot, ranks & set(snapshot.ranks))
    if finding := cycles.misnumbered(snapshot, graph, ranks):
        return finding
    cycle = graph.cycle(ranks)
    finding = stalls.circular(snapshot, graph, cycle) if cycle else None
    if stall is None or (finding is not None and finding.proven):
        return finding
    if gone and finding is None:
        return deaths.departure(gone, proven=False)
    if replay.uses_nccl(snapshot) and not (roots and _are_free(snapshot, roots)):
        finding = stalls.in_streams(snapshot, graph, ranks) or finding
    if finding is not None:
        return finding
    if roots:
        return stalls.behind(snapshot, graph, roots)
    live = {rank for rank in ranks & set(snapshot.ranks) if not snapshot.ranks[rank].beat.dead}
    if not snapshot.coverage.timing and not _hung(snapshot):
        return None
    return stalls.nobody_behind(snapshot, graph, live) if live else None


def _are_free(snapshot: Snapshot, ranks: set[int]) -> bool:
    """With no call in flight, nothing holds them up. A large world is then spared the replay."""
    states = snapshot.ranks
    free = all(rank in states and states[rank].in_flight is False for rank in ranks)
    return free and any(state.abridged for state in states.values())


def _hung(snapshot: Snapshot) -> bool:
    """By dumps whose counts are level. Gloo notes late that a call has finished."""
    states = snapshot.ranks.values()
    return (any if replay.uses_nccl(snapshot) else all)(state.in_flight for state in states)


def _complete(
    snapshot: Snapshot, finding: Finding, crashed: bool, advisory: bool = False
) -> Verdict:
    gpus.explain(snapshot, finding)
    blamed = {suspect.rank for suspect in finding.suspects if suspect.rank is not None}
    known = snapshot.ranks.keys()
    subjects = sorted(blamed & known or finding.waiting & known or known)
    beats = [snapshot.ranks[rank].beat for rank in subjects]
    phases = Counter(_phase_of(snapshot.ranks[rank]) for rank in subjects)
    phase = finding.phase or phases.most_common(1)[0][0]
    phase = "train" if advisory and phase == "shutdown" else phase  # It was found at the end.
    step = min((beat.step for beat in beats), default=0)
    step = step if finding.step is None else finding.step
    return Verdict(
        kind=finding.kind,
        phase=phase,
        proven=finding.proven,
        headline=finding.headline,
        suspects=finding.suspects,
        step=step if (step or phase == "train") and snapshot.coverage.steps else None,
        crashed=crashed,
        advisory=advisory,
        waiting=sorted(finding.waiting),
        calls=finding.calls,
        parting=finding.parting,
        evidence=finding.evidence,
        stacks=[]
        if advisory or not snapshot.coverage.stacks
        else stacks.merge(snapshot, finding.waiting, blamed),
        unknown=[
            *finding.unknown,
            *_blind_spots(snapshot, blamed, not advisory),
            *gpus.unknown(snapshot),
        ],
        advice=finding.advice,
        bad_nodes=finding.bad_nodes,
    )


def _phase_of(state: RankState) -> str:
    """A rank that has failed is shutting down, but its fault lies before that."""
    return state.ending.phase if state.ending and state.beat.failed else state.beat.phase


def _blind_spots(snapshot: Snapshot, blamed: set[int], with_stacks: bool) -> list[str]:
    states = snapshot.ranks
    lost = {beat.rank for node in snapshot.lost for beat in node.beats} - blamed
    unwatched = set(range(snapshot.size)) - set(states) - set(snapshot.unanswered) - blamed - lost
    stackless = {
        rank
        for rank, state in states.items()
        for process in (state.process, *(stuck_children(state) if rank in blamed else ()))
        if process.python and process.source is None and process.state != "dead"
        if with_stacks
    }
    unsure = {
        rank
        for rank, state in states.items()
        if with_stacks and state.in_flight is None and state.process.source == "agent"
        if any(count.channel.backend == "nccl" for count in state.beat.counts)
    }
    spots = [
        (unsure, "which calls of {} the GPU has finished: Flight Recorder's status does not tell"),
        (
            unwatched,
            "everything about {}: "
            + (
                "no dump"
                if snapshot.coverage.missing_rank == "no dump"
                else "no agent has reported"
            ),
        ),
        (set(snapshot.unanswered) | lost, "the state of {}: no answer came in time"),
        (stackless, "a stack in {}: the process does not answer, and py-spy could not read it"),
        ({r for r, s in states.items() if s.beat.broken}, "some collectives of {}: not recorded"),
    ]
    return [text.format(words.ranks(ranks)) for ranks, text in spots if ranks]
