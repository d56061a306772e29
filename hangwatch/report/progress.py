"""Words the parts of a running job's status that the coordinator sends as sentences."""

import math

from hangwatch.diagnosis.actors.graph import Runner
from hangwatch.model import Bar, Frame
from hangwatch.model.status import WorldStatus
from hangwatch.model.suspects import RayName
from hangwatch.report.wording.actors import works
from hangwatch.report.wording.phrases import ray_names, where
from hangwatch.runtime import words

SUSPENDED = "no time counts until it is resumed"


def world_summary(world: WorldStatus, headline: str | None) -> str:
    """Say why the world is in its state. `headline` is that of its open hang, if it has one."""
    if world.state == "suspended":
        return SUSPENDED
    if headline is not None:
        return headline
    if all(row.state == "idle" for row in world.rows):
        return "its ranks are idle until Ray calls them"
    waiting, awaited = world.ranks_in("waiting"), world.ranks_in("awaited")
    if waiting and awaited:
        held = f"{words.ranks(waiting, 'waits', 'wait')} for {words.ranks(awaited)}"
        return f"{held}, still at work" if world.state == "waiting" else held
    if world.state == "quiet":
        return f"no rank has made progress for {words.duration(world.stall_s)}"
    if world.state == "starting":
        return "no step has been made yet"
    pace = f"; a step takes {words.brief_duration(world.step_s)}" if world.step_s else ""
    return f"step {world.step}{pace}"


def notes_on_gaps(unreachable_head: str | None, lost: list[str], unjudged: bool) -> list[str]:
    """Say what the status does not cover."""
    notes = ["the job has worked without steps that hangwatch can see"] if unjudged else []
    if unreachable_head is not None:
        notes.append(f"this node is not in touch with {unreachable_head}, so it sees only itself")
    if lost:
        notes.append(words.nodes(lost, "does not answer", "do not answer"))
    return notes


def ray_summary(still_s: float = 0.0, left_s: float = math.inf) -> str:
    """Say how a Ray job stands, given how long its most overdue wait has seen no progress."""
    if not still_s:
        return "the work that the job waits for makes progress"
    due = "" if left_s == math.inf else f"; counts as hung in {words.duration(left_s)}"
    return f"the awaited work has made no progress for {words.duration(still_s)}{due}"


def awaited_text(runner: Runner) -> str | None:
    """Say what a task of a Ray job waits for, if anything."""
    others = {one.beat.id: RayName.of(one.beat) for one in (*runner.awaited, *runner.peers[:64])}
    parts = [ray_names(list(others.values()))] if others else []
    parts += [f"{works(runner.queued)} (pending)"] if runner.queued else []
    parts += [works(runner.unseen)] if runner.unseen else []
    return ", ".join(parts) or None


def place_text(frame: Frame) -> str:
    return f"{where(frame)} in {frame.function}"


def bar_text(bar: Bar) -> str:
    return f"{bar.label} {bar.n}/{bar.total}".strip()
