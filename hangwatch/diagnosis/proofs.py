"""Tests a rule's proof against the events that could still free the job.

A proof can end a job within seconds. A finding that fails this test is not dropped: it only has to
wait for a deadline, or for the job's end.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from hangwatch.diagnosis.context import RuleContext
from hangwatch.diagnosis.leftovers import is_in_collective, is_probing, waits_elsewhere
from hangwatch.diagnosis.reading import in_last_call
from hangwatch.model import Channel, RankState, Thread, gaps
from hangwatch.model.findings import Finding
from hangwatch.model.ranks import Escapes
from hangwatch.model.reasons import Mismatch
from hangwatch.model.stacks import library_frames, passes_through

# A timeout that is this near is awaited even if no handler is seen, since a library may have one.
_SOON_S = 20.0
_LATE_S = 10.0  # A timeout that is this long overdue does not apply to the wait.
_WAIT_WITH_ARGUMENTS = re.compile(r"(?<!\bos)\.wait\((?!\s*\))")


def tested(context: RuleContext, finding: Finding) -> Finding:
    """Return the finding, without its proof if a rank that it holds up could still go on."""
    if not finding.proven or context.stage == "ended":
        return finding
    named = {*finding.waiting, *(suspect.rank for suspect in finding.suspects)}
    states = [context.snapshot.ranks[rank] for rank in sorted(context.live & named)]
    timing_out, aborting = [], []
    for state in (state for state in states if not state.beat.failed):
        channels = list(_awaited_channels(context, finding, state))
        threads = [t for t in state.process.threads if t.main or _is_in_a_wait(t)]
        if any(_times_out(state, thread, channels) for thread in threads):
            timing_out.append(state.beat.rank)
        elif _may_abort(state, channels):
            aborting.append(state.beat.rank)
    unknown = [gaps.MayTimeOut(tuple(timing_out)), gaps.MayAbort(tuple(aborting))]
    unknown = [gap for gap in unknown if gap.ranks]
    return replace(finding, proven=False, gaps=(*finding.gaps, *unknown)) if unknown else finding


def _awaited_channels(
    context: RuleContext, finding: Finding, state: RankState
) -> Iterator[Channel]:
    """Yield the channels in which the rank may be waiting, each with the rank's own timeout."""
    keys = {wait.channel.key for wait in context.graph.of.get(state.beat.rank, ())}
    if isinstance(finding.reason, Mismatch):
        keys.add(finding.reason.comparison.channel.key)
    if in_last_call(state):
        keys.add(state.calls[-1].channel)
    for count in state.beat.counts:
        if count.channel.key in keys and not waits_elsewhere(state, count.channel):
            yield count.channel


def _is_in_a_wait(thread: Thread) -> bool:
    return is_in_collective(thread) or _has_unknown_timeout(thread)


def _has_unknown_timeout(thread: Thread) -> bool:
    """Return whether the thread is in a wait whose timeout could not be read.

    `work.wait` and a store's `wait` are native, so their arguments never can be. The timeout of
    `monitored_barrier` is known only if the agent has answered.
    """
    top = thread.stack[-1] if thread.stack else None
    if top and top.function == "monitored_barrier":
        return thread.escapes is None or thread.escapes.timeout_s is None
    return bool(top and top.user and _WAIT_WITH_ARGUMENTS.search(top.code or ""))


def _times_out(state: RankState, thread: Thread, channels: list[Channel]) -> bool:
    """Return whether a timeout may end the thread's wait, and let the rank go on."""
    if _has_unknown_timeout(thread):
        return True
    escapes = thread.escapes or Escapes()
    limits = [(c.timeout_s, escapes.no_watchdog or not c.traits.has_watchdog) for c in channels]
    # A library's handlers are not read, and one may probe with a group or a timeout of its own.
    own_limit = escapes.timeout_s is not None or any(map(_is_side_group, channels))
    catches = escapes.catches or (own_limit and _is_called_by_a_library(thread))
    if escapes.timeout_s is not None:
        limits = [(escapes.timeout_s, True)]
    return any(
        -_LATE_S < limit_s - state.beat.quiet_s < _SOON_S
        or (raises and catches and is_probing(limit_s))
        for limit_s, raises in limits
        if limit_s is not None
    )


def _is_side_group(channel: Channel) -> bool:
    return channel.kind == "group" and channel.label != "default"


def _is_called_by_a_library(thread: Thread) -> bool:
    return any(not passes_through((f,), "/torch/") for f in library_frames(thread.stack))


def _may_abort(state: RankState, channels: list[Channel]) -> bool:
    """Return whether the rank has code to abort a group, which cancels the calls on its device."""
    has_code = any(t.escapes and t.escapes.aborts for t in state.process.threads)
    return has_code and any(channel.traits.enqueues for channel in channels)
