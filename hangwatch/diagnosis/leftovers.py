"""Tells the calls that hold a rank up from those that it has only left open.

An asynchronous call may stay open for long, or for ever, as does a receive for a signal to stop. By
the counts its rank waits all that time. Where calls block their caller, the stack can clear it.
"""

from hangwatch.agent import frameworks
from hangwatch.diagnosis.reading import in_last_call, is_blocked
from hangwatch.model import Channel, RankState, Thread
from hangwatch.model.stacks import passes_through

_C10D = frameworks.waiting_paths()


def is_in_collective(thread: Thread) -> bool:
    """Return whether the thread stands in one of a framework's functions for collectives."""
    return passes_through(thread.stack[-1:], *_C10D)


def waits_elsewhere(state: RankState, channel: Channel) -> bool:
    """Return whether the rank stands in a later call, and so not in one on this channel."""
    main, calls = state.process.main, state.calls
    own = next((call for call in reversed(calls) if call.channel == channel.key), None)
    if channel.traits.enqueues or main is None or own is None or own.thread is not None:
        return False
    if own is calls[-1] or not in_last_call(state):
        return False
    # A backward pass waits for all the calls that it has made, on whichever channels.
    return is_in_collective(main) or own.step < state.beat.step


def is_left_open(state: RankState, channel: Channel) -> bool:
    """Return whether the rank is known not to wait for its calls on this channel."""
    main = state.process.main
    if channel.traits.enqueues or main is None or not main.stack:
        return False
    in_own_code = main.stack[-1].user and not (is_blocked(state) or in_last_call(state))
    by_main = all(call.thread is None for call in state.calls if call.channel == channel.key)
    return (in_own_code and by_main) or waits_elsewhere(state, channel)
