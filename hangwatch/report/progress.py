"""Words the parts of a running job's status that the coordinator sends as sentences."""

from hangwatch.model import Bar, Frame
from hangwatch.model.status import WorldStatus
from hangwatch.report.wording.phrases import where
from hangwatch.runtime import words


def world_summary(world: WorldStatus, headline: str | None) -> str:
    """Say why the world is in its state. `headline` is that of its open hang, if it has one."""
    if world.state == "suspended":
        return "no time counts until it is resumed"
    if headline is not None:
        return headline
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


def place_text(frame: Frame) -> str:
    return f"{where(frame)} in {frame.function}"


def bar_text(bar: Bar) -> str:
    return f"{bar.label} {bar.n}/{bar.total}".strip()
