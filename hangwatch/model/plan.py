"""The plan of a job: everything that a relay and the coordinator are told when they start."""

from msgspec import Struct

from hangwatch.model.settings import Settings


class SchedulerInfo(Struct, frozen=True, omit_defaults=True):
    """What the rest of hangwatch needs to know about the job's scheduler, as plain data."""

    name: str = "local"  # the scheduler in whose job this process runs
    job_id: str = ""  # empty where there is no scheduler
    # True if the scheduler stops a job by signalling its ranks on all nodes. A SIGTERM then means
    # a time limit or a cancellation, and not a fault. This is independent of `name`: srun can
    # start a job from outside one, and ssh can start ranks inside a job but outside its steps.
    stops_by_signal: bool = False


class Meeting(Struct, frozen=True, omit_defaults=True):
    """Where the relays of a job on several nodes find its coordinator."""

    id: str  # the job's key and its ports are derived from this
    hosts: tuple[str, ...]  # names and addresses of the head node
    hosting: bool | None  # whether this node is the head; None: it is if it has that address
    port: int | None = None
    exported: bool = False  # one wrapper has spread the job to the other nodes
    certain: bool = True  # the job is known to have other nodes


class Reruns(Struct, frozen=True):
    """The earlier runs of this job that were ended because they hung."""

    count: int = 0
    since: int = 0  # when the first of them began, in Unix time
    step: int = 0  # the highest step that the last of them reached


class JobPlan(Struct, frozen=True, omit_defaults=True):
    """The settings and facts of a job on one node, fixed before its helpers start."""

    settings: Settings
    out: str  # the folder for incidents, as an absolute path
    node: str
    owner: int  # the pid of the wrapper or the node daemon
    wrapped: bool  # the job's processes descend from the owner
    meeting: Meeting | None = None  # set if it is known before any launcher runs
    scheduler: SchedulerInfo = SchedulerInfo()
    own_log: bool = True  # False if the owner's stderr is shared with other nodes, or is missing
    reruns: Reruns = Reruns()
    name: str = ""  # the scheduler's job id, or else the owner's pid
    withheld: tuple[str, ...] = ()  # the settings that are set, but left out of this copy
    termination_log: str | None = None  # the file for Kubernetes' termination message, in a pod
