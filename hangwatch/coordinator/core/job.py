"""What all parts of the core share: the job's state, its tables, and the effects so far."""

from hangwatch.coordinator.core.actors import Actors
from hangwatch.coordinator.core.effects import Effect, Observation, Transition
from hangwatch.coordinator.core.incidents import Incidents, OpenIncident
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.rank_kills import RankKills
from hangwatch.coordinator.core.states import Finishing, JobState, Killing, Reporting, Standby
from hangwatch.coordinator.core.worlds import World, Worlds
from hangwatch.model.notices import ActionDue
from hangwatch.model.plan import JobPlan


class Job:
    """A job as its coordinator knows it."""

    def __init__(self, plan: JobPlan) -> None:
        self.plan = plan
        self.settings = plan.settings
        self.state: JobState = Standby()
        self.command_ended = False  # on this node
        self.unjudged = False  # The user has been told that its steps cannot be seen.
        self.effects: list[Effect] = []  # of the event that is being handled
        self.emit = self.effects.append
        self.worlds = Worlds()
        self.nodes = Nodes()
        self.actors = Actors(self.worlds, self.nodes, self.emit)
        self.incidents = Incidents(self.emit)
        self.rank_kills = RankKills(self.worlds, self.nodes, self.emit)
        self.setup: dict[str, str] = {}  # rank 0's library versions and NCCL settings

    def enter(self, state: JobState, reason: str) -> None:
        self.emit(Transition("job", type(self.state).__name__, type(state).__name__, reason))
        self.state = state

    def log(self, subject: str, text: str, **facts: object) -> None:
        """Add a line to the debug log, if there is one."""
        if self.settings.debug:
            self.emit(Observation(subject, text, facts))

    def act(self, incident: OpenIncident, world: World | None = None) -> None:
        """Take the `--on-hang` action, once per incident. This is the only way to a kill."""
        if incident.acted or self.is_killing:
            return
        incident.acted = True
        action = self.settings.on_hang
        if action == "kill-ranks":
            self.rank_kills.begin(incident, world)
            return
        incident.note(ActionDue(action))
        if action != "report":
            reporting = Reporting(incident, (incident.id, incident.revision))
            self.enter(reporting, f"--on-hang {action} is due")

    @property
    def is_killing(self) -> bool:
        return isinstance(self.state, (Reporting, Killing))

    @property
    def is_finishing(self) -> bool:
        return isinstance(self.state, Finishing)

    @property
    def reruns_after_hang(self) -> bool:
        return self.settings.on_hang in ("restart", "requeue")

    @property
    def in_charge(self) -> bool:
        """Whether this coordinator speaks for the whole job, and not for one node of several."""
        home = self.nodes.home
        return not (home is None or home.heartbeat.reports_to_head or self.nodes.isolation)

    @property
    def paused(self) -> bool:
        """Whether the job is suspended, as by Ctrl-Z."""
        return self.nodes.home is not None and self.nodes.home.heartbeat.paused

    @property
    def interrupted(self) -> bool:
        """Whether the job was told to stop a moment ago, so that a failure is no fault."""
        return self.nodes.home is not None and self.nodes.home.heartbeat.interrupted

    @property
    def terminated(self) -> bool:
        """Whether that was by SIGTERM, so that nobody may be there to see where the job stood."""
        return self.nodes.home is not None and self.nodes.home.heartbeat.terminated

    @property
    def failed(self) -> bool:
        """Whether the command has ended with an error on any node."""
        return any(node.heartbeat.failed for node in self.nodes.all.values())
