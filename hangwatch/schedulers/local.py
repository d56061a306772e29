"""The scheduler of a job that has none, because a person or a script started it directly."""

from collections.abc import Mapping

from hangwatch.model.plan import Meeting, Reruns
from hangwatch.runtime.errors import HangwatchError
from hangwatch.schedulers.base import QueuedJob, Scheduler


class LocalScheduler(Scheduler):
    """Knows no job, no other node and no queue."""

    name = title = "local"

    def job_id(self) -> str | None:
        return None

    def in_task(self) -> bool:
        return False

    def has_other_nodes(self) -> bool:
        return False

    def task_meeting(self, shared: bool = False) -> Meeting | None:
        return None

    def launcher_address(self) -> str:
        return ""

    def node_address(self, node: str) -> str:
        return ""

    def earlier_runs(self, out: str) -> Reruns:
        return Reruns()

    def requeue(self, out: str, reruns: Reruns, bad_nodes: list[str]) -> None:
        raise HangwatchError("this job is in no queue; use --on-hang restart")

    def queued(self, job_id: str | None = None, hurried: bool = False) -> list[QueuedJob]:
        return []

    def remote_command(
        self, job: QueuedJob, command: list[str], environment: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        return command, dict(environment)
