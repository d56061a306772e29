"""Runs real threads and tasks that wait, and reads them as the agent does."""

import concurrent.futures
import contextlib
import os
import threading
from pathlib import Path

import pytest
from jobs import until
from states import channel, reported, snapshot, state

from hangwatch.agent import chains as agent
from hangwatch.agent import hooks, layout, origins, places, process
from hangwatch.diagnosis import chains
from hangwatch.model import Thread
from hangwatch.probes import parties, records
from hangwatch.probes.awaited import WaitResolver
from hangwatch.probes.frames import FrameBuilder

WORLD = channel(range(2))


class Scene:
    """Runs a function in a thread that stands for a rank's main one, and frees it afterwards."""

    def __init__(self):
        self.cleanup = contextlib.ExitStack()
        self.reading, self.writing = os.pipe()

    def block(self, *_):
        os.read(self.reading, 1)

    def start(self, target, *args, name=None):
        thread = threading.Thread(target=target, args=args, name=name, daemon=True)
        thread.start()
        return thread

    def read(self, main):
        answer = {"threads": [], "parties": agent.describe_parties(main.ident)}
        recorded = records.decode(layout.encode(answer), records.StacksRecord).parties
        frames = FrameBuilder(places.current_code_map())
        found = parties.build(Path(), os.getpid(), recorded, frames, WaitResolver({}))
        return with_parties(*found) if found else state(1, blocked=False)

    def expect(self, target, *expected):
        """Wait until the chain from `target` is as expected, and return the incident."""
        main = self.start(target, name="MainThread")
        outlines = []

        def reached():
            found = self.read(main)
            outlines[:] = map(outline, chains.follow(found))
            return found if outlines == list(expected) else None

        try:
            return report(until(reached, "the chain", limit_s=60, pause_s=0.005))
        finally:
            print(outlines)


@pytest.fixture
def scene(monkeypatch):
    monkeypatch.setattr(process, "endpoint", object())
    monkeypatch.setattr(origins, "_known", [])
    monkeypatch.setattr(agent.Census, "failed_children", lambda _: [])  # Other tests leave some.
    for owner, name in [
        (threading, "_shutdown"),
        (threading, "excepthook"),
        (threading.Thread, "_set_native_id"),
        (concurrent.futures.Future, "set_exception"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    hooks._watch_threads(threading)
    hooks._watch_futures(concurrent.futures)
    made, before = Scene(), set(threading.enumerate())
    yield made
    os.close(made.writing)
    made.cleanup.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    os.close(made.reading)


def outline(party):
    """Return the innermost function of the tests that a party is in, and its wait or its end."""
    function = next((f.function for f in (party.last_stack or party.stack)[::-1] if f.user), "-")
    how = party.wait.on if party.wait else "ended" if party.ended else "stuck"
    return f"{function} {party.error.type_name if party.error else how}"


def with_parties(*found, children=()):
    lagging = state(1, blocked=False, children=list(children))
    lagging.process.threads = [Thread(found[0].name, found[0].stack, main=True)]
    lagging.process.parties = found
    return lagging


def report(lagging):
    incident = reported(snapshot(state(0, [(WORLD, "all_reduce", 9)]), lagging, overdue=True))
    assert (incident.kind, {suspect.rank for suspect in incident.suspects}) == ("lagging_rank", {1})
    return incident
