"""What the agent and the relay agree on: variables, signals and the journal's bytes.

A journal is one file of fixed size:

    counters   64-bit numbers, overwritten in place
    slots      one JSON value each, overwritten in place
    channels   for each: calls issued, calls known to have returned, distrust, and marks
    ring       the most recent calls
    steps      the most recent steps' times
    heap       JSON definitions of channels, sites and names, only ever appended to

Slots, ring records and heap entries carry a CRC-32, so a torn or damaged one is never believed.
"""

RUN_DIR_VARIABLE = "_HANGWATCH_RUN_DIR"
SITE_VARIABLE = "_HANGWATCH_SITE"
JOB_VARIABLE = "_HANGWATCH_JOB"
DAEMON_VARIABLE = "_HANGWATCH_KEPT"  # the same description, in a keeper
HELPER_VARIABLE = "_HANGWATCH_HELPER"  # set in hangwatch's own processes, which a kill spares
PARENT_VARIABLE = "_HANGWATCH_PARENT"
COLLECTIVES_VARIABLE = "_HANGWATCH_COLLECTIVES"  # the setting of that name
EXPORTED = (JOB_VARIABLE, SITE_VARIABLE)  # what another node needs, besides PYTHONPATH

# Real-time signals, high enough that no C library reserves them.
ASK_SIGNAL = 41
DUMP_SIGNAL = 42

MAGIC = b"hangw\x00\x00\x01"
PHASES = ("startup", "data", "train", "eval", "checkpoint", "shutdown")

# Indexes of the counters. The magic takes the first.
STEP = 1
PROGRESS = 2
CALLS = 3
PHASE = 4
CLOSED = 5  # the default group has been destroyed
BROKEN = 6  # a call went unrecorded, so the counts prove nothing
LOADED = 7  # when the newest checkpoint that it has read was written, in Unix time
TIMED = 8  # step records written
COUNTERS_END = 72

FRAME = "<II"  # length and CRC-32, before a slot's or a heap entry's JSON

IDENTITY_SLOT = (COUNTERS_END, 16384)
SAMPLE_SLOT = (sum(IDENTITY_SLOT), 16384)
DECLARED_SLOT = (sum(SAMPLE_SLOT), 256)
ENDING_SLOT = (sum(DECLARED_SLOT), 32768)
THREAD_ERROR_SLOT = (sum(ENDING_SLOT), 32768)
VARIABLES_SLOT = (sum(THREAD_ERROR_SLOT), 16384)

CHANNELS_START = sum(VARIABLES_SLOT)
MAX_CHANNELS = 8192

# A channel's numbers. A mark has a call's number in its upper half, and in its lower a digest of
# all calls up to it, kept at each multiple of a period: ranks that are heard at different moments
# then still have marks in common.
ISSUED, SETTLED, DISTRUSTED, MARKS = range(4)
MARK_PERIODS = (1, 8, 64, 512)
CHANNEL_NUMBERS = MARKS + len(MARK_PERIODS)

RING_START = CHANNELS_START + MAX_CHANNELS * CHANNEL_NUMBERS * 8
RING_RECORDS = 4096
# order, seq, elements, step, channel, site, root, op, dtype, reduce op; then the CRC-32
RECORD_HEAD, RECORD_TAIL = "<QQqQII", "iHHH2x"
RECORD = RECORD_HEAD + RECORD_TAIL
RECORD_SIZE = 56

STEPS_START = RING_START + RING_RECORDS * RECORD_SIZE
STEP_RECORDS = 256
STEP_CALLS = 8
# order, step, series, loader workers; its length (negative if it is not to be compared) and its
# wait for data; the channel, number and time of the first collective from each line, and the last
STEP_RECORD = "<QQIIff" + "IQd" * STEP_CALLS
STEP_SIZE = 36 + 20 * STEP_CALLS  # with the CRC-32

HEAP_START = STEPS_START + STEP_RECORDS * STEP_SIZE
SIZE = HEAP_START + 1024 * 1024
