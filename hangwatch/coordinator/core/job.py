"""What the parts of the coordinator share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hangwatch.coordinator.core.incidents import Case
from hangwatch.coordinator.core.nodes import Nodes
from hangwatch.coordinator.core.worlds import Worlds
from hangwatch.coordinator.output import Output
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings


@dataclass
class Job:
    plan: JobPlan
    output: Output
    strike: Callable[[Case], None]  # acts once a case, however often it is called
    worlds: Worlds = field(default_factory=Worlds)
    nodes: Nodes = field(default_factory=Nodes)
    setup: dict[str, str] = field(default_factory=dict)  # rank 0's versions and NCCL settings
    ending: bool = False

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def reruns_a_hang(self) -> bool:
        return self.settings.on_hang in ("restart", "requeue")

    @property
    def in_charge(self) -> bool:
        """Whether this is the head node's coordinator, or that of a job on one node."""
        home = self.nodes.home
        return not (home is None or home.heartbeat.reports_to_head or self.nodes.apart)

    @property
    def interrupted(self) -> bool:
        return self.nodes.home is not None and self.nodes.home.heartbeat.interrupted

    @property
    def failed(self) -> bool:
        """Whether the command has ended with an error, on any node."""
        return any(node.heartbeat.failed for node in self.nodes.all.values())
