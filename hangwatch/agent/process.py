"""What this process is to hangwatch, and how that changes at a fork or a rendezvous."""

from __future__ import annotations

import os
import sys

from . import discovery, identity, layout
from .card import Card
from .safety import attempt, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rank import Rank
    from .work import Work

work: Work  # made on its first use, since most processes that are no rank have none
card: Card | None = None
rank: Rank | None = None
run_dir = ""
_failed = False


def get_work() -> Work:
    global work
    if "work" not in globals():
        from .work import Work

        made = Work()
        made.on_progress = _child_progressed
        work = globals().setdefault("work", made)  # Another thread may have been quicker.
    return work


def __getattr__(name: str) -> Work:
    if name != "work":
        raise AttributeError(name)
    return get_work()


def _progress() -> int:
    return int(work.counters[layout.PROGRESS]) if "work" in globals() else 0


def _traces() -> list[bytes]:
    poller = rank.poller if rank else None
    return poller.dumps() if poller else []


def _child_progressed() -> None:
    if card is not None:
        card.note_progress()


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
        become_rank(identity.seat_from_environment())
    else:
        _become_child(listening=role == identity.WORKER)
    return True


def _mark(name: str) -> None:
    try:
        open(f"{run_dir}/{name}", "w").close()
    except OSError:
        pass


def become_rank(seat: identity.Seat | None = None) -> Rank | None:
    """This process as a rank, or None where it cannot have a journal."""
    global card, rank, _failed
    if rank is None and not _failed and os.path.isdir(run_dir):
        import atexit

        from .rank import Rank
        from .sampler import TICK_S, Sampler

        try:
            card = card or Card(run_dir, _progress, _traces)
            created = Rank(run_dir, get_work(), card, seat)
            # Registered before any of the job's handlers, so it runs after all of them.
            atexit.register(attempt, _finish, created)
            card.catch_faults()
            card.listen(Sampler(created).tick, TICK_S)
            rank = created
        except OSError as error:
            _failed = True
            warn(f"process {os.getpid()} runs unwatched: cannot write to {run_dir}: {error}")
            _mark("registered")  # The relay need not say it again.
        else:
            identity.mark_children(identity.RANK)
    return rank


def _finish(owner: Rank) -> None:
    if rank is owner:  # A forked child inherits the exit handler, but is not that rank.
        owner.finish()


def _become_child(listening: bool) -> None:
    global card
    try:
        card = Card(run_dir, _progress, _traces)
    except OSError:
        return  # The job has ended, or the disk is full. A child's stack is not worth a warning.
    if listening:
        from . import places  # noqa: F401  (A thread that imports may leave a fork its lock.)

        card.listen(card.note_place, interval_s=0.4)
    else:
        card.publish()


def _forked() -> None:
    """The journal's pages are shared with the parent, so the child must never write to them."""
    global card, rank
    inherited, card, rank = card, None, None
    globals().pop("work", None)
    if inherited is not None:
        inherited.abandon()
    caller = sys._getframe(3).f_code.co_filename  # past attempt() and the lambda
    if not caller.endswith("/subprocess.py"):
        # A bare fork gets no thread: it may be about to do what only a lone thread can.
        _become_child(listening=caller.endswith(("/popen_fork.py", "/forkserver.py")))
