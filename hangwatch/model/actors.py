"""What is known of a process of a Ray job: the tasks that it runs, and the work that they await."""

from typing import Literal

from msgspec import Struct

from hangwatch.model.calls import Seconds

CREATION = "f" * 16  # the id of the task that runs an actor's `__init__`
TRAINING = b"training".hex()  # the id of a thread that trains beside an actor's tasks
# What Ray raises in the caller of a worker that has died.
DEATH_ERRORS = ("ActorDiedError", "RayActorError", "WorkerCrashedError", "OutOfMemoryError")

RayKind = Literal["driver", "actor", "task"]  # "task" is a worker for plain tasks.


class Shortage(Struct, frozen=True):
    """A resource of which queued work needs more than is free."""

    resource: str
    needed: float
    free: float
    total: float
    within: Literal["node", "cluster", "group"]  # where `free` and `total` were counted


class Work(Struct, frozen=True, omit_defaults=True):
    """A task whose result is awaited, or a placement group."""

    # What Ray would have to schedule. It is "actor" for a call to one that is not alive.
    kind: Literal["task", "actor", "group"]
    id: str
    actor: str = ""  # the id of the actor that is to run it
    name: str = ""  # It is empty if another process has submitted it.
    inputs: "tuple[Work, ...]" = ()  # the unfinished work whose results are its arguments
    needs: dict[str, float] = {}
    queued: bool = False  # The cluster has such work waiting for a node.
    lacks: tuple[Shortage, ...] = ()
    bundles: int = 0  # how many its placement group has, if that is what waits

    @property
    def is_infeasible(self) -> bool:
        """Whether it would not fit even if the cluster were idle."""
        return any(lack.total < lack.needed for lack in self.lacks)


class RayTask(Struct, frozen=True, omit_defaults=True):
    """A task that has run for a while. A driver's script and a training thread count as tasks."""

    id: str
    name: str = ""  # of its method or function
    moves: int = 0  # how many objects it has received
    age_s: Seconds = 0.0  # since it began, or last received an object
    parked: bool = False  # It waits for something that any other task may bring about.
    call: str = ""  # in which it waits, such as "ray.get"
    awaits: tuple[Work, ...] = ()
    endless: bool = False  # Its wait has no timeout, and its process runs nothing else meanwhile.
    number: int = 0  # which of its process's tasks of that name it is, counting from 1
    # It is the first of its name in this process, and has made no step and received no object.
    untried: bool = False


class RayProcess(Struct, frozen=True, omit_defaults=True):
    """The part of a heartbeat that only a driver or a worker of Ray has."""

    kind: RayKind
    name: str = ""  # the actor's class, or the function of the latest plain task
    label: str = ""  # the name that the user has given the actor
    module: str = ""  # in which `name` is defined
    actor: str = ""  # its id
    detached: bool = False  # It outlives the job, and so is never ended.
    tasks: tuple[RayTask, ...] = ()  # The one that stands for the process is first.
    turnover_age_s: Seconds = 0.0  # since any of its tasks ended
    busy: bool = False  # It runs a task, which may be too young to be among `tasks`.
    raised: bool = False  # Its last task ended with an exception.
    deaths: tuple[str, ...] = ()  # the actors that Ray has told it died unexpectedly
    has_submitted: bool = False  # It has given Ray work to do.
    created: tuple[str, ...] = ()  # its actors that have lately come alive
    lost_worker: bool = False  # Its script was ended by a worker's death or exception.
    last_ended: tuple[str, int] = ("", 0)  # the name and the number of that task

    @property
    def is_worker(self) -> bool:
        return self.kind != "driver"

    @property
    def is_builtin(self) -> bool:
        """Whether it is an actor of one of Ray's own libraries."""
        return self.module.startswith("ray.")
