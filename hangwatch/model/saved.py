"""Reads a saved snapshot of any format, and brings an older one up to the current format."""

import re

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from hangwatch.model import evidence
from hangwatch.model.evidence import Evidence, Gpu, GpuReading, Unavailable
from hangwatch.model.ranks import Awaited
from hangwatch.model.snapshot import DUMP_COVERAGE, SNAPSHOT_FORMAT, Absence, Coverage, Snapshot

# Format 0 holds these facts only as words.
_LOCK = re.compile(
    r"(?:the (?:file lock|stale lock file) (?P<path>.*?)|an extension build by (?P<builder>.*?))"
    r"(?: \(|, held|$)",
    re.DOTALL,
)
_NODE_RANK = re.compile(r"with --node-rank (\d{1,9})")


class UnreadableSnapshotError(ValueError):
    """The data is damaged, or a newer hangwatch wrote it. The message says which."""


def read_snapshot(data: bytes) -> Snapshot:
    """Decode a snapshot from JSON. Evidence with a tag that this version lacks is skipped."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        version = msgspec.json.decode(fields.pop("format", b"0"), type=int)
        if version > SNAPSHOT_FORMAT:
            raise UnreadableSnapshotError(f"it has format {version}; upgrade hangwatch to read it")
        items = msgspec.json.decode(fields.pop("evidence", b"[]"), type=list[object])
        snapshot = msgspec.json.decode(msgspec.json.encode(fields), type=Snapshot)
        if version == 0:
            return _from_format_0(snapshot, msgspec.json.decode(data, type=_Format0))
        return replace(snapshot, evidence=tuple(evidence.known(items)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableSnapshotError(f"it is damaged ({error})") from None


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
