"""Explains a disagreement by forward or backward passes that ran different parts of a model."""

from msgspec.structs import replace

from hangwatch.diagnosis import suspects
from hangwatch.diagnosis.causes import parties, parting
from hangwatch.diagnosis.causes.parties import is_from_backward
from hangwatch.diagnosis.reading import call_at, place
from hangwatch.model import Call, RankState, Snapshot
from hangwatch.model.causes import ModulesDiffer, Unreduced, Wrapper
from hangwatch.model.findings import Finding
from hangwatch.model.stacks import passes_through

_WRAPPERS: dict[str, Wrapper] = {
    "/deepspeed/": "deepspeed",
    "/fsdp/_fully_shard/": "fsdp2",
    "/_composable/fsdp/": "fsdp2",
    "/distributed/fsdp/": "fsdp",
    "/ddp_comm_hooks/": "ddp",
}
_ZERO_3 = "/deepspeed/runtime/zero/partitioned_param_coordinator.py"
_REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")


def modules_differ(snapshot: Snapshot, finding: Finding) -> Finding | None:
    """Find ranks that gather different weights of a sharded model, within one step."""
    sides = parties.where_it_began(finding)
    calls = [side.call for side in sides]
    wrapper = _wrapper(calls[0]) if calls[1:] else None
    if wrapper is None or len({(_wrapper(call), call.step) for call in calls}) > 1:
        return None
    states = [_fullest(snapshot, side.ranks) for side in sides]
    if all(call.op != "all_gather" for call in calls) or len({s.beat.phase for s in states}) > 1:
        return None
    if wrapper == "deepspeed" and not any(map(_shards_weights, states, calls)):
        return None
    if any(map(_starts_over, states, calls)) or not all(_is_in_model(states, c) for c in calls):
        return None
    generating = any(passes_through(s.process.stack, "/transformers/generation/") for s in states)
    cause = ModulesDiffer(
        tuple(sorted(parties.blamed(finding))), calls[0].step, wrapper, generating
    )
    return replace(parting.parted(snapshot, finding) or finding, cause=cause, step=cause.step)


def unreduced(snapshot: Snapshot, finding: Finding) -> Finding | None:
    """Blame the ranks that have run a backward pass without a reduction that the others made."""
    for side in parties.where_it_began(finding):
        call, other = side.call, _fullest(snapshot, side.ranks)
        wrapper = _wrapper(call)
        if wrapper is None or other.training is None or not is_from_backward(call):
            continue
        others = set(parties.involved(snapshot, finding)).difference(side.ranks)
        rest = [snapshot.ranks[rank] for rank in sorted(others)]
        if less := [s for s in rest if not s.abridged and _reduced_less(s, other, call)]:
            # A rank whose journal was not fetched is judged by those that stand where it does.
            alike = set(map(_position, less))
            states = less + [s for s in rest if s.abridged and _position(s) in alike]
            states.sort(key=lambda state: state.beat.rank)
            ranks = tuple(state.beat.rank for state in states)
            made = len(_reductions(less[0], call.channel, call.step))
            accumulates = other.training.passes > other.beat.step + 1
            cause = Unreduced(ranks, call, made, wrapper, accumulates)
            found = (suspects.at(state, call.site, "earlier") for state in states)
            return replace(parties.blaming(finding, cause, found), step=call.step)
    return None


def _position(state: RankState) -> tuple[object, ...]:
    return state.beat.step, *((c.channel, c.seq, c.site, c.elements) for c in state.calls[-1:])


def _wrapper(call: Call) -> Wrapper | None:
    """Return what made the call. DDP reduces from C++, right beneath the call of `backward`."""
    if not call.site:
        return None
    caller = call.site[-1]
    named = next((name for path, name in _WRAPPERS.items() if path in caller.file), None)
    direct = caller.user or caller.function == "backward"
    return named or (
        "ddp" if direct and call.op == "all_reduce" and is_from_backward(call) else None
    )


def _fullest(snapshot: Snapshot, ranks: tuple[int, ...]) -> RankState:
    """Return the state of one of the ranks, with its whole journal if any of them has that."""
    states = (snapshot.ranks[rank] for rank in ranks)
    return next((state for state in states if not state.abridged), snapshot.ranks[ranks[0]])


def _calls_in(state: RankState, channel: str, step: int) -> list[Call]:
    return [call for call in state.calls if call.step == step and call.channel == channel]


def _shards_weights(state: RankState, call: Call) -> bool:
    """Return whether this is ZeRO's stage 3, the only one that gathers before it reduces."""
    ops = [c.op for c in _calls_in(state, call.channel, call.step - 1) if _wrapper(c)]
    gathers_first = call.step > 1 and ops[:1] == ["all_gather"]
    return gathers_first or passes_through(state.process.stack, _ZERO_3)


def _starts_over(state: RankState, call: Call) -> bool:
    """Return whether the call begins another forward pass where a backward pass was due."""
    now, before = (_calls_in(state, call.channel, call.step - back) for back in (0, 1))
    index = now.index(call) if call in now else 0
    if not 0 < index < len(before) or not is_from_backward(before[index]):
        return False
    return (call.site, call.elements) == (now[0].site, now[0].elements)


def _is_in_model(states: list[RankState], call: Call) -> bool:
    """Return whether a pass through the model made the call, and not a save on one rank."""
    frame = place(call.site)
    if frame is not None and frame.function == "forward":
        return True
    return all(any(place(c.site) == frame for c in state.calls) for state in states) or (
        call.step == 0 and is_from_backward(call)
    )


def _reductions(state: RankState, channel: str, step: int) -> list[Call]:
    calls = _calls_in(state, channel, step)
    return [call for call in calls if call.op in _REDUCTIONS and is_from_backward(call)]


def _reduced_less(state: RankState, other: RankState, call: Call) -> bool:
    """Return whether the rank ran the pass in which `other` made the call, and reduced less."""
    if not _ran_the_pass(state, other, call.step):
        return False
    own = call_at(state, call.channel, call.seq)
    usual = _reductions(state, call.channel, call.step - 1)
    if own is not None and own.step == call.step and is_from_backward(own):
        # FSDP2 leaves the parameters without a gradient out of its reduction.
        smaller = own.op == call.op == "reduce_scatter" and (own.elements or 0) < (
            call.elements or 0
        )
        return smaller and all(earlier.elements != own.elements for earlier in usual)
    is_member = any(count.channel.key == call.channel for count in state.beat.counts)
    made = _reductions(state, call.channel, call.step)
    return is_member and (len(made) < len(usual) or not (usual or _is_in_backward(state)))


def _is_in_backward(state: RankState) -> bool:
    return any(frame.function == "_engine_run_backward" for frame in state.process.stack)


def _ran_the_pass(state: RankState, other: RankState, step: int) -> bool:
    """Return whether the rank has left out none of the backward passes up to the end of `step`."""
    own, theirs = state.training, other.training
    if own is None or theirs is None or own.pass_step < step:
        return False
    if other.beat.step == step:
        return own.passes >= theirs.passes
    in_past_steps = own.passes - (own.pass_step == state.beat.step)
    per_step = max(1, theirs.passes // (other.beat.step + 1))
    return state.beat.step > step and in_past_steps >= per_step * state.beat.step
