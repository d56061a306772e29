"""Turns an agent's record of the waits inside its process into the model's parties."""

from collections.abc import Iterable
from pathlib import Path

from hangwatch.agent import child_errors
from hangwatch.model import Party
from hangwatch.probes import procfs, records
from hangwatch.probes.awaited import WaitResolver
from hangwatch.probes.frames import FrameBuilder


def build(
    run_dir: Path,
    pid: int,
    recorded: Iterable[records.PartyRecord],
    frames: FrameBuilder,
    resolver: WaitResolver,
) -> tuple[Party, ...]:
    """Return a process's parties, with what the kernel and its dead children's files add."""
    return tuple(
        Party(
            party.kind,
            party.name or _command(party.pid),
            frames.stack(party.stack),
            party.wait,
            None if party.wait else resolver.of_thread(pid, party),
            party.pid,
            party.ended,
            frames.error(error) if (error := _error(run_dir, pid, party)) else None,
            party.status,
        )
        for party in recorded
    )


def _command(pid: int | None) -> str:
    found = None if pid is None else procfs.stat(pid)
    return found.name if found else ""


def _error(run_dir: Path, parent: int, party: records.PartyRecord) -> records.ErrorRecord | None:
    if party.pid is None or party.status != 1:
        return party.error
    path = Path(child_errors.path(str(run_dir), parent, party.pid))
    found = records.read_file(path, records.ChildErrorRecord)
    return found.error if found and found.pid == party.pid else None
