"""The interface between the agent and the relay: variables, signals and the journal's format.

A journal is one file of fixed size, with these parts in this order:

    counters   64-bit numbers, overwritten in place
    slots      one JSON value each, overwritten in place
    channels   for each: calls issued, calls known to have returned, a distrust flag, and marks
    ring       the most recent calls
    steps      the timings of the most recent steps
    heap       JSON definitions of channels, sites and names, only ever appended to

The relay reads without a lock while the agent writes. So slots, records and heap entries carry a
CRC-32, and the relay ignores any that is half written or damaged.
"""

RUN_DIR_VARIABLE = "_HANGWATCH_RUN_DIR"
SITE_VARIABLE = "_HANGWATCH_SITE"
JOB_VARIABLE = "_HANGWATCH_JOB"
# The Python that runs hangwatch. `hangwatch env` sets this, and so has every job watched.
INTERPRETER_VARIABLE = "_HANGWATCH_INTERPRETER"
DISABLE_VARIABLE = "HANGWATCH_DISABLE"
DAEMON_VARIABLE = "_HANGWATCH_KEPT"  # The job's description, as passed to a node daemon.
# Set in hangwatch's own processes, so that killing the job spares them.
HELPER_VARIABLE = "_HANGWATCH_HELPER"
PARENT_VARIABLE = "_HANGWATCH_PARENT"
RAY_DRIVER_VARIABLE = "_HANGWATCH_RAY_DRIVER"  # Set in a worker of Ray's, to its driver's address.
COLLECTIVES_VARIABLE = "_HANGWATCH_COLLECTIVES"  # The value of `--collectives`.
GPU_TIMING_VARIABLE = "_HANGWATCH_GPU_TIMING"  # The value of `--gpu-timing`.
EXPORTED = (JOB_VARIABLE, SITE_VARIABLE)  # Another node needs these, and PYTHONPATH.

# The relay requests stacks with these; see `endpoint`. They are real-time signals, high enough that
# no C library reserves them.
ASK_SIGNAL = 41
DUMP_SIGNAL = 42

# A rank whose calls are not all hooked saves Flight Recorder's dumps as `PID.N.trace`, and what
# ties them to its journal under this name. That includes the times at which its last steps ended.
READING_SUFFIX = ".reading.trace"
STEP_ENDS = 2048

MAGIC = b"hangw\x00\x00\x01"
PHASES = ("startup", "data", "train", "eval", "checkpoint", "shutdown")

# Indexes of the counters. Index 0 holds MAGIC.
STEP = 1
PROGRESS = 2
CALLS = 3
PHASE = 4
CLOSED = 5  # 1 once the default group has been destroyed.
BROKEN = 6  # 1 once a call went unrecorded, after which the counts prove nothing.
LOADED = 7  # When the newest checkpoint that the rank has read was written, in Unix time.
TIMED = 8  # The number of step records written.
REPLAYS = 9  # Of CUDA graphs.
DIRECT_CALLS = 10  # Made on NCCL without torch.
PASSES = 11  # Backward passes begun.
PASS_STEP = 12  # The step in which the last of them began.
BATCHES = 13  # Fetched from torch's loaders, outside evaluation.
RAN_OUT_AT = 14  # The value of BATCHES when the loader that feeds the steps last ran out.
RAY_TASK = 15  # The start of the id of the oldest task that a worker of Ray's runs, or 0.
COUNTERS_END = 128

FRAME = "<II"  # The length and CRC-32 that precede the JSON in a slot or a heap entry.

IDENTITY_SLOT = (COUNTERS_END, 16384)  # Each slot is (offset, size).
SAMPLE_SLOT = (sum(IDENTITY_SLOT), 16384)
DECLARED_SLOT = (sum(SAMPLE_SLOT), 256)
ENDING_SLOT = (sum(DECLARED_SLOT), 32768)
THREAD_ERROR_SLOT = (sum(ENDING_SLOT), 32768)
LAST_ERROR_SLOT = (sum(THREAD_ERROR_SLOT), 32768)
VARIABLES_SLOT = (sum(LAST_ERROR_SLOT), 16384)
RAY_SLOT = (sum(VARIABLES_SLOT), 65536)

CHANNELS_START = sum(RAY_SLOT)
MAX_CHANNELS = 8192

# Indexes of a channel's numbers. A mark holds a call's number in its upper 32 bits, and a digest of
# all calls up to that one in its lower 32. One mark is saved at each multiple of each period, so
# that ranks which are read at different moments still have a mark to compare.
ISSUED, SETTLED, DISTRUSTED, MARKS = range(4)
MARK_PERIODS = (1, 8, 64, 512)
CHANNEL_NUMBERS = MARKS + len(MARK_PERIODS)

RING_START = CHANNELS_START + MAX_CHANNELS * CHANNEL_NUMBERS * 8
RING_RECORDS = 4096
# A call's record: its order in this rank, its number in the channel, elements, step, channel, site,
# root, op, dtype and reduce op, followed by a CRC-32.
RECORD_HEAD, RECORD_TAIL = "<QQqQII", "iHHH2x"
RECORD = RECORD_HEAD + RECORD_TAIL
RECORD_SIZE = 56

STEPS_START = RING_START + RING_RECORDS * RECORD_SIZE
STEP_RECORDS = 256
STEP_CALLS = 8
# A step's record: its order, step, series, loader workers, duration (negative if it should not be
# compared with others), and its time waiting for data, compiling and collecting garbage. Then come
# the channel, number and time of the first collective from each call site, and of the last one.
STEP_RECORD = "<QQIIffff" + "IQd" * STEP_CALLS
STEP_SIZE = 44 + 20 * STEP_CALLS  # This includes the CRC-32.

HEAP_START = STEPS_START + STEP_RECORDS * STEP_SIZE
SIZE = HEAP_START + 1024 * 1024


def _json(value: object) -> str:
    if isinstance(value, str):
        if not value.isprintable() or '"' in value or "\\" in value:
            # File names may hold lone surrogates, which a strict reader refuses.
            value = value.encode("utf-8", "backslashreplace").decode()
            value = "".join(f"\\u{ord(c):04x}" if c < " " or c in '"\\' else c for c in value)
        return '"' + value + '"'
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        # Clamp to 64 bits for the reader, since a progress bar can have any total.
        return str(max(min(int(value), 2**63 - 1), -(2**63)))
    if isinstance(value, float):
        return repr(float(value)) if value - value == 0 else "null"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(k)}:{_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_json, value)) + "]"
    return "null"


def encode(value: object) -> bytes:
    """Return plain values as JSON. NaN, infinity and unsupported types become null.

    This stands in for `json`, whose import would cost every process several milliseconds.
    """
    return _json(value).encode()


def runs(ranks: list[int]) -> list[tuple[int, int, int]]:
    """Compress ranks into (start, stop, step) ranges. Most groups need one, however large."""
    found: list[tuple[int, int, int]] = []
    for rank in sorted(set(ranks)):
        if found:
            start, stop, stride = found[-1]
            if stop - start == 1 or rank - (stop - 1) == stride:
                found[-1] = (start, rank + 1, rank - (stop - 1))
                continue
        found.append((rank, rank + 1, 1))
    return found
