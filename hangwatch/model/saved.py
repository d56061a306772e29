"""Decodes saved incidents, snapshots and records, and brings older formats up to date."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from hangwatch.model import evidence, old_incident
from hangwatch.model.evidence import Evidence, Gpu, GpuReading, Unavailable
from hangwatch.model.history import HISTORY_FORMAT, Run
from hangwatch.model.incident import INCIDENT_FORMAT, Incident
from hangwatch.model.ranks import Awaited
from hangwatch.model.record import Record
from hangwatch.model.snapshot import DUMP_COVERAGE, SNAPSHOT_FORMAT, Absence, Coverage, Snapshot

# Format 0 holds these facts only as words.
_LOCK = re.compile(
    r"(?:the (?:file lock|stale lock file) (?P<path>.*?)|an extension build by (?P<builder>.*?))"
    r"(?: \(|, held|$)",
    re.DOTALL,
)
_NODE_RANK = re.compile(r"with --node-rank (\d{1,9})")


class UnreadableFileError(ValueError):
    """A saved file cannot be used. The message says why."""


class DamagedFileError(UnreadableFileError):
    """The file does not hold what its name promises."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"it is damaged ({detail})")
        self.detail = detail


class NewerFormatError(UnreadableFileError):
    """A newer hangwatch wrote the file."""

    def __init__(self, version: int) -> None:
        super().__init__(f"it has format {version}; upgrade hangwatch to read it")
        self.format = version


def read_incident(data: bytes) -> Incident:
    """Decode an incident from JSON. The result has its typed fields, however old the file is."""
    with _decoding():
        text = data.decode()
        version = msgspec.json.decode(text, type=_Versioned).format
        if version > INCIDENT_FORMAT:
            raise NewerFormatError(version)
        incident = msgspec.json.decode(text, type=Incident)
    return incident if incident.revision else old_incident.upgrade(incident)


def read_record(data: bytes) -> Record:
    """Decode a job's record from JSON."""
    with _decoding():
        return msgspec.json.decode(data, type=Record)


def read_run(data: bytes) -> Run:
    """Decode the record that a run has left for `hangwatch history`."""
    with _decoding():
        version = msgspec.json.decode(data, type=_Versioned).format
        if version > HISTORY_FORMAT:
            raise NewerFormatError(version)
        return msgspec.json.decode(data, type=Run)


def read_snapshot(data: bytes) -> Snapshot:
    """Decode a snapshot from JSON. Evidence with a tag that this version lacks is skipped."""
    with _decoding():
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        version = msgspec.json.decode(fields.pop("format", b"0"), type=int)
        if version > SNAPSHOT_FORMAT:
            raise NewerFormatError(version)
        items = msgspec.json.decode(fields.pop("evidence", b"[]"), type=list[object])
        snapshot = msgspec.json.decode(msgspec.json.encode(fields), type=Snapshot)
        if version == 0:
            return _from_format_0(snapshot, msgspec.json.decode(data, type=_Format0))
        return replace(snapshot, evidence=tuple(evidence.known(items)))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedFileError(str(error)) from None


class _Versioned(Struct):
    """The one field that is read first, because a newer format may have changed all the others."""

    format: int


class _Format0Rank(Struct):
    gpu: Gpu | None = None
    no_gpu_because: str | None = None


class _Format0(Struct):
    """The fields that only format 0 has."""

    ranks: dict[int, _Format0Rank]
    offline: bool = False  # read from dumps


def _from_format_0(snapshot: Snapshot, old: _Format0) -> Snapshot:
    found: list[Evidence] = []
    unread: dict[tuple[str, str], list[int]] = {}
    for rank, state in old.ranks.items():
        if state.gpu is not None:
            found.append(GpuReading(rank, state.gpu))
        if state.no_gpu_because is not None:
            host = snapshot.ranks[rank].beat.host
            unread.setdefault((host, state.no_gpu_because), []).append(rank)
    found += (Unavailable("gpu", host, why, tuple(ranks)) for (host, why), ranks in unread.items())
    for process in (p for s in snapshot.ranks.values() for p in (s.process, *s.children)):
        process.awaited = process.awaited and _awaited(process.awaited)
        for thread in process.threads:
            thread.awaited = thread.awaited and _awaited(thread.awaited)
    return replace(
        snapshot,
        coverage=DUMP_COVERAGE if old.offline else Coverage(),
        evidence=tuple(found),
        absence=snapshot.absence and _absence(snapshot.absence),
    )


def _awaited(old: Awaited) -> Awaited:
    match = _LOCK.match(old.text)
    return replace(old, path=match["path"], builder=match["builder"]) if match else old


def _absence(old: Absence) -> Absence:
    numbers = [int(match[1]) for name in old.names if (match := _NODE_RANK.fullmatch(name))]
    return replace(old, names=[], node_ranks=numbers) if numbers else old
