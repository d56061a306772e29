"""The reasons for findings about the driver, the actors and the tasks of a Ray job."""

from typing import Literal

from msgspec import Struct

from hangwatch.model.actors import Work
from hangwatch.model.calls import Frame
from hangwatch.model.findings import Reason
from hangwatch.model.reasons import StuckRanks
from hangwatch.model.suspects import Fate, RayName

HoldKind = Literal[
    "stuck",  # The suspects make no progress, and wait for nobody who is known.
    "cycle",  # They wait for each other.
    "queued",  # They wait for work that has no node.
    "unseen",  # They wait for work that no watched process runs.
    "uncalled",  # They wait for a collective, and have not called all of its ranks.
    "raised",  # Their last task failed, and other ranks wait for its collective.
    "returned",  # They have returned from the call in which other ranks wait for them.
    "absent",  # They wait in a rendezvous for ranks that do not exist.
]


class Hop(Struct, frozen=True):
    """One wait on the way to the suspects. Without a `target`, it is for work that does not run."""

    waiter: RayName
    call: str  # of Ray's, or a collective
    place: Frame | None
    target: RayName | None


class ActorsHeld(Reason, frozen=True):
    """A wait in a Ray job has outlasted its deadline."""

    how: HoldKind
    names: tuple[RayName, ...]  # of the suspects
    stuck: StuckRanks  # what they have in common
    hops: tuple[Hop, ...]
    work: tuple[Work, ...] = ()
    idle: tuple[RayName, ...] = ()
    guessed: bool = False  # No wait is known to lead to some of the suspects.


class WorkerDied(Reason, frozen=True):
    """A worker has raised, or died against Ray's will, and the driver has failed for that."""

    name: RayName
    fate: Fate
