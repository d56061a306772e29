"""What this process is to hangwatch, and how that changes at a fork or a rendezvous."""

from __future__ import annotations

import os
import sys

from . import discovery, identity, layout
from .endpoint import StackEndpoint
from .safety import attempt, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .progress import ProgressTracker
    from .rank import RankAgent

tracker: ProgressTracker  # made on its first use, since most processes that are no rank have none
endpoint: StackEndpoint | None = None
rank: RankAgent | None = None
run_dir = ""
_failed = False


def get_tracker() -> ProgressTracker:
    global tracker
    if "tracker" not in globals():
        from .progress import ProgressTracker

        made = ProgressTracker()
        made.on_progress = _child_progressed
        tracker = globals().setdefault("tracker", made)  # Another thread may have been quicker.
    return tracker


def __getattr__(name: str) -> ProgressTracker:
    if name != "tracker":
        raise AttributeError(name)
    return get_tracker()


def _progress() -> int:
    return int(tracker.counters[layout.PROGRESS]) if "tracker" in globals() else 0


def _traces() -> list[bytes]:
    poller = rank.poller if rank else None
    return poller.dumps() if poller else []


def _child_progressed() -> None:
    if endpoint is not None:
        endpoint.note_progress()


def begin() -> bool:
    """Whether this process belongs to a watched job."""
    global run_dir
    role = identity.role()
    run_dir = discovery.find_run_dir(needed=role in (identity.RANK, identity.LAUNCHER))
    if not run_dir:
        return False
    if role == identity.WRAPPER:
        _mark("nested")  # A second prefix watches its ranks itself, so none will register here.
        return False
    os.register_at_fork(after_in_child=lambda: attempt(_forked))
    if role == identity.LAUNCHER:
        identity.mark_children(role)
    elif role == identity.RANK:
        become_rank(identity.rank_from_environment())
    else:
        _become_child(listening=role == identity.WORKER)
    return True


def _mark(name: str) -> None:
    try:
        open(f"{run_dir}/{name}", "w").close()
    except OSError:
        pass


def become_rank(launched: identity.RankIdentity | None = None) -> RankAgent | None:
    """This process as a rank, or None where it cannot have a journal."""
    global endpoint, rank, _failed
    if rank is None and not _failed and os.path.isdir(run_dir):
        import atexit

        from .rank import RankAgent
        from .sampler import TICK_S, RankSampler

        try:
            endpoint = endpoint or StackEndpoint(run_dir, _progress, _traces)
            created = RankAgent(run_dir, get_tracker(), endpoint, launched)
            # Registered before any of the job's handlers, so it runs after all of them.
            atexit.register(attempt, _finish, created)
            endpoint.catch_faults()
            endpoint.listen(RankSampler(created).tick, TICK_S)
            rank = created
        except OSError as error:
            _failed = True
            warn(f"process {os.getpid()} runs unwatched: cannot write to {run_dir}: {error}")
            _mark("registered")  # The relay need not say it again.
        else:
            identity.mark_children(identity.RANK)
    return rank


def _finish(owner: RankAgent) -> None:
    if rank is owner:  # A forked child inherits the exit handler, but is not that rank.
        owner.finish()


def _become_child(listening: bool) -> None:
    global endpoint
    try:
        endpoint = StackEndpoint(run_dir, _progress, _traces)
    except OSError:
        return  # The job has ended, or the disk is full. A child's stack is not worth a warning.
    if listening:
        from . import places  # noqa: F401  (A thread that imports may leave a fork its lock.)

        endpoint.listen(endpoint.note_place, interval_s=0.4)
    else:
        endpoint.publish()


def _forked() -> None:
    """The journal's pages are shared with the parent, so the child must never write to them."""
    global endpoint, rank
    inherited, endpoint, rank = endpoint, None, None
    globals().pop("tracker", None)
    if inherited is not None:
        inherited.close_after_fork()
    caller = sys._getframe(3).f_code.co_filename  # past attempt() and the lambda
    if not caller.endswith("/subprocess.py"):
        # A bare fork gets no thread: it may be about to do what only a lone thread can.
        _become_child(listening=caller.endswith(("/popen_fork.py", "/forkserver.py")))
