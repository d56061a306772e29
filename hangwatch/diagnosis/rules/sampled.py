"""Rules for a snapshot that has stack samples and no counts of calls, as `attach` gives.

A few seconds of samples cannot tell a hang from one slow call, so no finding here is proven.
"""

from msgspec.structs import replace

from hangwatch.diagnosis import gpus, motion, processes, suspects
from hangwatch.diagnosis.activity import SampledJob, is_held_up
from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.endings import fate
from hangwatch.diagnosis.reading import place
from hangwatch.diagnosis.rules.communication import first_collective
from hangwatch.diagnosis.sequences import minority, sides
from hangwatch.model import Kind, RankState, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.sample_reasons import (
    NotSeenToMove,
    SeenIdle,
    SeenInDifferentCalls,
    SeenLeft,
    SeenStuck,
    SeenWaiting,
    WaitingRanks,
    WaitPlace,
)
from hangwatch.model.samples import ThreadSamples
from hangwatch.model.suspects import (
    ChildHeldUp,
    Fact,
    InState,
    InThread,
    Polling,
    Suspect,
    ThreadAt,
)

_MESSAGES = ("send", "recv", "send_object_list", "recv_object_list", "new_group", "split_group")
_MAX_THREADS = 3


def stopped_ranks(context: RuleContext) -> Finding | None:
    """Blame ranks that a signal or a debugger has stopped, even while others still move."""
    states = context.snapshot.ranks
    stopped = {rank for rank, state in states.items() if state.process.state == "stopped"}
    return _blame_stuck(context.sampled, stopped) if stopped else None


def left_while_needed(context: RuleContext) -> Finding | None:
    """Blame ranks that have exited or left their script, if the others wait or are all idle."""
    job, states = context.sampled, context.snapshot.ranks
    exited, left = sorted(job.exited), sorted(job.ranks("left"))
    needed = job.waiting or job.ranks("idle") == states.keys()
    if job.moves or not needed or not (exited or left):
        return None
    host = next(iter(states.values())).beat.host
    blamed = [Suspect(rank, "exited", host) for rank in exited]
    fates = {}
    for rank in left:
        state = states[rank]
        assert state.ending is not None
        fates[rank] = fate(state.ending)
        threads = [(t.name, place(t.stack)) for t in state.process.threads if not t.main]
        alive = [ThreadAt(name, frame) for name, frame in threads if frame][:_MAX_THREADS]
        blamed.append(_with_facts(suspects.ended(state, state.ending), *alive))
    unexplained = tuple(s.rank for s in blamed if s.place is None and s.rank is not None)
    return Finding(
        "rank_exited",
        SeenLeft(tuple(exited), fates, _common_wait_place(job)),
        tuple(blamed),
        waiting=job.waiting,
        gaps=(gaps.WhyLeft(unexplained),) if unexplained else (),
    )


def stuck_ranks(context: RuleContext) -> Finding | None:
    """Blame the ranks that make no progress and wait for no other rank."""
    job = context.sampled
    # A rank that polls is most often waiting for a stuck one.
    ranks = job.ranks("stuck") or job.ranks("polls") or job.ranks("left")
    if job.may_work or not ranks:
        return None
    return _blame_stuck(job, ranks - _waiting_for_locks(job, ranks) or ranks)


def different_calls(context: RuleContext) -> Finding | None:
    """Blame the minority when the ranks are blocked in different calls.

    Every rank must be seen in a call. Otherwise a rank on another node, or an earlier call in a
    GPU's queue, could be what holds all of them up.
    """
    job, states = context.sampled, context.snapshot.ranks
    if job.may_work or not job.complete or job.ranks("calls") != states.keys():
        return None
    found = _waiting_sides(job)
    if len(found) < 2:
        return None
    odd = minority([list(side.ranks) for side in reversed(found)])
    messages = any(side.place.call in _MESSAGES for side in found)
    return Finding(
        "deadlock" if messages else "collective_mismatch",
        SeenInDifferentCalls(found, messages),
        tuple(suspects.stuck(states[rank])[0] for rank in odd),
        waiting=job.waiting,
        gaps=(gaps.EqualSides() if len(odd) == len(states) else gaps.SameGroup(),),
    )


def waiting_ranks(context: RuleContext) -> Finding | None:
    """Report ranks that wait, when nothing shows whom they wait for."""
    job, snapshot = context.sampled, context.snapshot
    if job.may_work or not job.waiting:
        return None
    found = _waiting_sides(job)
    if snapshot.size == 1:
        return Finding("all_stalled", SeenWaiting(found), suspects.of_ranks(snapshot, job.waiting))
    whole_world = job.complete and job.waiting == snapshot.ranks.keys()
    first = first_collective(snapshot, snapshot.ranks.values()) if _are_joining(job) else None
    unknown: tuple[gaps.Gap, ...] = ()
    if job.ranks("gpu"):
        unknown = (gaps.HiddenByGpu(),)
    elif whole_world:
        unknown = (gaps.WhyAllWait(),)
    reason = SeenWaiting(found, whole_world, first)
    return Finding("communication_stall", reason, waiting=job.waiting, gaps=unknown)


def still_with_faulty_gpu(context: RuleContext) -> Finding | None:
    """Report a job with a faulty GPU unless it was seen to move. A busy rank may only spin."""
    faulty = any(gpu.faulty for gpu in gpus.by_rank(context.snapshot).values())
    if context.sampled.moves or not faulty:
        return None
    return Finding("communication_stall", NotSeenToMove())


def idle_ranks(context: RuleContext) -> Finding | None:
    """Report a job that has no stacks, and in which nothing uses the CPU."""
    job, ranks = context.sampled, context.snapshot.ranks
    if job.may_work or job.ranks("idle") != ranks.keys():
        return None
    return Finding("all_stalled", SeenIdle(tuple(ranks)), gaps=(gaps.WhichIdleRank(),))


def _blame_stuck(job: SampledJob, ranks: set[int]) -> Finding:
    states = [job.snapshot.ranks[rank] for rank in sorted(ranks)]
    kind: Kind = "all_stalled" if ranks == job.snapshot.ranks.keys() else "lagging_rank"
    reason = SeenStuck(
        processes.summarise(states),
        behind_thread=any(_other_thread_with_gil(job, state) for state in states),
        others_wait=_common_wait_place(job),
        exited=job.sampling.exited,
    )
    others = job.ranks("stuck", "polls", "idle") - ranks
    return Finding(
        "missing_rank" if _are_joining(job) else kind,
        reason,
        tuple(suspect for state in states for suspect in _stuck_suspects(job, state)),
        waiting=job.waiting,
        gaps=(gaps.SameCause(tuple(sorted(others))),) if others else (),
    )


def _stuck_suspects(job: SampledJob, state: RankState) -> list[Suspect]:
    """Return a stuck rank and its stuck children, with what only the samples show of the rank."""
    own, *children = suspects.stuck(state)
    if thread := _other_thread_with_gil(job, state):
        facts = (InThread(thread.name), InState("gil"))
        own = suspects.at(state, motion.usual_stack(thread), "current", facts)
    if job.activities[state.beat.rank].kind == "polls":
        own = _with_facts(own, Polling())
    if state.process.main is None:
        held = filter(is_held_up, state.children)
        own = _with_facts(own, *(ChildHeldUp(c.pid, c.awaited, c.state == "disk") for c in held))
        own = replace(own, meaning="current")  # It has no recorded line to be "last seen" at.
    return [own, *children]


def _with_facts(suspect: Suspect, *facts: Fact) -> Suspect:
    return replace(suspect, facts=(*suspect.facts, *facts))


def _other_thread_with_gil(job: SampledJob, state: RankState) -> ThreadSamples | None:
    holder = motion.gil_holder(job.samples(state.process))
    return None if holder is None or holder.main else holder


def _waiting_for_locks(job: SampledJob, ranks: set[int]) -> set[int]:
    """Return those of the ranks that wait for a lock or a pipe which another of them holds."""
    states = job.snapshot.ranks
    family = [(rank, p) for rank in ranks for p in (states[rank].process, *states[rank].children)]
    owners = {process.pid: rank for rank, process in family}
    return {
        rank
        for rank, process in family
        if process.awaits and any(owners.get(pid, rank) != rank for pid in process.awaits.holders)
    }


def _are_joining(job: SampledJob) -> bool:
    return {job.activities[rank].call for rank in job.waiting} == {"init_process_group"}


def _wait_place(job: SampledJob, rank: int) -> WaitPlace:
    frame = place(job.snapshot.ranks[rank].process.stack)
    return WaitPlace(job.activities[rank].call or None, frame.location if frame else None)


def _common_wait_place(job: SampledJob) -> WaitPlace | None:
    places = {_wait_place(job, rank) for rank in job.waiting}
    return places.pop() if len(places) == 1 else None


def _waiting_sides(job: SampledJob) -> tuple[WaitingRanks, ...]:
    """Group the waiting ranks by all of the user's frames: two branches may call one helper."""
    states = job.snapshot.ranks
    keys = {
        rank: (job.activities[rank], tuple(f for f in states[rank].process.stack if f.user))
        for rank in sorted(job.waiting)
    }
    return tuple(WaitingRanks(tuple(side), _wait_place(job, side[0])) for side in sides(keys)[::-1])
