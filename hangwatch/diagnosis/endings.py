"""Sorts the ranks that have ended into causes, victims, and ranks that were told to stop."""

import re
import signal

from hangwatch.diagnosis.reading import is_destroying, place
from hangwatch.diagnosis.waits import Graph
from hangwatch.diagnosis.watchdog import Watchdog
from hangwatch.model import Ending, Error, RankState, Snapshot
from hangwatch.model.suspects import Fate

_PEER_ERROR = re.compile(
    r"^Dist(Backend|Network|Store)?Error|/gloo/|monitoredBarrier|NCCL (error|comm)|Watchdog caught"
    r"|^RuntimeError.*(Connection (closed|reset)|Timed out|Socket Timeout|[Ww]ait timeout)"
)
# These come from the communication library too, but no peer causes them.
_OWN_ERROR = re.compile(
    r"EADDRINUSE|[Aa]ddress already in use|[Oo]ut of memory|Duplicate GPU|same GPU"
    r"|device-side assert|illegal (memory access|instruction)|misaligned address"
)
# These steer a program, and say nothing of a failure.
_CONTROL_FLOW = frozenset(
    (
        *("StopIteration", "StopAsyncIteration", "Empty", "Full", "QueueEmpty", "QueueFull"),
        *("BlockingIOError", "InterruptedError", "CancelledError", "KeyboardInterrupt"),
    )
)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A rank's sockets close a moment before its end is recorded, so its peers may seem to fail first.
_SLACK_S = 2.0


class Endings:
    """How the ranks of a snapshot have ended, and which of them ended first."""

    def __init__(self, snapshot: Snapshot, of_the_living: Graph) -> None:
        beats, states = of_the_living.beats, snapshot.ranks
        live = {rank for rank, beat in beats.items() if not beat.dead}
        all_live, absent = len(live) == len(beats), of_the_living.absent
        everyone = of_the_living if all_live else Graph(beats, set(beats), absent)
        self.by_rank = {r: e for r, s in states.items() if (e := _true_ending(s))}
        watchdog = Watchdog(snapshot, everyone)
        self.aborted = {rank for rank, e in self.by_rank.items() if watchdog.gave_up(rank, e)}
        # The ranks that failed with a communication error, or that the watchdog aborted for one.
        self.victims = self.aborted | {r for r in self.by_rank if _lost_a_peer(states[r].ending)}
        stopped = {rank for rank, ending in self.by_rank.items() if was_told_to_stop(ending)}
        # The waits as they were when the trouble began, including those of ranks that died of it.
        waiters = live | self.victims | stopped
        self.graph = of_the_living if all_live else Graph(beats, waiters, absent)
        self.job_over = snapshot.over or not (live or snapshot.unanswered)
        self.first_error_age_s = max((self.by_rank[r].age_s for r in self.victims), default=0.0)
        # The ranks that ended before the first victim did, and those of them that failed unasked.
        self.early = {
            rank: ending
            for rank, ending in self.by_rank.items()
            if rank not in self.victims and ending.age_s >= self.first_error_age_s - _SLACK_S
        }
        self.failures = {
            r: ending
            for r, ending in self.early.items()
            if (beats[r].failed or states[r].ending is None) and r not in stopped
        }


def was_told_to_stop(ending: Ending) -> bool:
    """Return whether a user, a launcher or a scheduler asked the rank to end."""
    if ending.how == "exception":
        return ending.error is not None and ending.error.text.startswith("KeyboardInterrupt")
    told = ending.status is not None and ending.status - 128 in _STOP_SIGNALS
    return told or (ending.signal in _STOP_SIGNALS and not ending.status)


def has_left(state: RankState) -> bool:
    """Return whether the rank's script is over, and no exit handler of the user's is running."""
    return state.beat.dead or (state.beat.left and place(state.process.stack) is None)


def fate(ending: Ending) -> Fate:
    """Reduce an ending to the facts that a headline needs."""
    frame = place(ending.stack)
    at = frame.location if frame else None
    if ending.how == "exception" and ending.error is not None:
        return Fate("raised", ending.error.type_name, at=at)
    if ending.how == "signal" and ending.signal is not None:
        return Fate("killed", signal=ending.signal, at=at)
    if ending.how == "unknown":
        return Fate("unknown", status=ending.status)
    # A launcher sends SIGTERM whenever a peer fails, so that says nothing about this rank.
    later = None if ending.signal == signal.SIGTERM else ending.signal
    if ending.how == "return":
        return Fate("returned", status=ending.status or 0, signal=later)
    return Fate("called", ending.how, ending.status or 0, later, at)


def _lost_a_peer(ending: Ending | None) -> bool:
    """Return whether the rank raised a communication error that a peer can have caused."""
    return ending is not None and ending.error is not None and is_peer_error(ending.error)


def is_own_failure(error: Error) -> bool:
    """Return whether an exception shows a failure, and one that no other rank has caused."""
    steers = error.type_name in _CONTROL_FLOW or error.caught == "in library"
    return not steers and not is_peer_error(error)


def is_peer_error(error: Error) -> bool:
    """Return whether an exception is, or follows from, a communication error that a peer caused."""
    texts = (error.text, *error.causes)
    return any(_PEER_ERROR.search(text) and not _OWN_ERROR.search(text) for text in texts)


def _true_ending(state: RankState) -> Ending | None:
    """Return the exception after which a rank cleans up, if it died or is blocked while it does.

    On NCCL, destroy_process_group waits for the peers on its host, which in turn wait for it.
    """
    ending = state.ending
    is_recent = state.thread_error_age_s <= state.beat.progress_age_s + _SLACK_S
    blocked = is_recent and is_destroying(state)
    cut_short = ending.how in ("signal", "unknown") if ending else blocked
    if cut_short and state.thread_error:
        thread, error = state.thread_error
        if thread == "MainThread" and is_own_failure(error):
            age_s = max(ending.age_s if ending else 0.0, state.thread_error_age_s)
            phase = ending.phase if ending else state.beat.phase
            return Ending("exception", age_s, phase, 1, None, error.stack, error)
    return ending
