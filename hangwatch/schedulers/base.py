"""The interface that every scheduler implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from hangwatch.model.plan import Meeting, Reruns, SchedulerInfo


class QueuedJob(NamedTuple):
    """One of the user's jobs, waiting or running."""

    id: str  # as `Scheduler.job_id` returns it inside the job
    shown_id: str  # as the user knows it, such as 7_3 for a task of a job array
    state: str  # RUNNING, or the scheduler's own word for another state
    host: str  # the job's first node


class Scheduler(ABC):
    """A scheduler, as seen from the current process.

    The wrapper creates one for every job, so a subclass imports whatever is slow only when needed.
    """

    name: str  # for `SchedulerInfo`
    title: str  # for messages
    launcher = ""  # the program that starts a job's tasks on its nodes

    # For `hangwatch doctor`.
    programs: tuple[str, ...] = ()  # all that hangwatch may run
    needed_by = ""  # the features of hangwatch that run them
    ping_command: tuple[str, ...] = ()  # fails if the scheduler's controller is down
    version_command: tuple[str, ...] = ()

    def info(self, stops_by_signal: bool) -> SchedulerInfo:
        """Return what the relay and the coordinator are told of the scheduler."""
        job_id = self.job_id()
        if job_id is None:
            return SchedulerInfo(stops_by_signal=stops_by_signal)
        return SchedulerInfo(self.name, job_id, stops_by_signal)

    def cluster(self) -> str:
        """Return the name of the cluster within which job ids are unique, if it is known."""
        return ""

    @abstractmethod
    def job_id(self) -> str | None:
        """Return the id of the job that this process runs in, or None outside any job."""

    @abstractmethod
    def in_task(self) -> bool:
        """Return whether the scheduler's launcher started this process, or an ancestor of it.

        The tasks of one launch share a log, and are all signalled when the job is cancelled.
        """

    @abstractmethod
    def has_other_nodes(self) -> bool:
        """Return whether the job was given more nodes than this one."""

    @abstractmethod
    def task_meeting(self, shared: bool = False) -> Meeting | None:
        """Return where the wrappers meet if the launcher has started one in each task.

        With `shared`, the tasks of a node have one node daemon instead.
        """

    @abstractmethod
    def launcher_address(self) -> str:
        """Return the address of the node from which this task was launched, or an empty string."""

    @abstractmethod
    def node_address(self, node: str) -> str:
        """Return the address of a node whose name DNS does not know, or an empty string."""

    @abstractmethod
    def earlier_runs(self, out: str) -> Reruns:
        """Return the runs of this job that were requeued for a hang. `out` is the job's folder."""

    @abstractmethod
    def requeue(self, out: str, reruns: Reruns, bad_nodes: list[str]) -> None:
        """Save `reruns`, and put this job back in the queue, away from the bad nodes if possible.

        A refusal is reported on stderr.
        """

    @abstractmethod
    def queued(self, job_id: str | None = None, hurried: bool = False) -> list[QueuedJob]:
        """Return this user's jobs, or only those with the id.

        If the scheduler does not answer, this raises HangwatchError. A `hurried` call instead
        returns no jobs, within a second.
        """

    @abstractmethod
    def remote_command(
        self, job: QueuedJob, command: list[str], environment: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command line and environment that run `command` on the job's first node."""
