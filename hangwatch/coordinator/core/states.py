"""The states of a job and of each of its worlds. A state holds the timers that only it needs.

`WorldMonitor` moves a world between its states, as docs/internals.md shows. `Coordinator` moves the
job, except that `Job.act` starts a kill.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hangwatch.coordinator.core.incidents import OpenIncident
from hangwatch.model import RankHeartbeat, Snapshot
from hangwatch.model.findings import Verdict

FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
REPORT_WAIT_S = 5.0  # A dead mount or an unread stderr delays a kill by no more than this.


@dataclass
class Backoff:
    """When to try something again. The pause doubles after each try that finds nothing."""

    due_at: float = 0.0
    pause_s: float = FIRST_PAUSE_S

    def postpone(self, now: float) -> None:
        self.due_at, self.pause_s = now + self.pause_s, min(2 * self.pause_s, _LONGEST_PAUSE_S)


@dataclass
class ProofSearch:
    """What has been done to prove a fault at the present call counts.

    It outlasts progress that makes no call, so that the same journals are not read again.
    """

    counts: object = None  # at which the journals were last read
    stacks: Backoff | None = None  # set if those journals suggest a fault that stacks could prove


@dataclass
class Retries:
    """The limits on taking another snapshot of a world that is not moving."""

    not_before: float = 0.0
    # For a passed deadline that no verdict explains. Ranks that wait for unwatched ranks must not
    # be asked for their stacks every second.
    unexplained: Backoff = field(default_factory=Backoff)
    tie_since: float | None = None  # A tie is held back while a late answer could still break it.


@dataclass
class Running:
    """No rank gives cause for a snapshot."""

    search: ProofSearch = field(default_factory=ProofSearch)


@dataclass
class Checking:
    """Ranks are quiet, a deadline is near or past, or a node is lost. There is no verdict yet."""

    search: ProofSearch
    retries: Retries = field(default_factory=Retries)


@dataclass
class Confirming:
    """One snapshot has proven a fault. It is reported if a second snapshot proves the same."""

    search: ProofSearch
    retries: Retries
    proof: object  # the fault, and the call counts on which it rests


@dataclass
class AwaitingDeadline:
    """A very large world has been diagnosed early. The verdict is reported if nothing moves."""

    search: ProofSearch
    retries: Retries
    verdict: Verdict
    snapshot: Snapshot


@dataclass
class Hung:
    """An incident is open. It is kept up to date, and the `--on-hang` policy applies."""

    incident: OpenIncident
    counts: object  # at which the ranks were last diagnosed
    retries: Retries


@dataclass
class Recovering:
    """The hung ranks have moved, and the incident is resolved if that lasts."""

    hung: Hung
    since: float


@dataclass
class Closing:
    """The ranks have ended, or the job has. A crash or an early exit is reported now."""

    incident: OpenIncident | None


@dataclass
class Done:
    """Nothing more is to be decided about this world, or about the job."""

    incident: OpenIncident | None = None  # a world's hang, of which the command may yet die


WorldState = Running | Checking | Confirming | AwaitingDeadline | Hung | Recovering | Closing | Done


@dataclass
class Standby:
    """This node's relay has not reported yet, or reports to the head node's coordinator."""


@dataclass
class Active:
    """This coordinator watches ranks: those of the whole job, or those of an isolated node."""


@dataclass
class Draining:
    """This node's command has ended, and ranks on other nodes are given time to end too."""

    until: float


@dataclass
class Finishing:
    """The job is over, and each world is being closed."""


@dataclass
class Reporting:
    """The job is to be killed as soon as its incident is saved, or at `until` at the latest."""

    incident: OpenIncident
    awaited: tuple[int, int]  # the incident's id, and the revision that announces the kill
    # Set when the tick is over. Diagnosing a very large job could otherwise use up the wait.
    until: float | None = None


@dataclass
class Killing:
    """The relays have been told to end the job. Other nodes have until `until` to do so."""

    incident: OpenIncident
    step: int
    several_nodes: bool
    until: float


JobState = Standby | Active | Draining | Finishing | Reporting | Killing | Done


def call_counts(beats: Mapping[int, RankHeartbeat], ranks: Iterable[int]) -> object:
    """Return what a verdict rests on: how far these ranks have called, and who has ended."""
    known = (beats[rank] for rank in ranks if rank in beats)
    calls = {beat.rank: [beat.unread, *(count.issued for count in beat.counts)] for beat in known}
    return calls, {rank for rank, beat in beats.items() if beat.dead or beat.left}
