"""What lies behind a finding. A reason says how the job hangs, and a cause says how it came to.

To add one, define it here, return it from a function in `diagnosis/causes/`, and register a
function for it in `report/wording/causes.py`.
"""

from typing import Literal

from msgspec import Struct

from hangwatch.model.calls import Call
from hangwatch.model.ranks import Error

Wrapper = Literal["ddp", "fsdp", "fsdp2", "deepspeed"]  # what keeps a model's replicas alike


class Cause(Struct, frozen=True, tag=True):
    """Something that these ranks did before the hang, and from which it follows."""

    ranks: tuple[int, ...]


class RaisedFirst(Cause, frozen=True):
    """They raised an exception of their own, and have made no step since."""

    error: Error  # the first rank's
    alike: bool  # they all raised that type at that line
    went_on: bool  # the first rank has caught it, and is no longer handling it
    stuck: bool  # they wait for no rank, and are stuck by themselves


class CallerDied(Cause, frozen=True):
    """An exception has ended their thread that was to make the call in which the others wait."""

    thread: str  # the first rank's
    error: Error


class FewerBatches(Cause, frozen=True):
    """Their loaders have run out, while others train on."""

    batches: int  # how many the first rank has read in all
    others: int  # how many a rank that trains on has read


class SkippedBatch(Cause, frozen=True):
    """Their loaders have run out, but had given them as many batches as the others have read."""

    batches: int


class Unreduced(Cause, frozen=True):
    """They ran a backward pass that did not reduce all the gradients that the others' did."""

    call: Call  # the others' reduction, which they left out or made smaller
    made: int  # how many reductions the first rank made in that step
    wrapper: Wrapper
    accumulates: bool  # a step has several passes, of which some reduce nothing by design


class ModulesDiffer(Cause, frozen=True):
    """They ran other modules of a sharded model than the rest, so they gather other weights."""

    step: int
    wrapper: Wrapper
    generating: bool  # some rank is inside `generate`


class Parted(Cause, frozen=True):
    """A call of theirs was paired with one from another line, and they are out of line since."""

    call: Call
    paired_with: Call
    others: tuple[int, ...]  # the ranks that made `paired_with`
