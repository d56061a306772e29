"""Holds the agent's state in this process, and updates it at start-up, a fork or a rendezvous.

A rank has a journal and a stack endpoint. A rank's child has only an endpoint, and a launcher has
neither. Hooks read the state from this module's variables each time, because a fork resets them.
"""

from __future__ import annotations

import os
import sys

from . import discovery, identity, layout
from .endpoint import StackEndpoint
from .safety import attempt, module_attribute, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .progress import ProgressTracker
    from .rank import RankAgent

# Created on first use, since most processes that are not ranks never need one.
tracker: ProgressTracker
endpoint: StackEndpoint | None = None
rank: RankAgent | None = None
run_dir = ""
_failed = False
# Under `hangwatch env`, the role of a process that belongs to no job yet. Otherwise it is empty.
_jobless_role = ""
began_job = False  # This is a launcher that has started its own node daemon.


def get_tracker() -> ProgressTracker:
    """Return this process's progress tracker, creating it if necessary."""
    global tracker
    if "tracker" not in globals():
        from .progress import ProgressTracker

        made = ProgressTracker()
        made.on_progress = _child_progressed
        made.on_step = _first_step if _jobless_role else None
        tracker = globals().setdefault("tracker", made)  # Another thread may have been quicker.
    return tracker


def __getattr__(name: str) -> ProgressTracker:
    """Create `process.tracker` on first access. Later accesses find the variable directly."""
    if name != "tracker":
        raise AttributeError(name)
    return get_tracker()


def _progress() -> int:
    return int(tracker.counters[layout.PROGRESS]) if "tracker" in globals() else 0


def _child_progressed() -> None:
    if endpoint is not None:
        endpoint.note_progress()


def follow_hot_bars() -> None:
    """Count it as progress if a bar has moved that is too quick for the hooks."""
    catch_up = module_attribute(f"{__package__}.plans", "catch_up")
    if catch_up and "tracker" in globals() and catch_up(tracker.steps):
        tracker.progress()


def _worker_tick() -> None:
    if endpoint is not None:
        endpoint.note_place()
    follow_hot_bars()


def begin() -> bool:
    """Set this process up for its role, and return whether it belongs to a watched job."""
    global run_dir
    role = identity.role()
    if role == identity.SERVICE:
        os.environ.pop(layout.SITE_VARIABLE, None)  # Its children need no agent either.
    if role in (identity.SERVICE, identity.RAY_WORKER):
        return role == identity.RAY_WORKER  # Its first task shows which job it serves.
    run_dir = discovery.find_run_dir(needed=role in (identity.RANK, identity.LAUNCHER))
    if not run_dir:
        return False
    if role == identity.WRAPPER:
        # A nested `hangwatch` command watches its own ranks, so the outer relay should expect none.
        mark("nested")
        return False
    _enter_job(role)
    if role == identity.RANK:
        become_rank(identity.rank_from_environment())
    elif role != identity.LAUNCHER:
        _become_child(listening=role == identity.WORKER)
    return True


def _enter_job(role: str) -> None:
    if "SLURM_STEP_GPUS" in os.environ and role in (identity.RANK, identity.LAUNCHER):
        from . import task_gpus

        attempt(task_gpus.start_reader, run_dir)
    os.register_at_fork(after_in_child=lambda: attempt(_forked))
    if role == identity.LAUNCHER:
        identity.mark_children(role)


def await_job(role: str) -> None:
    """Under `hangwatch env`, become a rank now if a launcher says so, or else when that shows."""
    global _jobless_role
    from . import unprefixed

    _jobless_role = role
    if role == identity.RANK and (launched := unprefixed.launched_rank()):
        become_rank(launched)


def _first_step() -> None:
    """Make a rank of a script that trains, although nothing has launched it as one."""
    if _jobless_role == identity.RANK:
        from . import unprefixed

        tracker.on_step = None
        become_rank(unprefixed.launched_rank())


def find_job(member: identity.RankIdentity | None, claimed: bool = False) -> None:
    """If this process awaits a job, join that of the launch which it is a `member` of.

    With None, it begins a job of its own. `claimed` says that the user has asked for it.
    """
    global run_dir, _jobless_role
    if not _jobless_role or (_jobless_role == identity.RAY_WORKER and not claimed):
        return
    from . import standalone, unprefixed

    role = identity.LAUNCHER if _jobless_role == identity.LAUNCHER else identity.RANK
    if claimed or role == identity.LAUNCHER or not unprefixed.is_interactive():
        _jobless_role = ""
        if standalone.join(member):
            run_dir = discovery.find_run_dir(needed=False)
            _enter_job(role)


def join_as_ray_worker() -> bool:
    """Join the job that the environment now describes, and return whether that has worked.

    The worker has no rank until it joins a process group, as it inherits its raylet's variables.
    """
    global run_dir, _jobless_role
    _jobless_role, run_dir = "", discovery.find_run_dir(needed=True)
    _enter_job(identity.RAY_WORKER)
    return become_rank() is not None


def launch_begins() -> None:
    """Begin a job if this is a launcher that awaits one, so that its ranks inherit the job."""
    global began_job
    if _jobless_role == identity.LAUNCHER:
        import atexit

        from . import standalone

        find_job(None)
        began_job = bool(run_dir)
        atexit.register(attempt, standalone.leave, run_dir, os.getpid())


def claim() -> None:
    """Make this process a rank, for `hangwatch.start()`."""
    global run_dir, _jobless_role
    launched = None
    if rank is None and identity.role() == identity.RAY_WORKER:  # Its driver is not watched.
        launched = identity.rank_from_environment()
        if layout.JOB_VARIABLE in os.environ:
            run_dir = discovery.find_run_dir(needed=True)
            _enter_job(identity.RANK)
        else:
            _jobless_role = identity.RAY_WORKER
    find_job(identity.rank_from_environment(), claimed=True)
    become_rank(launched)


def mark(name: str) -> None:
    """Create an empty file in the run folder, as a message to the relay."""
    try:
        open(f"{run_dir}/{name}", "w").close()
    except OSError:
        pass


def become_rank(launched: identity.RankIdentity | None = None) -> RankAgent | None:
    """Make this process a rank if it is not one yet. Return None if it cannot have a journal."""
    global endpoint, rank, _failed
    find_job(launched)
    if rank is None and not _failed and os.path.isdir(run_dir):
        import atexit

        from .rank import RankAgent
        from .sampler import TICK_S, RankSampler

        discovery.turn_on_start_events()
        try:
            endpoint = endpoint or StackEndpoint(run_dir, _progress)
            created = RankAgent(run_dir, get_tracker(), endpoint, launched)
            # Registered before any of the job's handlers, so it runs after all of them.
            atexit.register(attempt, _finish, created)
            endpoint.catch_faults()
            endpoint.listen(RankSampler(created).tick, TICK_S)
            rank = created
        except OSError as error:
            _failed = True
            warn(f"process {os.getpid()} runs unwatched: cannot write to {run_dir}: {error}")
            mark("registered")  # Otherwise the relay would warn about the same problem.
        else:
            identity.mark_children(identity.RANK)
    return rank


def _finish(owner: RankAgent) -> None:
    if rank is owner:  # A forked child inherits the exit handler, but is not that rank.
        owner.finish()


def _become_child(listening: bool) -> None:
    """Give a process that is not a rank its endpoint, with a thread only if `listening`."""
    global endpoint
    try:
        endpoint = StackEndpoint(run_dir, _progress)
    except OSError:
        return  # The job has ended, or the disk is full. A child's stack is not worth a warning.
    if listening:
        # Import it here and not in the agent's thread, or a fork could inherit a held import lock.
        from . import places  # noqa: F401

        endpoint.listen(_worker_tick, interval_s=0.4)
    else:
        endpoint.publish()


def _forked() -> None:
    """Reset the state in a forked child, which must never write to its parent's journal."""
    global endpoint, rank
    inherited, endpoint, rank = endpoint, None, None
    globals().pop("tracker", None)
    if inherited is not None:
        inherited.close_after_fork()
    caller = sys._getframe(3).f_code.co_filename  # Skip attempt() and the lambda.
    if run_dir and not caller.endswith("/subprocess.py"):
        # Only multiprocessing's workers get a thread. A plain fork may be about to do something
        # that requires a single-threaded process.
        _become_child(listening=caller.endswith(("/popen_fork.py", "/forkserver.py")))
