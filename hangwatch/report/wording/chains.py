"""Words a chain of waits inside a process: who waits for whom, and how the last one has fared."""

from msgspec.structs import replace

from hangwatch.diagnosis.reading import place
from hangwatch.model import LocalWait, Party
from hangwatch.model.ranks import WaitKind
from hangwatch.model.suspects import Blocker, WaitStep
from hangwatch.report.wording.phrases import at, ended, where
from hangwatch.runtime import words

# What a party waits for, if the next one is known.
_LINKS: dict[WaitKind, str] = {
    "result": "a result from {}",
    "turn": "a job that is queued behind {}",
    "future": "a future from {}",
    "end": "the end of {}",
    "pool": "a result from its pool's {}",
    "item": "a queue to be filled by {}",
    "room": "a full queue to be read by {}",
    "drain": "a queue to be worked off by {}",
    "pipe": "a message from {}",
    "event": "an event to be set by {}",
    "condition": "a condition to be notified by {}",
    "semaphore": "a semaphore to be released by {}",
    "lock": "a lock that was taken by {}",
    "loop": "its event loop, which is held up by {}",
    "work": "its event loop, in which {} is pending",
}
# The same if it is not.
_LAST_WAITS: dict[WaitKind, str] = {
    "future": "a future; who should give it a result is unknown",
    "pool": "a result from its pool, in which no worker is seen to be busy or dead",
    "item": "an empty queue; who should fill it is unknown",
    "room": "room in a full queue; who should read it is unknown",
    "drain": "a queue to be worked off; who should do that is unknown",
    "pipe": "a message through a pipe",
    "event": "an event; who should set it is unknown",
    "condition": "a condition; who should notify it is unknown",
    "semaphore": "a semaphore; who holds it is unknown",
    "barrier": "a barrier between threads; which one is missing is unknown",
    "lock": "a lock; who holds it is unknown",
    "work": "its event loop, which is idle",
    "time": "the end of a sleep",
}
_KINDS = {"thread": "thread", "task": "task", "job": "executor job", "process": "child"}


def describe_step(step: WaitStep) -> str:
    """Return a line such as `the main thread at train.py:28 waits for the end of thread saver`."""
    party = step.party
    if party.ended:
        return f"{_name(party)} {_how_it_ended(party)}"
    frame = place(party.stack)
    if party.wait is not None:
        return f"{_name(party)}{at(frame)} waits for {_awaited(party.wait, step)}"
    if party.awaited is not None:
        return f"{_name(party)}{at(frame)} waits for {party.awaited.text}"
    frame = frame or party.stack[-1]
    return f"{_name(party)} is at {where(frame)} in {frame.function}"


def describe_failed(child: Party) -> str:
    """Return the line about a failed child that no chain leads to."""
    return f"its {_name(child)} {_how_it_ended(child)}; whether it waits for that one is unknown"


def _name(party: Party) -> str:
    if party.name == "MainThread":
        return "the main thread"
    pid = "" if party.pid is None else f"(pid {party.pid})"
    return " ".join(filter(None, (_KINDS[party.kind], party.name, pid)))


def _awaited(wait: LocalWait, step: WaitStep) -> str:
    if step.awaits is None:
        if wait.parties:
            return _LINKS.get(wait.on, "{}").format("one of the above") + ": a deadlock"
        return _LAST_WAITS.get(wait.on, "something unknown")
    name = _name(replace(step.awaits, pid=None))  # The next line has the pid.
    text = _LINKS.get(wait.on, "{}").format(name)
    text += f", one of {wait.count}" if wait.count > 1 and wait.on != "pool" else ""
    return text + (", judging by its code" if wait.inferred and wait.on != "work" else "")


def _how_it_ended(party: Party) -> str:
    if party.error is not None:
        frame = place(party.error.stack) or next(reversed(party.error.stack), None)
        return f"died of {party.error.text}" + (f" (raised at {where(frame)})" if frame else "")
    frame = place(party.stack)
    ran = f" (it ran {frame.function}, {where(frame)})" if frame else ""
    if party.status is None:
        return f"has ended{ran}"
    if party.status < 0:
        return f"died of {words.signal_name(-party.status)}{ran}"
    return f"exited with status {party.status}{ran}"


def describe_blocker(blocker: Blocker) -> str:
    """Return the part of a headline that says what has ended: `a child that died of SIGKILL`."""
    fate = blocker.fate
    kind = {"job": "an executor job"}.get(blocker.kind, f"a {_KINDS[blocker.kind]}")
    return f"{kind} that {'has ended' if fate.how == 'returned' else ended(fate)}"
