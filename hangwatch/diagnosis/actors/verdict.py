"""Makes the verdict on a snapshot of a Ray job's processes."""

from msgspec.structs import replace

from hangwatch.diagnosis import processes, stacks, suspects
from hangwatch.diagnosis.actors import holds
from hangwatch.diagnosis.actors.graph import ActorGraph, Runner, cycle
from hangwatch.diagnosis.actors.holds import Hold
from hangwatch.diagnosis.endings import fate
from hangwatch.diagnosis.reading import place
from hangwatch.model import Ending, Kind, RankState, Snapshot, Thread, gaps
from hangwatch.model.actor_reasons import ActorsHeld, HoldKind, Hop, WorkerDied
from hangwatch.model.findings import Finding, Verdict
from hangwatch.model.suspects import Raised, RayName, Suspect

_MAX_HOPS, _MAX_WORK = 6, 64
_KINDS: dict[HoldKind, Kind] = {
    "stuck": "lagging_rank",
    "cycle": "deadlock",
    "queued": "missing_rank",
    "unseen": "all_stalled",
    "uncalled": "deadlock",
    "raised": "rank_exited",
    "returned": "rank_exited",
    "absent": "missing_rank",
}


def diagnose_actors(snapshot: Snapshot) -> Verdict | None:
    """Return the verdict on the stalled processes, or on a dead one if none is stalled."""
    states = {state.beat.id: state for state in snapshot.actors}
    if not snapshot.stalled:
        return _death(snapshot.actors[0])
    graph = ActorGraph(state.beat for state in snapshot.actors)
    start = [graph.main(states[one].beat) for one in snapshot.stalled if one in graph.processes]
    if not start:
        return None
    hold = holds.find(graph, start)
    blamed: dict[str, Runner] = {}
    for runner in hold.suspects:  # A process is a suspect once, at the first of its tasks.
        blamed.setdefault(runner.beat.id, runner)
    views = [_view(states[id], runner) for id, runner in blamed.items()]
    hops = _hops(hold, states)
    guessed = hold.guessed and (len(blamed) > 1 or hold.path.get(hold.suspects[0]) is None)
    reason = ActorsHeld(
        hold.kind,
        tuple(map(_name, blamed.values())),
        processes.summarise(views),
        hops,
        tuple(hold.work[:_MAX_WORK]),
        tuple(map(_name, hold.idle)),
        guessed,
    )
    nobody_waits = hold.kind == "stuck" and not (hops or hold.work)
    found = (one for view in views for one in _suspects(view, hold.kind))
    finding = Finding(
        "all_stalled" if nobody_waits else _KINDS[hold.kind],
        reason,
        tuple(found),
        hold.is_proven,
        gaps=(*([gaps.UnawaitedTask()] if guessed else []), *_unseen(hold)),
    )
    on_path = {runner.beat.id: runner for runner in reversed(hold.path) if runner.task is not None}
    others = [_view(states[id], runner) for id, runner in on_path.items() if id not in blamed]
    asked = [view for view in others[::-1] if view.process.threads]
    return _verdict(finding, views, asked, max(state.beat.step for state in snapshot.actors))


def _verdict(
    finding: Finding, blamed: list[RankState], others: list[RankState], step: int
) -> Verdict:
    phase = blamed[0].beat.phase
    return Verdict(
        findings=(finding,),
        phase=phase,
        step=step if step or phase == "train" else None,
        crashed=isinstance(finding.reason, WorkerDied),
        stacks=stacks.merge_by_name(blamed, others),
    )


def _death(state: RankState) -> Verdict:
    ending = state.ending or Ending("unknown", 0.0, state.beat.phase)
    finding = Finding(
        "rank_exited",
        WorkerDied(RayName.of(state.beat), fate(ending)),
        (suspects.ended(state, ending),),
        proven=True,
        gaps=(gaps.CauseOfDeath(),) if ending.how == "unknown" and ending.status is None else (),
    )
    return _verdict(finding, [state], [], state.beat.step)


def _unseen(hold: Hold) -> list[gaps.Gap]:
    return [gaps.UnseenWorker()] if hold.kind == "unseen" else []


def _name(runner: Runner) -> RayName:
    return replace(RayName.of(runner.beat), task=runner.task.name if runner.task else "")


def _view(state: RankState, runner: Runner) -> RankState:
    """Return the state with this task's stack as that of the main thread."""
    stack = state.task_stacks.get(runner.task.id) if runner.task else None
    if stack is None:
        return state
    threads = [Thread("MainThread", stack, main=True)]
    threads += [one for one in state.process.threads if not one.main and one.stack != stack]
    process = replace(state.process, threads=threads, parties=(), awaited=None)
    return replace(state, process=process, task_stacks={})


def _suspects(state: RankState, how: HoldKind) -> list[Suspect]:
    if how == "returned":  # Its stack now shows only Ray's own loop.
        return [suspects.at(state, state.calls[-1].site if state.calls else (), "last call")]
    if how == "raised" and (error := state.task_error):
        return [suspects.at(state, error.stack, "raised", [Raised(error)])]
    return suspects.stuck(state)


def _hops(hold: Hold, states: dict[str, RankState]) -> tuple[Hop, ...]:
    """Return the waits that lead to the first suspect, and those of a cycle after it."""
    first, pairs = hold.suspects[0], list[tuple[Runner, Runner | None]]()
    if hold.kind in ("queued", "unseen"):
        first = next((one for one in hold.path if one.queued or one.unseen), first)
    elif hold.kind == "uncalled" or hold.idle:
        first = next(iter(hold.idle), None) or next(o for o in hold.path if o.misses_peers)
    elif hold.guessed and hold.path.get(first) is None:  # Show the waits as far as they go.
        first = next((one for one, waiter in hold.path.items() if waiter and one.is_parked), first)
    runner = first
    while (waiter := hold.path.get(runner)) is not None and len(pairs) <= len(hold.path):
        pairs.insert(0, (waiter, runner))
        runner = waiter
    if hold.kind == "cycle":
        members, passed, runner = set(cycle(hold.path)), set(), first
        while runner not in passed:
            passed.add(runner)
            onward = next(o for o in runner.awaited + runner.peers if o in members)
            pairs.append((runner, onward))
            runner = onward
    elif first.queued or first.unseen or first.misses_peers:
        pairs.append((first, None))
    shown = pairs if len(pairs) <= _MAX_HOPS else [pairs[0], *pairs[1 - _MAX_HOPS :]]
    return tuple(_hop(waiter, target, states[waiter.beat.id]) for waiter, target in shown)


def _hop(waiter: Runner, target: Runner | None, state: RankState) -> Hop:
    in_group = waiter.misses_peers if target is None else target not in waiter.awaited
    collective = waiter.beat.last_call[1] if waiter.beat.last_call else "a collective"
    call = collective if in_group or waiter.task is None else waiter.task.call
    frame = place(processes.stuck_stack(_view(state, waiter)))
    return Hop(_name(waiter), call, frame, _name(target) if target else None)
