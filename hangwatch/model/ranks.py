"""What is known of one rank: its heartbeat, its processes, its calls and how it ended."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from hangwatch.model.actors import RayProcess
from hangwatch.model.calls import Call, Count, Frame, OverBudget, Rank, Seconds, Size, Stack
from hangwatch.model.steps import LineSamples, Period


class Bar(Struct, frozen=True):
    """The state of a progress bar."""

    label: str
    n: int
    total: int
    left_s: Seconds


class RankHeartbeat(Struct, omit_defaults=True, kw_only=True):
    """A rank's heartbeat. It gives ages and not times, since the nodes' clocks may differ."""

    id: str
    host: str
    pid: int
    key: str | None = None  # shared by the ranks of one launch; None for a script on its own
    rank: Rank = 0
    size: Size = 1
    asked: tuple[str, int] | None = None  # the address and rank given to init_process_group
    epoch: int = 0  # default groups made so far
    step: int = 0
    phase: str = "startup"
    timeout_s: Seconds | None = None  # from hangwatch.phase()
    # How long it has gone round a main loop, if nothing else shows that its start-up is over.
    looped_s: Seconds | None = None
    progress_age_s: Seconds = 0.0
    call_age_s: Seconds | None = None
    active_age_s: Seconds | None = None
    counts: list[Count] = []
    place: Frame | None = None  # its latest line, the only one known if its node is lost
    last_call: tuple[str, str, int] | None = None  # its channel's key, its op and its number
    gpu: tuple[int, int | None] | None = None  # its index and its utilisation
    loaded_at: int = 0  # the modification time of the newest checkpoint that it has read
    bar: Bar | None = None
    frameworks: list[str] = []
    idle: bool = False  # a server that only waits for its next request
    unseen: bool = False  # no hook counts its steps, as on JAX or in a plain loop
    worked_age_s: Seconds | None = None  # since it was last found working while it was `unseen`
    on_call: bool = False  # a worker of Ray's or its child, which works only when it is called
    compiling: bool = False
    communicating: bool = False
    holds_gil: bool = False  # the agent cannot sample it, so `place` may be out of date
    awaits_gpu: bool = False  # its main thread is known to wait for its own GPU
    gpu_worked: bool = False  # its GPU has computed during its present collective
    shadowing: bool = False  # inside Join, where it only mirrors the others' collectives
    broken: bool = False  # some calls were not recorded, so its counts prove nothing
    unhooked: list[str] = []  # the ops whose calls it has left to Flight Recorder
    over_budget: OverBudget | None = None
    unread: bool = False  # some calls are only in Flight Recorder, unread since the last one
    # Once those are read, a digest of each group's first unfinished call; see `node/recorded.py`.
    open_marks: tuple[int, ...] = ()
    recovers: bool = False  # its launcher or framework restarts failed ranks by itself
    aside: bool = False  # a separate script, in the background of a shell that has other work
    short: bool = False  # it has left its script before making its planned steps
    left: bool = False  # its script is over
    failed: bool = False  # by an exception, a status other than 0, or a signal
    dead: bool = False
    replaceable: bool = False  # dead, but the shell that ran it may yet start the real rank
    debugger: str | None = None  # the debugger at which it has stopped, if a person can answer
    ray: RayProcess | None = None

    @property
    def is_ray_worker(self) -> bool:
        return self.ray is not None and self.ray.is_worker

    @property
    def has_rank(self) -> bool:
        """Whether `rank` means anything. A process of Ray's has none until it joins a group."""
        return self.ray is None or self.asked is not None or self.size > 1

    @property
    def quiet_s(self) -> float:
        """The time since it last made progress or a call."""
        if self.call_age_s is None:
            return self.progress_age_s
        return min(self.progress_age_s, self.call_age_s)

    @property
    def owes_steps(self) -> bool:
        """Whether it should be making steps, so that collectives alone are not enough."""
        return self.phase == "train" and not self.shadowing and self.looped_s is None


# Which kind of `except` block handles an exception, if that block does not raise again.
Caught = Literal[
    "by user",  # one that takes any failure
    "as foreseen",  # one for a narrow class, such as a fallback or another try
    "in library",  # the exception has passed none of the user's frames
]


class Error(Struct, frozen=True):
    """An exception: its last line, where it was raised, and the exceptions behind it."""

    text: str
    stack: Stack = ()
    causes: tuple[str, ...] = ()
    caught: Caught | None = None

    @property
    def type_name(self) -> str:
        """The exception's class, which Python prints before the first colon."""
        return self.text.partition(":")[0]


class PastError(Struct, frozen=True):
    """An exception that a rank raised in `step`, and that need not have ended it."""

    error: Error
    step: int
    calls_since: int
    in_handler: bool = False  # the first of those calls was made while handling it

    @property
    def is_recent(self) -> bool:
        """Whether the rank has made too few calls since to be known to have got over it."""
        return self.calls_since <= 64


class Training(Struct, frozen=True, omit_defaults=True, gc=False):
    """How far a rank's training loop has come, in finer terms than steps."""

    passes: int = 0  # backward passes begun
    pass_step: int = 0  # the step in which the last of them began
    batches: int = 0  # fetched from torch's loaders, outside evaluation
    ran_out: bool = False  # the loader that feeds its steps has ended, and no other has begun


class Shortfall(Struct, frozen=True):
    """A training loop whose data ran out after `done` of the `total` planned steps."""

    done: int
    total: int
    source: Literal["bar", "max_steps"]
    loop: Frame


class Ending(Struct, omit_defaults=True):
    """How a rank left its script, or died in it."""

    how: Literal["exception", "sys.exit", "exit", "os._exit", "return", "signal", "unknown"]
    age_s: float
    phase: str
    status: int | None = None
    signal: int | None = None
    stack: Stack = ()
    error: Error | None = None
    shortfall: Shortfall | None = None  # its data ran out
    # Which kind of thread took the fatal signal. NCCL's watchdog is a native one.
    thread: Literal["python", "native"] | None = None


class Awaited(Struct, frozen=True):
    """What a blocked thread waits for, according to the kernel."""

    text: str  # the probe's description, shown as it is after "waiting for"
    kind: Literal["lock", "build", "pipe", "socket", "stdin", "debugger", "file", "child"]
    holders: tuple[int, ...] = ()  # pids on the same host
    path: str | None = None  # of the lock file, for a lock or a build
    builder: str | None = None  # the name of the first process that runs the build
    own_output: bool = False  # the pipe is its standard output or error


class Escapes(Struct, frozen=True, omit_defaults=True):
    """The ways in which a thread could get out of a call that never finishes."""

    timeout_s: Seconds | None = None  # given to the call itself, as to monitored_barrier
    catches: bool = False  # the user's code would catch the error of a timeout, and go on
    no_watchdog: bool = False  # NCCL is set to raise such an error, and not to abort the process
    aborts: bool = False  # a file on its stack has code to abort a process group


class Thread(Struct, omit_defaults=True):
    """One Python thread of a process."""

    name: str
    stack: Stack
    main: bool = False
    daemon: bool | None = None
    awaited: Awaited | None = None
    handling: Error | None = None  # the exception whose except or finally block it is in
    escapes: Escapes | None = None
    calling: str | None = None  # the name of the native function that its innermost frame calls


# What a thread or a task waits for inside its own process.
WaitKind = Literal[
    "result",  # of a task, or of a job that an executor's thread is running
    "turn",  # its job is still queued behind those that an executor's threads are running
    "future",  # that somebody must set
    "end",  # of a thread or a child
    "pool",  # a result from the workers of a pool
    "item",  # from a queue
    "room",  # in a full queue
    "drain",  # all items of a queue to be marked as done
    "pipe",  # a message through a pipe of multiprocessing
    "event",
    "condition",
    "semaphore",
    "barrier",
    "lock",
    "loop",  # its event loop, whose thread is busy
    "work",  # anything for its event loop to do
    "time",  # the end of a sleep
]


class LocalWait(Struct, frozen=True, omit_defaults=True):
    """A wait of one party for others. Without `parties`, nobody is known who should end it."""

    on: WaitKind
    parties: tuple[Annotated[int, Meta(ge=0)], ...] = ()  # indexes into `Process.parties`
    count: int = 0  # how many it waits for, of which `parties` may be a sample
    inferred: bool = False  # Python does not record the link, but their code uses the object
    endless: bool = False  # it is known to have no timeout


class Party(Struct, frozen=True, omit_defaults=True):
    """A thread, a task, an executor's job or a child that takes part in a process's waits."""

    kind: Literal["thread", "task", "job", "process"]
    name: str
    stack: Stack = ()  # If it has ended, this is only where its function begins.
    wait: LocalWait | None = None
    awaited: Awaited | None = None
    pid: int | None = None  # of a child, which `RankState.children` describes while it lives
    ended: bool = False
    error: Error | None = None  # that ended it
    status: int | None = None  # of a child that has ended; negative for a signal

    @property
    def last_stack(self) -> Stack:
        """Where it is, or where it raised. It is empty if it has ended in another way."""
        return self.error.stack if self.error else () if self.ended else self.stack


class Process(Struct, omit_defaults=True):
    """A rank's own process, or one of its children."""

    pid: int
    name: str = ""
    parent: int | None = None
    state: Literal["running", "sleeping", "disk", "stopped", "dead"] = "sleeping"
    python: bool = True
    source: Literal["agent", "py-spy", "faulthandler"] | None = None  # what read the threads
    threads: list[Thread] = []
    last_place: Stack = ()
    holds_gil: bool = False
    native: bool = False  # its stacks have their C frames
    awaited: Awaited | None = None  # as far as /proc tells without a stack
    # The main thread and all that it waits for, if it waits for a thread, a task or a child.
    parties: tuple[Party, ...] = ()
    command: str = ""  # of a child that is not Python, without what may be a secret

    @property
    def main(self) -> Thread | None:
        return next((thread for thread in self.threads if thread.main), None)

    @property
    def stack(self) -> Stack:
        """The main thread's stack, or else its last recorded place."""
        return self.main.stack if self.main else self.last_place

    @property
    def awaits(self) -> Awaited | None:
        """What the main thread waits for, or else what the process as a whole does."""
        return (self.main.awaited if self.main else None) or self.awaited


class RankState(Struct, omit_defaults=True):
    """Everything that was read of one rank for a snapshot."""

    beat: RankHeartbeat
    process: Process
    calls: list[Call] = []  # oldest first
    children: list[Process] = []
    ending: Ending | None = None
    # By channel, how many of its last calls have not finished. None is unknown.
    outstanding: dict[str, int | None] = {}
    # By channel, how many of its last calls its GPU has not reached, where start events tell.
    unstarted: dict[str, int] = {}
    # The channel and number of the call inside which its host still stands, as while NCCL connects.
    blocked_in: tuple[str, int] | None = None
    oldest_open: str | None = None  # the channel of the oldest call that has not finished
    replays: int = 0  # of CUDA graphs
    direct_calls: int = 0  # made on NCCL without torch
    periods: list[Period] = []  # the healthy one and the present, where they were asked for
    line_samples: list[LineSamples] = field(default=[], name="sightings")  # along with the periods
    thread_error: tuple[str, Error] | None = None  # the last thread that an exception ended
    thread_error_age_s: float = 0.0
    last_error: PastError | None = None  # the last that one of the agent's hooks saw
    training: Training | None = None
    task_stacks: dict[str, Stack] = {}  # of Ray's tasks that the main thread does not run, by id
    task_error: Error | None = None  # the exception that ended its last task of Ray's
    abridged: bool = False  # in a large world: only its last call was fetched

    @property
    def outlived_thread_s(self) -> float | None:
        """How long it made progress after `thread_error`, if that was more than a minute."""
        went_on_s = self.thread_error_age_s - self.beat.progress_age_s
        return went_on_s if went_on_s > 60 else None

    @property
    def in_flight(self) -> bool | None:
        """Whether a GPU collective is issued and not complete. None is unknown."""
        if self.blocked_in or any(self.outstanding.values()):
            return True
        return None if not self.outstanding or None in self.outstanding.values() else False
