"""The rules for a hang or a crash, in one list with the surest first.

A rule is a function from a `RuleContext` to a `Finding` or None. To add one, write it in a module
here and give it a row in `RULES`. Wrong data, slowness and early exits have modules here too, but
no rows, because the coordinator asks for each of them separately.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from hangwatch.diagnosis.context import RuleContext, Stage
from hangwatch.diagnosis.logs import failures, timeouts
from hangwatch.diagnosis.rules import (
    connecting,
    connections,
    cores,
    cycles,
    exits,
    hardware,
    host,
    mismatch,
    nodes,
    ports,
    sampled,
    stalls,
)
from hangwatch.model.findings import Finding

Capability = Literal["calls", "stacks", "steps", "timing", "samples", "log"]  # fields of `Coverage`


class Rule(NamedTuple):
    """One row of `RULES`.

    Of the rules about ranks, only the first that finds something counts. `nobody_behind` explains
    nearly any passed deadline, so a new rule for one belongs above it. The rules about nodes are
    all checked besides, and each needs a case in `ranking.main_finding`.
    """

    check: Callable[[RuleContext], Finding | None]
    needs: tuple[Capability, ...]
    stages: tuple[Stage, ...] | None = None  # None for every stage
    about: Literal["ranks", "nodes"] = "ranks"

    def applies(self, context: RuleContext) -> bool:
        """Whether the snapshot covers what the rule needs, and the job is at one of its stages."""
        covered = all(getattr(context.snapshot.coverage, need) for need in self.needs)
        return covered and (self.stages is None or context.stage in self.stages)


_CALLS: tuple[Capability, ...] = ("calls",)
_SAMPLES: tuple[Capability, ...] = ("samples",)
_LOG: tuple[Capability, ...] = ("log",)
_STARTED: tuple[Stage, ...] = ("running", "overdue", "exiting", "ended")
_ALIVE: tuple[Stage, ...] = ("running", "overdue")
_OVERDUE: tuple[Stage, ...] = ("overdue",)
_SAMPLED: tuple[Stage, ...] = ("sampled",)

RULES = (
    # What a log shows to have broken explains whatever the dumps beside it show.
    Rule(failures.node_failed, _LOG),
    Rule(failures.raised_first, _LOG),
    Rule(failures.port_failed, _LOG),
    Rule(failures.died_first, _LOG),
    Rule(exits.failed_in_python, _CALLS, _STARTED),
    Rule(mismatch.calls_differ, _CALLS, _STARTED),
    # A mismatch can kill a rank with a signal, so such a death counts only after that rule.
    Rule(exits.failed_in_any_way, _CALLS, _STARTED),
    Rule(exits.left_before_the_errors, _CALLS, (*_ALIVE, "ended")),
    Rule(exits.waits_timed_out, _CALLS, ("ended",)),
    Rule(exits.died_while_needed, _CALLS, _ALIVE),
    Rule(stalls.endless_loop, _CALLS, _OVERDUE),
    Rule(cycles.misnumbered_group, _CALLS, _ALIVE),
    Rule(cycles.proven_cycle, _CALLS, _ALIVE),
    # The rest cannot prove anything, so they wait for a deadline.
    Rule(exits.left_while_awaited, _CALLS, _OVERDUE),
    Rule(stalls.ranks_never_joined, _CALLS, _OVERDUE),
    Rule(stalls.stuck_in_streams, _CALLS, _OVERDUE),
    Rule(stalls.waits_form_a_cycle, _CALLS, _OVERDUE),
    Rule(stalls.ranks_behind, _CALLS, _OVERDUE),
    Rule(stalls.nobody_behind, _CALLS, _OVERDUE),
    # Without counts of calls, stack samples still allow a guess.
    Rule(sampled.stopped_ranks, _SAMPLES, _SAMPLED),
    Rule(sampled.left_while_needed, _SAMPLES, _SAMPLED),
    Rule(sampled.stuck_ranks, _SAMPLES, _SAMPLED),
    Rule(sampled.different_calls, _SAMPLES, _SAMPLED),
    Rule(sampled.waiting_ranks, _SAMPLES, _SAMPLED),
    Rule(sampled.still_with_faulty_gpu, _SAMPLES, _SAMPLED),
    Rule(sampled.idle_ranks, _SAMPLES, _SAMPLED),
    # A log holds at most each rank's last call.
    Rule(timeouts.calls_differ, _LOG),
    Rule(timeouts.ranks_awaited, _LOG),
    Rule(timeouts.ranks_behind, _LOG),
    Rule(timeouts.ranks_silent, _LOG),
    Rule(timeouts.nobody_to_blame, _LOG),
    Rule(nodes.node_lost, ("timing",), about="nodes"),
    Rule(nodes.nodes_absent, (), about="nodes"),
)

# These are all checked once there is a verdict, since a job can run on with a hardware fault.
# Of the faults that explain it, the first leads the headline.
HARDWARE_RULES: tuple[Callable[[RuleContext], Iterable[Finding]], ...] = (
    host.out_of_memory,
    host.out_of_space,
    host.stalled_mount,
    hardware.gpu_fault,
    ports.failed_ports,
    ports.affected_ports,
    connections.failing_paths,
    connecting.cannot_connect,
    hardware.slow_gpu_link,
    cores.over_quota,
    cores.crowded_cores,
    host.under_pressure,
)
