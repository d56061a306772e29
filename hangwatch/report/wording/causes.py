"""Words the cause of a finding, which leads its headline and decides its advice."""

from collections.abc import Collection
from functools import singledispatch

from hangwatch.diagnosis.reading import place
from hangwatch.model import Snapshot
from hangwatch.model.causes import (
    CallerDied,
    Cause,
    FewerBatches,
    ModulesDiffer,
    Parted,
    RaisedFirst,
    SkippedBatch,
    Unreduced,
)
from hangwatch.model.findings import Finding
from hangwatch.report.wording import advice
from hangwatch.report.wording.passage import Passage
from hangwatch.report.wording.phrases import at, made_at
from hangwatch.runtime import words

_SKIP_TOGETHER = "Skip a batch on all ranks or on none: all_reduce the decision before backward."
_RUN_ALL = "Run every module on every rank, on a dummy input whose output is multiplied by 0"


def with_cause(symptom: Passage, finding: Finding, snapshot: Snapshot) -> Passage:
    """Put the finding's cause, if it has one, before the passage that says how the job hangs."""
    cause = finding.cause
    if cause is None:
        return symptom
    first = snapshot.ranks.get(cause.ranks[0]) if cause.ranks else None
    own = _describe(cause, symptom, first.beat.frameworks if first else ())
    return Passage(
        f"{own.headline}; after that, {symptom.headline}",
        [*own.evidence, *symptom.evidence],
        own.advice,
        symptom.calls,
    )


@singledispatch
def _describe(cause: Cause, symptom: Passage, frameworks: Collection[str]) -> Passage:
    raise NotImplementedError(f"no wording is registered for {type(cause).__name__}")


@_describe.register
def _raised(cause: RaisedFirst, symptom: Passage, frameworks: Collection[str]) -> Passage:
    error = cause.error
    what = f"{error.type_name}{at(place(error.stack))}"
    headline = words.ranks(
        cause.ranks, f"raised {what if cause.alike else f'errors, such as {what}'}"
    )
    if cause.went_on:
        state = "caught the error and went on, without finishing that step"
    else:
        state = "made no step after the error, and did not get out of the code that handles it"
    if cause.stuck and error.caught:
        tries = [
            "Mend this error first. If its handler tries again, limit the number of tries.",
            *symptom.advice,
        ]
    elif cause.stuck:
        tries = ["Mend this error first. The code that handles it hangs too.", *symptom.advice]
    elif cause.went_on:
        tries = [f"Mend this error, or let it end the job. {_SKIP_TOGETHER}"]
    else:
        tries = [
            "Mend this error first. So that the next one ends the job, let it reach the launcher "
            "without a barrier or another collective on its way."
        ]
    return Passage(headline, [words.sentence(words.ranks(cause.ranks, state))], tries)


@_describe.register
def _caller_died(cause: CallerDied, symptom: Passage, frameworks: Collection[str]) -> Passage:
    error = f"{cause.error.type_name}{at(place(cause.error.stack))}"
    return Passage(
        f"thread {cause.thread} of {words.ranks(cause.ranks)} died of {error}",
        ["That thread was to make the call in which the other ranks wait."],
        ["Mend this error first, and have an error in that thread end the job."],
    )


@_describe.register
def _fewer(cause: FewerBatches, symptom: Passage, frameworks: Collection[str]) -> Passage:
    return Passage(
        words.ranks(cause.ranks, "ran out of batches"),
        [
            f"The loader of rank {cause.ranks[0]} has ended after {cause.batches} batches in all. "
            f"The ranks that train on have read {cause.others}."
        ],
        [f"Give each rank as many batches: {advice.setting(frameworks, 'uneven')}."],
    )


@_describe.register
def _skipped(cause: SkippedBatch, symptom: Passage, frameworks: Collection[str]) -> Passage:
    read = f"read {cause.batches} batches, as the others have, but ran fewer backward passes"
    return Passage(
        words.ranks(cause.ranks, "skipped a batch"),
        [words.sentence(words.ranks(cause.ranks, read))],
        [_SKIP_TOGETHER],
    )


@_describe.register
def _unreduced(cause: Unreduced, symptom: Passage, frameworks: Collection[str]) -> Passage:
    less = "only some of the gradients" if cause.made else "no gradients"
    headline = (
        f"the backward pass of {words.ranks(cause.ranks)}{made_at(cause.call)} reduced {less}"
    )
    why = "Parameters that a batch leaves unused get no gradient, and"
    if cause.wrapper == "ddp":
        why += " DDP reduces a bucket only once all of its gradients are there."
        remedy = (
            f"If a batch can skip a module, set {advice.setting(frameworks, 'unused')}. "
            f"If it can skip the whole model, run that on a dummy batch and multiply the loss by 0."
        )
    else:
        why += " are left out of the reduction."
        remedy = f"{_RUN_ALL}."
        if cause.wrapper == "fsdp2":
            remedy += " For parameters within a module, use set_reduce_scatter_unused_params(True)."
    tries = [remedy]
    if cause.accumulates and not cause.made:
        tries.append("If you use no_sync(), leave it for the same batches on every rank.")
    return Passage(headline, [why], tries)


@_describe.register
def _modules(cause: ModulesDiffer, symptom: Passage, frameworks: Collection[str]) -> Passage:
    name = "ZeRO-3" if cause.wrapper == "deepspeed" else "FSDP"
    if cause.generating:
        remedy = "Call generate(synced_gpus=True), so that all ranks run as many forward passes."
    elif cause.wrapper == "deepspeed":
        remedy = (
            "Have the block that chooses among experts or branches gathered as a whole, with "
            "deepspeed.utils.set_z3_leaf_modules(model, [ItsClass]), and give every expert a "
            "gradient, from a dummy input if need be."
        )
    else:
        remedy = f"{_RUN_ALL}. Or shard the block that chooses among them as a whole."
    return Passage(
        f"the ranks ran different modules under {name}",
        [
            f"{name} gathers a module's weights from all ranks when it runs. In step {cause.step}, "
            "some ranks left out a module, such as an expert without tokens, that others ran."
        ],
        [remedy],
    )


@_describe.register
def _parted(cause: Parted, symptom: Passage, frameworks: Collection[str]) -> Passage:
    own, other = (call.op + made_at(call) for call in (cause.call, cause.paired_with))
    return Passage(
        f"the {own} of {words.ranks(cause.ranks)} was paired with "
        f"the {other} of {words.ranks(cause.others)}",
        advice=[advice.SAME_BRANCH],
    )
