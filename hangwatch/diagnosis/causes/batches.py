"""Explains a disagreement by a loader that has run out on some ranks, while the others train on."""

from msgspec.structs import replace

from hangwatch.diagnosis.causes import parties
from hangwatch.diagnosis.endings import is_own_failure
from hangwatch.model import Call, RankState, Snapshot
from hangwatch.model.causes import FewerBatches, SkippedBatch
from hangwatch.model.findings import Finding
from hangwatch.model.ranks import Training
from hangwatch.model.suspects import CaughtEarlier, Suspect


def fewer_batches(snapshot: Snapshot, finding: Finding) -> Finding | None:
    """Find ranks whose loaders gave them fewer batches than others have read."""
    others, ended = _loaders(snapshot, finding)
    short = {rank: batches for rank, batches in ended.items() if batches < others.batches}
    if not short:
        return None
    return replace(finding, cause=FewerBatches(tuple(short), short[min(short)], others.batches))


def skipped_batch(snapshot: Snapshot, finding: Finding) -> Finding | None:
    """Find ranks that have read as many batches as the others, and trained on fewer of them."""
    others, ended = _loaders(snapshot, finding)
    behind = [
        rank
        for rank, batches in ended.items()
        if (own := snapshot.ranks[rank].training) and own.passes < others.passes
        if batches == others.batches
    ]
    if not behind or others.ran_out or not parties.blamed(finding).issuperset(behind):
        return None
    kept = (_with_last_error(snapshot, s) for s in finding.suspects if s.rank in behind)
    return parties.blaming(finding, SkippedBatch(tuple(behind), others.batches), kept)


def _loaders(snapshot: Snapshot, finding: Finding) -> tuple[Training, dict[int, int]]:
    """Return how far the ranks that train on have come, and the batches of those that ran out."""
    for side in parties.at_the_hang(finding):
        state = next((s for r in side.ranks if (s := snapshot.ranks[r]).training), None)
        if state is not None and state.training is not None and _is_training(state, side.call):
            rest = set(parties.involved(snapshot, finding)).difference(side.ranks)
            others = ((rank, snapshot.ranks[rank].training) for rank in sorted(rest))
            if ended := {rank: own.batches for rank, own in others if own and own.ran_out}:
                return state.training, ended
    return Training(), {}


def _is_training(state: RankState, call: Call) -> bool:
    """Return whether the call is one that the rank makes in each step."""
    steps = {earlier.step for earlier in state.calls if earlier.site == call.site}
    return parties.is_from_backward(call) or {call.step - 1, call.step - 2} <= steps


def _with_last_error(snapshot: Snapshot, suspect: Suspect) -> Suspect:
    """Add the error that the rank caught last, which is the usual reason to skip a batch."""
    past = None if suspect.rank is None else snapshot.ranks[suspect.rank].last_error
    if past is None or not is_own_failure(past.error):
        return suspect
    return replace(suspect, facts=(*suspect.facts, CaughtEarlier(past.error, past.step)))
