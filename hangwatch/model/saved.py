"""Reads a saved snapshot of any format, and brings an older one up to the current format."""

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from hangwatch.model import evidence
from hangwatch.model.evidence import Evidence, Gpu, GpuReading, Unavailable
from hangwatch.model.snapshot import DUMP_COVERAGE, SNAPSHOT_FORMAT, Coverage, Snapshot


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
    coverage = DUMP_COVERAGE if old.offline else Coverage()
    return replace(snapshot, coverage=coverage, evidence=tuple(found))
