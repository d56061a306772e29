"""Describes who waits for whom inside this process, beginning at its main thread.

This runs only when the relay asks for stacks. It reads the standard library's own frames and
objects, and runs none of the job's code. `model/ranks.py` describes the result.
"""

from __future__ import annotations

from itertools import chain

from .. import syscalls
from ..introspection import awaited_lock
from ..objects import attributes, field, is_a, items
from . import loops, tasks, threads
from .census import Census
from .parties import ANSWERS, Party, Wait

MAX_PARTIES = 96
_MAX_ALIKE = 8  # of the parties to one wait that have the same stack
_MAX_FAILED = 2


def describe_parties(main_thread: int) -> list[dict[str, object]]:
    """Return the main thread and all that it waits for, if it waits, and a few dead children."""
    try:
        return _describe_all(_Walk(Census(main_thread)))
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError):
        return []  # The job's threads change these objects meanwhile. The stacks still get out.


def _describe_all(walk: _Walk) -> list[dict[str, object]]:
    main = walk.census.main
    order = [main] if main is not None and walk.wait_of(main) is not None else []
    order += walk.census.failed_children()[:_MAX_FAILED]
    records = []
    for party in order:
        record = _describe(party)
        if (wait := walk.wait_of(party)) is not None:
            if not wait.parties and wait.subject is not None:
                wait.parties, wait.inferred = walk.answering(wait), True
            new = [other for other in _sample(wait) if other not in order]
            order += new[: MAX_PARTIES - len(order)]
            record["wait"] = {
                "on": wait.on,
                "parties": [order.index(other) for other in wait.parties if other in order],
                "count": max(wait.count, len(wait.parties)),
                "inferred": wait.inferred,
                "endless": wait.endless,
            }
        records.append(record)
    return records


class _Walk:
    """Reads each party's wait once, and infers who should answer it where Python does not say."""

    def __init__(self, census: Census) -> None:
        self.census = census
        self._searches: dict[tuple[str, int], list[Party]] = {}
        self._waits: dict[Party, Wait | None] = {}

    def wait_of(self, party: Party) -> Wait | None:
        if party not in self._waits and not party.ended and party.kind != "process":
            read = tasks.wait_of if party.kind == "task" else threads.wait_of
            self._waits[party] = read(self.census, party)
        return self._waits.get(party)

    def answering(self, wait: Wait) -> list[Party]:
        """Return the parties whose code can end the wait, and that do not share it."""
        key = wait.on, id(wait.subject)
        if key not in self._searches:
            self._searches[key] = self._search(wait)
        return self._searches[key]

    def _search(self, wait: Wait) -> list[Party]:
        census, found = self.census, []
        if wait.on not in ANSWERS:
            return []
        alive = [thread for thread in census.threads.values() if thread is not census.main]
        for party in chain(alive, census.remembered, map(census.task, loops.all_tasks())):
            if census.is_out_of_time():
                return []  # Half a search could name the wrong one.
            if self._can_answer(party, wait):
                own = self.wait_of(party)
                if not (own and own.on == wait.on and own.subject is wait.subject):
                    found.append(party)
        if not found:
            found = [party for party in (*alive, *census.remembered) if self._holds(party, wait)]
        begun = [party.origin for party in found if party.origin]
        return [p for p in found if not (p.origin and any(o.replaces(p.origin) for o in begun))]

    def _holds(self, party: Party, wait: Wait) -> bool:
        """Return whether a thread was given an object that has the awaited one as an attribute.

        A library's wrapper, such as a streamer of text, answers in code that is not searched.
        """
        own = self.wait_of(party)
        if party.kind == "process" or (own and own.subject is wait.subject):
            return False
        if not party.error and self.census.reach(party).names.isdisjoint(ANSWERS[wait.on]):
            return False
        return any(one is wait.subject for v in party.values for one in items(attributes(v)))

    def _can_answer(self, party: Party, wait: Wait) -> bool:
        reach = self.census.reach(party)
        if reach.names.isdisjoint(ANSWERS[wait.on]):
            return False
        if wait.on == "pipe":
            # The two ends do not know each other. A child that has failed leaves a reader waiting
            # only if its own end is still open here.
            ends = (value for value in reach.objects.values() if is_a(value, "Connection"))
            return bool(party.status) and any(field(end, "_handle") is not None for end in ends)
        shared = party.kind != "process" or field(type(wait.subject), "__module__").startswith(
            "multiprocess"
        )
        return shared and id(wait.subject) in reach.objects


def _sample(wait: Wait) -> list[Party]:
    """Return a few of a wait's parties for each stack. Those that have failed come first."""
    alike: dict[object, list[Party]] = {}
    for party in sorted(wait.parties, key=lambda party: not (party.error or party.status)):
        key = party.pid if party.pid and not party.ended else (party.ended, *party.stack())
        alike.setdefault(key, []).append(party)
    return [group[i] for i in range(_MAX_ALIKE) for group in alike.values() if i < len(group)]


def _describe(party: Party) -> dict[str, object]:
    thread_id = field(party.subject, "_native_id") if party.kind == "thread" else None
    return {
        "kind": party.kind,
        "name": party.name,
        "stack": party.stack(),
        "pid": party.pid,
        "ended": party.ended,
        "status": party.status,
        "error": party.error,
        "lock": awaited_lock(party.frames[-1]) if thread_id and party.frames else None,
        "syscall": syscalls.describe("self", thread_id) if thread_id else None,
    }
