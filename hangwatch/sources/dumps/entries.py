"""From a dump's entries to calls as the backend runs them: a coalesced batch is one."""

import functools
import math
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from hangwatch.model import Call, Stack
from hangwatch.sources.dumps.reader import Dump, Entry, Sizes

Ends = tuple[int, int]  # of a message: its source and target within the group
Dtypes = tuple[str, ...] | str

_NAME = re.compile(r"(?:(\w+):)?(\S*)(?: (\d{1,9})(->|<-)(\d{1,9}))?")
_OPS = (
    ("barrier", "barrier"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("reducescatter", "reduce_scatter"),
    ("alltoall", "all_to_all"),
)
_BATCHES = {
    "coalesced": "coalesced",
    "ALLGATHER_coalesced": "uneven_all_gather",
    "REDUCE_SCATTER_coalesced": "uneven_reduce_scatter",
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}


class Made(Struct, gc=False):
    """A call, before it has a channel."""

    entry: Entry
    group: str
    finished: bool
    seq: int
    backend: str
    op: str
    elements: int | None = None
    dtype: str | None = None
    flaw: str | None = None
    ends: Ends | None = None

    def call(self, channel: str, site: Stack, step: int = 0, peer: int | None = None) -> Call:
        return Call(
            channel, self.seq, self.op, step, site, self.elements, self.dtype, peer, None, self.flaw
        )


def group_of(entry: Entry) -> str:
    return entry.process_group[0] if entry.process_group else str(entry.pg_id)


def collectives(dump: Dump, sizes: Mapping[str, int]) -> Iterator[Made]:
    return (made for made in calls(dump, sizes) if made.ends is None)


def calls(dump: Dump, sizes: Mapping[str, int]) -> list[Made]:
    """In the order of issue. `sizes` has the number of members, where that is known."""
    found: list[Made] = []
    for entry in dump.entries:
        group = group_of(entry)
        facts = _facts(
            entry.profiling_name,
            entry.input_sizes,
            entry.output_sizes,
            entry.input_dtypes,
            entry.output_dtypes,
            sizes.get(group),
        )
        # Gloo only notes that a call has been retired.
        finished = entry.state == "completed" or (facts[0] == "gloo" and entry.retired)
        seq = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
        made = Made(entry, group, finished, seq, *facts)
        if made.op in _BATCHES:
            _close_batch(found, made)
        else:
            found.append(made)
    last: dict[str, int] = {}
    for made in found:
        if made.ends is None:
            least = last.get(made.group, 0) + 1
            made.seq = last[made.group] = made.seq if made.seq > least else least
    return found


@functools.lru_cache(4096)  # A job makes the same few calls again and again, on every rank.
def _facts(
    title: str,
    given: Sizes,
    taken: Sizes,
    given_as: Dtypes,
    taken_as: Dtypes,
    members: int | None,
) -> tuple[str, str, int | None, str | None, str | None, Ends | None]:
    """The fields of `Made`, from its backend on."""
    match = _NAME.match(title)
    backend, name, first, arrow, second = match.groups() if match else ("",) * 5
    backend = "gloo" if backend == "gloo" else "nccl"  # The other backends act as NCCL does.
    if name in _BATCHES:
        return backend, name, None, None, None, None
    squashed = name.replace("_", "").lower()
    op = next((op for part, op in _OPS if part in squashed), name)
    ends = (-1, -1) if name.startswith(("send", "recv")) else None
    if arrow:
        ends = (int(first), int(second)) if arrow == "->" else (int(second), int(first))
    if op == "barrier":
        return backend, op, None, None, None, ends
    by_output = op in ("scatter", "reduce_scatter") or not given
    elements, dtype = (
        _total(taken if by_output else given),
        _dtype(taken_as if by_output else given_as),
    )
    if title.endswith("_v"):  # uneven by right
        return backend, op, None, dtype, None, ends
    flaw = None
    if backend == "nccl" and given and taken:
        # What the newer "single" forms record as their sizes has not been seen.
        members = None if title.endswith("_single") else members
        flaw = _flaw(op, _total(given), _total(taken), _dtype(given_as), _dtype(taken_as), members)
    return backend, op, elements, dtype, flaw, ends


def _total(sizes: Sizes) -> int:
    return sum(map(math.prod, sizes))


def _dtype(names: Dtypes) -> str | None:
    name = names if isinstance(names, str) else next(iter(names), "")
    return _DTYPES.get(name, name) or None


def _flaw(
    op: str, given: int, taken: int, given_as: str | None, taken_as: str | None, members: int | None
) -> str | None:
    due = {"all_reduce": given}
    if members is not None:
        due |= {"all_gather": given * members, "reduce_scatter": given // members}
    if due.get(op, taken) != taken:
        return f"its output has {taken} elements, not {due[op]}"
    if op in (*due, "all_to_all") and given_as and taken_as and given_as != taken_as:
        return f"its output is {taken_as}"
    return None


def _close_batch(found: list[Made], marker: Made) -> None:
    """The entry that ends a batch has its state. Those before it have its parts."""
    parts: list[Made] = []
    uneven = marker.op != "coalesced"
    while found and found[-1].group == marker.group:
        part = found[-1]
        if part.ends is None and (part.seq != marker.seq or part.op in _BATCHES.values()):
            break
        if (uneven and not part.op.endswith("_oop")) or (part.ends and part.seq < 0):
            break
        if part.ends and part.entry.p2p_seq_id != marker.entry.p2p_seq_id:
            break
        parts.append(found.pop())
    messages = [part for part in reversed(parts) if part.ends]
    for message in messages:
        message.finished, message.seq = marker.finished, -1  # It belongs to no later batch.
    found += messages
    # The first parts of a rank's oldest batch may have left the buffer.
    oldest = parts[-1] if parts else marker
    if (uneven or len(messages) < len(parts)) and (found or oldest.entry.record_id == 0):
        marker.op = _BATCHES[marker.op]
        marker.elements = sum(part.elements or 0 for part in parts if not part.ends)
        marker.dtype = oldest.dtype
        found.append(marker)
