"""What every answer of `attach` must add: what it cannot know, and how to learn more. Pure."""

from hangwatch.diagnosis import gpus
from hangwatch.runtime import words
from hangwatch.sources.attach import motion
from hangwatch.sources.attach.seen import Seen, Trace

_MAX_LINES = 6
# By a part of the name of the kernel's function.
_SLEEPS = {
    "nanosleep": "in a timed sleep",
    "futex": "waiting for a lock or a collective",
    "pipe": "waiting on a pipe",
    "do_wait": "waiting for a child",
    "lock_inode": "waiting for a file lock",
    "poll": "waiting on a socket or a pipe",
}


def stackless(seen: Seen) -> list[int]:
    return [rank for rank, state in seen.snapshot.ranks.items() if state.process.main is None]


def _elsewhere(seen: Seen) -> set[int]:
    return set(range(seen.snapshot.size)) - seen.snapshot.ranks.keys() - seen.gone


def use_of(trace: Trace) -> str:
    parts = [f"{trace.use.cpu_share:.0%} CPU"] if motion.is_busy(trace) else []
    if trace.use.bytes_per_s >= 2**16:
        parts.append(f"{trace.use.bytes_per_s / 2**20:.1f} MiB/s")
    return ", ".join(parts)


def condition(seen: Seen, rank: int) -> str:
    """What /proc alone tells of a rank."""
    state = seen.snapshot.ranks[rank]
    process, trace = state.process, seen.traces[state.process.pid]
    if process.state == "stopped":
        return "stopped"
    sleep = next((text for part, text in _SLEEPS.items() if part in trace.sleeps_in), "idle")
    own = f"waiting for {process.awaited.text}" if process.awaited else use_of(trace) or sleep
    busy = sum(motion.is_busy(seen.traces[child.pid]) for child in state.children)
    return f"{own}; {busy} of its {len(state.children)} children busy" if busy else own


def usage(seen: Seen) -> list[str]:
    """For the ranks that have no stack to show."""
    alike: dict[str, list[int]] = {}
    for rank in stackless(seen):
        alike.setdefault(condition(seen, rank), []).append(rank)
    return [words.sentence(f"{words.ranks(r)}: {text}") for text, r in alike.items()][:_MAX_LINES]


def unknown(seen: Seen) -> list[str]:
    snapshot = seen.snapshot
    found = []
    if blind := stackless(seen):
        traces = (seen.traces[snapshot.ranks[rank].process.pid] for rank in blind)
        why = next((trace.problem for trace in traces if trace.problem), "no Python runs")
        found.append(f"the stacks of {words.ranks(blind)} ({why})")
    if elsewhere := _elsewhere(seen):
        found.append(f"everything about {words.ranks(elsewhere)}: not found on this node")
    if not seen.numbered:
        pids = ", ".join(str(state.process.pid) for state in snapshot.ranks.values())
        found.append(f"the ranks' own numbers: here they are in the order of starting (pid {pids})")
    calls = ", and the collectives' groups and sequence numbers" if snapshot.size > 1 else ""
    return [*found, f"the step, how long it has been so{calls}", *gpus.unknown(snapshot)]


def advice(seen: Seen) -> list[str]:
    found = [seen.remedy] if seen.remedy and stackless(seen) else []
    found += ["Run attach on the job's other nodes too."] if _elsewhere(seen) else []
    return [*found, "Look again, or for longer with --duration. Under hangwatch, more is known."]
