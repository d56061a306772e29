"""Everything that the coordinator's core can ask for. These are its only outputs.

The server performs them in order. They hold data, which `report/` words for the user. Only the
entries of the debug log carry text of their own.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from hangwatch.coordinator.core.events import Peer
from hangwatch.model import Snapshot
from hangwatch.model.findings import Verdict
from hangwatch.model.notices import ClosingSummary, IncidentNote, JobWarning
from hangwatch.model.plan import Meeting
from hangwatch.transport import wire


class Send(Struct, frozen=True, gc=False):
    """Send a message to one peer."""

    peer: Peer
    message: wire.Message


class Listen(Struct, frozen=True):
    """Accept the job's other nodes at this address, instead of at any earlier one."""

    meeting: Meeting


class MarkRegistered(Struct, frozen=True):
    """Note in the run folder that the job has a rank, so that nobody warns that it has none."""


class SaveIncident(Struct, frozen=True):
    """Write a verdict to an incident's files, and answer with `IncidentSaved`."""

    incident: int  # the core's own id, which is not the number in the file's name
    revision: int
    verdict: Verdict
    snapshot: Snapshot
    stalled_for_s: float
    announce: bool  # The verdict is new, so it is also printed and sent as a notification.


class AddNote(Struct, frozen=True):
    """Add a line to a saved incident, print it, and answer with `IncidentSaved`."""

    incident: int
    revision: int
    note: IncidentNote
    resolved: bool


class SavePositions(Struct, frozen=True):
    """Save and print where each rank was when the scheduler stopped the job."""

    snapshot: Snapshot


class SaveRecord(Struct, frozen=True):
    """Bring `job.json` up to date."""


class Warn(Struct, frozen=True):
    """Print one line about something that is not an incident."""

    warning: JobWarning


class Kill(Struct, frozen=True):
    """Tell these relays to end the job's processes, because of this incident."""

    incident: int
    peers: list[Peer]
    leader: Peer | None  # the relay that does what is done once per job, such as a requeue
    step: int  # the furthest step that the job reached
    bad_nodes: list[str]
    several_nodes: bool


class KillRanks(Struct, frozen=True):
    """Tell these relays to end only these processes, because of this incident."""

    incident: int
    ids: dict[Peer, list[str]]


class AnswerQuery(Struct, frozen=True):
    """Tell a user's command the job's status, or its record."""

    peer: Peer
    topic: Literal["status", "record"]


class AnswerStacks(Struct, frozen=True):
    """Give the waiting `hangwatch dump` commands the stacks of each world."""

    peers: list[Peer]
    snapshots: list[Snapshot]
    native: bool


class Exit(Struct, frozen=True):
    """Finish the output, release every relay, and end the coordinator."""

    summary: ClosingSummary | None  # None if another node's coordinator is in charge
    remote: dict[str, Peer]  # the relays of the other nodes, by node id
    silent: set[str]  # those of them whose goodbye is not worth waiting for
    home: Peer | None


class Transition(Struct, frozen=True):
    """For the debug log: the job or a world has changed its state."""

    subject: str
    before: str
    after: str
    reason: str


class Observation(Struct, frozen=True):
    """For the debug log: something that the core has seen or decided, within one state."""

    subject: str
    text: str
    facts: Mapping[str, object] = {}


Effect = (
    Send
    | Listen
    | MarkRegistered
    | SaveIncident
    | AddNote
    | SavePositions
    | SaveRecord
    | Warn
    | Kill
    | KillRanks
    | AnswerQuery
    | AnswerStacks
    | Exit
    | Transition
    | Observation
)
