"""Records the core's events under `--debug`, and replays them.

The core is deterministic, so a recording repeats every decision of a job on another machine:

    python -m hangwatch.coordinator.recording hangwatch-logs/48211/debug-events-n1-4121.msgpack

The format follows the code, so replay a recording with the version of hangwatch that wrote it.
"""

import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hangwatch.coordinator.core import effects
from hangwatch.coordinator.core.coordinator import Coordinator
from hangwatch.coordinator.core.events import Event
from hangwatch.coordinator.output import OutputThread
from hangwatch.model.plan import JobPlan
from hangwatch.runtime import words

log = logging.getLogger(__name__)

MAX_BYTES = 64 * 2**20  # A replay needs the beginning, so the recording stops at this size.
_LENGTH_BYTES = 4  # Each entry is its length, then MessagePack. The first entry is the plan.
_BATCH_S = 1.0
_CLOSE_TIMEOUT_S = 0.5


class EventRecorder:
    """Appends events to a file from a thread of its own, which no report waits behind."""

    def __init__(self, plan: JobPlan) -> None:
        node = plan.node.replace("/", "")
        self._path = Path(plan.out, f"debug-events-{node}-{os.getpid()}.msgpack")
        self._thread = OutputThread()
        self._descriptor: int | None = None
        self._batch = bytearray()
        self._size = 0
        self._written_at = 0.0
        self._thread.submit(self._create)
        settings = replace(plan.settings, notify_url=None, notify_command=None)
        self._append(replace(plan, settings=settings))

    def add(self, event: Event, now: float) -> None:
        """Record an event. Call this first, because the core changes the messages that it gets."""
        if self._size > MAX_BYTES:
            return
        self._append((now, event))
        if self._size > MAX_BYTES:
            log.info("%s is full, so later events are not recorded", self._path.name)
        if self._size > MAX_BYTES or now - self._written_at >= _BATCH_S:
            self._written_at = now
            self._submit_batch()

    def close(self) -> None:
        self._submit_batch()
        self._thread.flush(_CLOSE_TIMEOUT_S)

    def _append(self, entry: object) -> None:
        data = msgspec.msgpack.encode(entry)
        self._size += _LENGTH_BYTES + len(data)
        if self._size <= MAX_BYTES:
            self._batch += len(data).to_bytes(_LENGTH_BYTES, "big") + data

    def _submit_batch(self) -> None:
        data, self._batch = bytes(self._batch), bytearray()
        self._thread.submit(lambda: self._write(data))

    def _create(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def _write(self, data: bytes) -> None:
        """Write a batch. After a failure nothing more is written, since a gap would mislead."""
        descriptor, self._descriptor = self._descriptor, None
        while data and descriptor is not None:
            data = data[os.write(descriptor, data) :]
        self._descriptor = descriptor


def _entries(data: bytes) -> Iterator[bytes]:
    """Yield the complete entries. The last one is cut off if the coordinator was killed."""
    start = _LENGTH_BYTES
    while (end := start + int.from_bytes(data[start - _LENGTH_BYTES : start], "big")) <= len(data):
        yield data[start:end]
        start = end + _LENGTH_BYTES


def replay(data: bytes) -> Iterator[tuple[float, effects.Effect]]:
    """Give a recording's events to a new core, and yield each effect with its time."""
    entries = _entries(data)
    core = Coordinator(msgspec.msgpack.decode(next(entries, b""), type=JobPlan))
    decoder = msgspec.msgpack.Decoder(tuple[float, Event])
    for now, event in map(decoder.decode, entries):
        for effect in core.handle(event, now):
            yield now, effect


def describe(effect: effects.Effect) -> str | None:
    """Return a line about a decision, or None for routine effects such as sending a message."""
    match effect:
        case effects.Transition():
            return f"{effect.subject}: {effect.before} -> {effect.after}: {effect.reason}"
        case effects.Observation():
            facts = (
                f"{name}={value:.1f}" if isinstance(value, float) else f"{name}={value}"
                for name, value in effect.facts.items()
            )
            return f"{effect.subject}: {effect.text}" + "".join(f", {fact}" for fact in facts)
        case effects.SaveIncident():
            return f"incident {effect.incident}: {effect.verdict.kind}"
        case effects.AddNote():
            return f"incident {effect.incident}: {effect.note}"
        case effects.Kill():
            return f"incident {effect.incident}: kill order for {len(effect.peers)} of the nodes"
    return None


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(f"usage: python -m {__spec__.name} debug-events-NODE-PID.msgpack")
    try:
        for now, effect in replay(Path(sys.argv[1]).read_bytes()):
            if line := describe(effect):
                print(f"{now:9.2f} s  {words.plain(line)}")
    except OSError as error:
        sys.exit(f"cannot replay {sys.argv[1]}: {error.strerror}")
    except msgspec.DecodeError as error:
        sys.exit(f"{sys.argv[1]} is no recording of this version of hangwatch: {error}")


if __name__ == "__main__":
    main()
