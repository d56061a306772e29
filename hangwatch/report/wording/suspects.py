"""Words the suspects: what each did at its place, and the facts about it."""

from collections.abc import Iterable

from hangwatch.diagnosis.reading import place
from hangwatch.model import Error, ReportedSuspect
from hangwatch.model import suspects as facts
from hangwatch.model.suspects import Fact, PlaceMeaning, Suspect
from hangwatch.report.wording.chains import describe_failed, describe_step
from hangwatch.report.wording.phrases import (
    in_thread,
    made_at,
    numbered_name,
    process_name,
    ray_title,
    signature,
    where,
)
from hangwatch.runtime import words

_VERBS: dict[PlaceMeaning, str] = {
    "current": "is at",
    "earlier": "was at",
    "last seen": "was last seen at",
    "last call": "made its last call at",
    "running": "has not ended",
    "raised": "raised at",
    "died": "died at",
    "left": "left at",
    "out of data": "ran out of data at",
    "slow": "was slow at",
    "slow gpu": "has a GPU that is slow before the call at",
    "unheard": "has not been heard from",
    "lost": "has stopped answering",
    "no dump": "left no dump",
    "exited": "has exited",
    "awaited": "kept the others waiting",
    "timed out": "made the odd call",
    "cut off": "lost a network port",
}
# The other verbs are the same in the plural.
_PLURAL_VERBS: dict[PlaceMeaning | None, str] = {
    "current": "are at",
    "earlier": "were at",
    "last seen": "were last seen at",
    "last call": "made their last calls at",
    "running": "have not ended",
    "slow": "were slow at",
    "slow gpu": "have GPUs that are slow before the call at",
    "unheard": "have not been heard from",
    "lost": "have stopped answering",
    "exited": "have exited",
}
_STATES = {
    "stopped": "stopped by a signal or a debugger",
    "disk": "in an uninterruptible wait for a disk, a mount or a driver",
    "gil": "holding the GIL",
    "awaits loader": "waiting for its loader workers",
    "awaits gpu": "waiting for its GPU",
    "busy": "busy on the CPU",
}
_GAINS = {"large": "much more", "some": "more", "none": "no more"}


def describe_suspects(suspects: Iterable[Suspect]) -> list[ReportedSuspect]:
    """Return the suspects as an incident shows them."""
    worded: dict[tuple[Fact, ...], list[str]] = {}  # Thousands of suspects can have equal facts.
    found = []
    for suspect in suspects:
        details = worded.get(suspect.facts)
        if details is None:
            details = worded[suspect.facts] = list(map(_detail, suspect.facts))
        frame, process = suspect.place, process_name(suspect.role, suspect.name)
        if suspect.ray is not None and suspect.rank is None:
            title = ray_title(suspect.ray)
            process = title if suspect.role == "rank" else f"{process} of {title}"
        elif suspect.ray is not None and suspect.ray.kind != "driver" and suspect.role == "rank":
            details = [f"it is Ray's {ray_title(suspect.ray)}", *details]
        found.append(
            ReportedSuspect(
                rank=suspect.rank,
                host=suspect.host,
                pid=suspect.pid,
                file=frame.file if frame else None,
                line=frame.line if frame else None,
                function=frame.function if frame else None,
                code=frame.code if frame else None,
                process=process,
                verb=_VERBS[suspect.meaning],
                details=details.copy(),
                role=suspect.role,
                name=suspect.name if suspect.role == "child" else "",
                meaning=suspect.meaning,
            )
        )
    return found


def verb_for(alike: list[ReportedSuspect]) -> str:
    """Return the verb for suspects that share it and a place. It says if the place is unknown."""
    first = alike[0]
    verb = _PLURAL_VERBS.get(first.meaning, first.verb) if len(alike) > 1 else first.verb
    return f"{verb} an unknown line" if first.file is None and verb.endswith(" at") else verb


def _detail(fact: Fact) -> str:
    match fact:
        case facts.InLibrary(frames):
            return "in " + " > ".join(f"{frame.function} ({where(frame)})" for frame in frames)
        case facts.InState(state):
            return _STATES[state]
        case facts.WaitsFor(awaited):
            return f"waiting for {awaited.text}"
        case facts.Handling(error):
            return f"while handling {_with_origin(error)}"
        case facts.Runs(command):
            return f"its command is `{command}`"
        case facts.ThreadDied(name, error, outlived_s):
            later = outlived_s and f", but the rank went on for {words.duration(outlived_s)}"
            return f"its thread {name} died of {_with_origin(error)}{later or ''}"
        case facts.ThreadAt(name, frame):
            return f"its thread {name} is at {where(frame)}"
        case facts.WaitStep():
            return describe_step(fact)
        case facts.ChildFailed(child):
            return describe_failed(child)
        case facts.InLastThread():
            return "in a thread that keeps the process from ending"
        case facts.InThread(name):
            return f"in its thread {name}"
        case facts.Polling():
            return "going round a loop that only waits or tries again"
        case facts.ChildHeldUp(pid, blocked_on, in_kernel):
            if blocked_on is not None:
                return f"its child {pid} waits for {blocked_on.text}"
            return f"its child {pid} {'hangs' if in_kernel else 'is stopped'}"
        case facts.Called(call):
            via = "".join(f", from {f.function} ({where(f)})" for f in call.site[1:][-1:])
            return f"called {signature(call)}{in_thread(call)}{via}"
        case facts.GpuBetween(after, before):
            done = f"finished {numbered_name(after)}, and has " if after else ""
            due = numbered_name(before) + made_at(before.call) if before else "its next call"
            return f"its GPU has {done}not started {due}"
        case facts.Raised(error):
            return error.text
        case facts.WentOnTo(frame):
            return f"went on to {where(frame)} in {frame.function}"
        case facts.CaughtEarlier(error, step):
            return f"in step {step} it caught {_with_origin(error)}"
        case facts.LeftAfter(error):
            return f"after {_with_origin(error)}"
        case facts.StillAlive(thread):
            kept = "" if thread is None else f", kept by its thread {thread}, which is no daemon"
            return f"its process still lives{kept}"
        case facts.TimeShare(share, communicating, gain, baseline):
            text = f"about {share:.0%} of its time{', in communication' if communicating else ''}"
            other = "before" if baseline == "past" else "on other ranks"
            return f"{text}: {_GAINS[gain]} than {other}" if gain else text
        case facts.SeenWhenLate():
            return "seen there more often when late than when on time"
    raise NotImplementedError(f"no wording for {type(fact).__name__}")


def _with_origin(error: Error) -> str:
    frame = place(error.stack)
    return f"{error.text} (raised at {where(frame)})" if frame else error.text
