"""Turns a dump's entries into calls, counted as the backend runs them.

A coalesced batch has several entries, but is one call in its group's sequence.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from hangwatch.agent.places import AGENT_DIR
from hangwatch.model import Call, Frame, Stack
from hangwatch.model.backends import traits_of
from hangwatch.sources.dumps.reader import RecorderDump, RecorderEntry, RecorderFrame, Sizes

Ends = tuple[int, int]  # the sender and the receiver of a message, as ranks within the group
Dtypes = tuple[str, ...] | str

DEFAULT_BACKEND = "nccl"  # for a dump that names none

# A profiling name, such as "nccl:all_reduce" or "nccl:send 0->1".
_NAME = re.compile(r"(?:(\w+):)?(\S*)(?: (\d{1,9})(->|<-)(\d{1,9}))?")
_OPS = (
    ("barrier", "barrier"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("reducescatter", "reduce_scatter"),
    ("alltoall", "all_to_all"),
)
# The entries that end a batch, and the name of the call that each batch stands for.
_BATCHES = {
    "coalesced": "coalesced",
    "ALLGATHER_coalesced": "uneven_all_gather",
    "REDUCE_SCATTER_coalesced": "uneven_reduce_scatter",
}
BATCH_OPS = frozenset(_BATCHES.values())
# Any other type has the same name in Python, in lower case.
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
# Frames that lie between every caller and the backend, and so say nothing about the call.
_PLUMBING = ("/distributed_c10d.py", "/c10d_logger.py", "/torch/autograd/", "/torch/_ops.py")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python\d|/torch/|^<")


class RecordedCall(Struct, gc=False):
    """A call from a dump, before it is assigned to a channel."""

    entry: RecorderEntry
    group: str
    finished: bool
    seq: int
    backend: str
    op: str
    elements: int | None = None
    dtype: str | None = None
    flaw: str | None = None
    ends: Ends | None = None  # None for a collective

    def call(self, channel: str, site: Stack, step: int = 0, peer: int | None = None) -> Call:
        """Return the same call in the form that a snapshot holds."""
        return Call(
            channel, self.seq, self.op, step, site, self.elements, self.dtype, peer, None, self.flaw
        )


def group_of(entry: RecorderEntry) -> str:
    """Return the name of the entry's group, or its number in a dump of torch 2.3."""
    return entry.process_group[0] if entry.process_group else str(entry.pg_id)


def groups_with_messages(dump: RecorderDump) -> set[str]:
    """Return the groups that have carried sends or receives, which spoil their status rows."""
    return {group_of(entry) for entry in dump.entries if entry.p2p_seq_id}


def collectives(dump: RecorderDump, sizes: Mapping[str, int]) -> Iterator[RecordedCall]:
    """Yield the dump's calls, leaving out sends and receives."""
    return (call for call in calls(dump, sizes) if call.ends is None)


def calls(dump: RecorderDump, sizes: Mapping[str, int]) -> list[RecordedCall]:
    """Return the dump's calls in the order in which they were issued.

    `sizes` gives the number of members of each group for which that is known.
    """
    found: list[RecordedCall] = []
    with_messages = groups_with_messages(dump)
    for entry in dump.entries:
        group = group_of(entry)
        parsed = _parse_call(
            entry.profiling_name,
            entry.input_sizes,
            entry.output_sizes,
            entry.input_dtypes,
            entry.output_dtypes,
            sizes.get(group),
        )
        traits = traits_of(parsed[0])
        # Gloo never marks a call as completed, only as retired.
        finished = entry.state == "completed" or (entry.retired and not traits.enqueues)
        seq = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
        # An entry without events may not be marked either. Its group's status tells.
        row = None if finished else dump.pg_status.get(str(entry.pg_id))
        if row and traits.enqueues and group not in with_messages:
            number = entry.op_id if traits.status_by_op_id else seq
            finished = number <= row.last_completed_collective <= row.last_enqueued_collective
        call = RecordedCall(entry, group, finished, seq, *parsed)
        if call.op in _BATCHES:
            _close_batch(found, call)
        else:
            found.append(call)
    # Make each group's sequence numbers rise strictly, whatever the dump says.
    last: dict[str, int] = {}
    for call in found:
        if call.ends is None:
            least = last.get(call.group, 0) + 1
            call.seq = last[call.group] = call.seq if call.seq > least else least
    return found


@functools.lru_cache(4096)  # A job makes the same few calls again and again, on every rank.
def _parse_call(
    profiling_name: str,
    inputs: Sizes,
    outputs: Sizes,
    input_dtype: Dtypes,
    output_dtype: Dtypes,
    members: int | None,
) -> tuple[str, str, int | None, str | None, str | None, Ends | None]:
    """Return the fields of a RecordedCall from `backend` on, in their order."""
    match = _NAME.match(profiling_name)
    backend, name, first, arrow, second = match.groups() if match else ("",) * 5
    backend = backend or DEFAULT_BACKEND
    if name in _BATCHES:
        return backend, name, None, None, None, None
    squashed = name.replace("_", "").lower()
    op = next((op for part, op in _OPS if part in squashed), name)
    ends = (-1, -1) if name.startswith(("send", "recv")) else None
    if arrow:
        ends = (int(first), int(second)) if arrow == "->" else (int(second), int(first))
    if op == "barrier":
        return backend, op, None, None, None, ends
    # NCCL's scatter records each member's output as its only input, and off the root no output.
    # On the root, gloo's has all inputs as one tensor, with a further dimension.
    stacked = bool(outputs) and not traits_of(backend).enqueues
    scattered = op == "scatter" and (len(inputs) > 1 or stacked)
    by_output = op == "reduce_scatter" or not inputs or scattered
    elements, dtype = (
        _total(outputs if by_output else inputs),
        _dtype(output_dtype if by_output else input_dtype),
    )
    # The sizes of these calls may differ between ranks. nccl2 records an uneven list as it is.
    one, each = (outputs, inputs) if op == "reduce_scatter" else (inputs, outputs)
    uneven = len(one) == 1 and len(set(map(math.prod, each))) > 1
    if profiling_name.endswith("_v") or (uneven and op in ("all_gather", "reduce_scatter")):
        return backend, op, None, dtype, None, ends
    flaw = None
    if traits_of(backend).enqueues and inputs and outputs:
        # Which sizes the newer "_single" calls record is not known, so they are not checked.
        members = None if profiling_name.endswith("_single") else members
        flaw = _inconsistency(
            op, _total(inputs), _total(outputs), _dtype(input_dtype), _dtype(output_dtype), members
        )
    return backend, op, elements, dtype, flaw, ends


def _total(sizes: Sizes) -> int:
    return sum(map(math.prod, sizes))


def _dtype(names: Dtypes) -> str | None:
    name = names if isinstance(names, str) else next(iter(names), "")
    return _DTYPES.get(name, name.lower()) or None


def _inconsistency(
    op: str,
    inputs: int,
    outputs: int,
    input_dtype: str | None,
    output_dtype: str | None,
    members: int | None,
) -> str | None:
    """Describe how a call's output does not fit its own input, if it does not."""
    expected = {"all_reduce": inputs}
    if members is not None:
        expected |= {"all_gather": inputs * members, "reduce_scatter": inputs // members}
    if expected.get(op, outputs) != outputs:
        return f"its output has {outputs} elements, not {expected[op]}"
    if (
        op in (*expected, "all_to_all")
        and input_dtype
        and output_dtype
        and input_dtype != output_dtype
    ):
        return f"its output is {output_dtype}"
    return None


def _close_batch(found: list[RecordedCall], marker: RecordedCall) -> None:
    """Replace the parts of a batch, at the end of `found`, by one call.

    `marker` is the entry that ends the batch, and the only one whose state is kept up to date.
    Sends and receives stay separate calls, and take that state.
    """
    parts: list[RecordedCall] = []
    uneven = marker.op != "coalesced"
    while found and found[-1].group == marker.group:
        part = found[-1]
        if part.ends is None and (part.seq != marker.seq or part.op in BATCH_OPS):
            break
        if (uneven and not part.op.endswith("_oop")) or (part.ends and part.seq < 0):
            break
        if part.ends and part.entry.p2p_seq_id != marker.entry.p2p_seq_id:
            break
        parts.append(found.pop())
    messages = [part for part in reversed(parts) if part.ends]
    for message in messages:
        # A negative number keeps a later batch from claiming the message too.
        message.finished, message.seq = marker.finished, -1
    found += messages
    # A batch at the start of a ring buffer that has wrapped may have lost parts, so it is dropped.
    oldest = parts[-1] if parts else marker
    if (uneven or len(messages) < len(parts)) and (found or oldest.entry.record_id == 0):
        marker.op = _BATCHES[marker.op]
        marker.elements = sum(part.elements or 0 for part in parts if not part.ends)
        marker.dtype = oldest.dtype
        found.append(marker)


def call_site(stack: list[RecorderFrame]) -> Stack:
    """Return the innermost frame of the user's code, then the library frame that made the call."""
    found = (_frame(one.filename, one.line, one.name) for one in stack)
    frames = [frame for frame in found if frame is not None]
    user = next((frame for frame in frames if frame.user), None)
    return tuple(dict.fromkeys(frame for frame in (user, *frames[:1]) if frame is not None))


@functools.lru_cache(4096)
def _frame(file: str, line: int | None, function: str) -> Frame | None:
    if file.startswith(AGENT_DIR) or any(part in file for part in _PLUMBING):
        return None
    return Frame(file, line, function, is_users(file))


def is_users(file: str) -> bool:
    """Return whether a file is the user's code, where nothing is known of it but its path."""
    return _LIBRARY.search(file) is None
