"""Tells the calls that hold a rank up from those that it has only left open.

An asynchronous call may stay open for long, or for ever, as does a receive for a signal to stop. By
the counts its rank waits all that time. Where calls block their caller, the stack can clear it.
"""

from collections.abc import Iterable

from hangwatch.agent import frameworks
from hangwatch.diagnosis.reading import in_last_call, is_blocked
from hangwatch.model import Call, Channel, RankState, Thread
from hangwatch.model.stacks import passes_through

_C10D = frameworks.waiting_paths()
_LONGEST_PROBE_S = 480.0
_STEPS_PAST = 20


def is_probing(timeout_s: float | None) -> bool:
    """Return whether a job may mean to outlive this timeout. A longer one is a last resort."""
    return timeout_s is not None and timeout_s < _LONGEST_PROBE_S


def is_in_collective(thread: Thread) -> bool:
    """Return whether the thread stands in one of a framework's functions for collectives."""
    return passes_through(thread.stack[-1:], *_C10D)


def waits_elsewhere(state: RankState, channel: Channel) -> bool:
    """Return whether the rank stands in a later call, and so not in one on this channel."""
    main, calls = state.process.main, state.calls
    own = next((call for call in reversed(calls) if call.channel == channel.key), None)
    if channel.traits.enqueues or main is None or own is None or own.thread is not None:
        return False
    if own is calls[-1]:
        return False
    if not in_last_call(state):  # It may be in `wait()`, but hardly for a call that has expired.
        return is_probing(channel.timeout_s) and own.step + _STEPS_PAST <= state.beat.step
    # A backward pass waits for all the calls that it has made, on whichever channels.
    return is_in_collective(main) or own.step < state.beat.step


def may_have_timed_out(channel: Channel, calls: Iterable[Call], issued: Iterable[int]) -> bool:
    """Return whether these calls with one number may never have met, since one had timed out.

    The agent does not see the error of an asynchronous call. But its rank then stays a call ahead,
    and the next call of its peers is from another step.
    """
    apart = len({call.step for call in calls}) > 1 and len(set(issued)) > 1
    return apart and is_probing(channel.timeout_s)


def is_left_open(state: RankState, channel: Channel) -> bool:
    """Return whether the rank is known not to wait for its calls on this channel."""
    main = state.process.main
    if channel.traits.enqueues or main is None or not main.stack:
        return False
    in_own_code = main.stack[-1].user and not (is_blocked(state) or in_last_call(state))
    by_main = all(call.thread is None for call in state.calls if call.channel == channel.key)
    return (in_own_code and by_main) or waits_elsewhere(state, channel)
