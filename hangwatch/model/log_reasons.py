"""The reason that the rules for logs give. `report/wording/logs.py` words it."""

from typing import Literal

from hangwatch.model.findings import Reason
from hangwatch.model.logs import Clue
from hangwatch.model.ranks import Error

LogCause = Literal[
    "node",  # a node failed
    "port",  # a network port went down
    "raised",  # some ranks raised an error of their own
    "raised differently",  # the same, with several errors in files that have no order
    "all raised",  # every rank that the log knows of raised the same
    "died",  # a process was killed, or left with an error status
    "memory",  # the host's memory ran out
    "mismatch",  # ranks timed out in different calls
    "behind",  # by their counts, the suspects had not come as far as the others
    "awaited",  # the waiting ranks' own lines name the suspects
    "silent",  # all ranks but the suspects gave up
    "unexplained",  # ranks gave up, and nothing shows for whom
    "ended",  # a process ended, and nothing shows whether it was the cause
    "quiet",  # the job had long been silent when it was ended from outside
]


class Logged(Reason, frozen=True):
    """A log shows this cause in these lines."""

    cause: LogCause
    clues: tuple[Clue, ...] = ()
    waits: tuple[
        Clue, ...
    ] = ()  # for each rank that is no suspect and gave up, its first such line
    error: Error | None = None  # that the first of `clues` shows
    sides: tuple[tuple[Clue, ...], ...] = ()  # for a mismatch: the waits by call, the largest first
    silent: tuple[int, ...] = ()  # ranks that did not give up, where that convicts nobody
    asides: tuple[Clue, ...] = ()  # errors that may or may not bear on it
