"""Keeps the clues of the last run in a file, which may hold requeues and restarts before it."""

import re
from collections.abc import Hashable
from typing import NamedTuple

from hangwatch.model.logs import Clue, Quote
from hangwatch.sources.logs import times
from hangwatch.sources.logs.labels import Writer

_ENDINGS = ("exit", "outside", "node")
_AFTERMATH = re.compile(r"(?i)sig|connection|pipe|NCCL|peer|abort|interrupt|shut")  # of a kill
_MAX_NAMELESS = 8192
_LAST_WORDS = 10  # lines
_LONGEST_RUN_S = 60 * 86400
_STARTUP_LINES = 200  # how far before a launcher's first line a run may begin


class Entry(NamedTuple):
    """A clue, and who it is about while its rank may still be unknown."""

    clue: Clue
    who: Writer


class Run:
    """The clues since the last start. Of those that say the same, only one is kept.

    Few runs announce themselves, and training lines after an ending may be only a buffer that
    another node has flushed. So it takes a further sign to begin a run at those lines.
    """

    def __init__(self, room: int) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.ending: Quote | None = None  # the last line that told of an end
        self.earlier: Quote | None = None
        self.progress: Quote | None = None  # the last line that shows the job at work
        self._room, self._added = room, 0
        self._resumed: tuple[int, Quote] | None = None  # training after an ending, and that ending
        self._cancelled = False
        self._unsummarised: dict[Writer, Clue] = {}  # each torchrun's failure, until its summary
        self._late: Quote | None = None  # the last line of work after an ending
        self._late_lines = 0  # how many lines of training have followed the last ending
        self._failed: dict[Hashable, int] = {}  # by process, the line on which it first failed

    @property
    def is_full(self) -> bool:
        return "full" in self.entries

    def add(self, clue: Clue, who: Writer) -> None:
        """Keep a clue, and drop the earlier ones if it shows that they are of another run."""
        self._added += 1
        key = _key(clue, who, self._added)
        self._begin_if_new(clue, who, self.entries.get(key))
        if clue.kind == "port" or (clue.kind == "error" and clue.fatal != "yes"):
            self.entries.pop(key, None)  # The job may have got over the earlier one.
        if len(self.entries) < self._room:
            self.entries.setdefault(key, Entry(clue, who))
        else:
            self.entries.setdefault("full", Entry(Clue("hidden", clue.quote), who))
        if (process := _failed_process(clue, who)) and len(self._failed) < self._room:
            self._failed.setdefault(process, clue.quote.line)
        if _is_ending(clue):
            self.ending, self._late_lines = clue.quote, 0
            self._cancelled |= clue.launcher == "slurm"
        if clue.kind == "exit" and clue.launcher == "torchrun":
            self._unsummarised.pop(who.node, None)
            if clue.rank is None:
                self._unsummarised[who.node] = clue

    def note_work(self, quote: Quote) -> None:
        """Note a line of work. After an ending it may be a batch script's `echo Done`."""
        if self.ending:
            self._late = quote
        else:
            self.progress = quote

    def note_training(self, quote: Quote) -> None:
        """Note a line that looks like training."""
        self._late_lines += self._late is None or self._late.line < quote.line
        self.note_work(quote)
        if self.ending and (self._resumed is None or self._resumed[1] is not self.ending):
            self._resumed = (quote.line, self.ending)

    def finish(self) -> None:
        """Note the end of the file, where training after the last ending may be another run.

        It is if torchrun gave no summary, or if there is much of it and the job trained before too.
        Otherwise it may be the job's last words, or its stdout that was put after its stderr.
        """
        if self._resumed and self._resumed[1] is self.ending:
            went_on = self.progress and self._late_lines > _LAST_WORDS and not self._cancelled
            if self._unsummarised or went_on:
                self._begin(*self._resumed)

    def _begin_if_new(self, clue: Clue, who: Writer, known: Entry | None) -> None:
        line, resumed = clue.quote.line, self._resumed
        failure = self._unsummarised.get(who.node)
        if clue.kind == "start" and self.ending and self._is_another_nodes(clue):
            self._resumed = (line, self.ending)
        elif clue.kind == "start" or (clue.kind == "size" and self._cancelled):
            failures = (e.clue.quote for e in self.entries.values() if _is_failure(e.clue))
            ended = self.ending or next(failures, None)
            self._begin(line if ended else line - _STARTUP_LINES, ended)
        elif resumed and failure and clue.first and clue.kind == "exit" and clue.rank is None:
            self._begin(failure.quote.line + 1, failure.quote)  # It fails again, after a restart.
        elif resumed and self._failed.get(_failed_process(clue, who), line) < resumed[0]:
            self._begin(*resumed)  # No process fails twice.
        elif resumed and known and known.clue.quote.line < resumed[0]:
            if _is_failure(clue) or clue.kind in _ENDINGS:
                self._begin(*resumed)
        elif resumed and self._cancelled and _is_failure(clue) and not _is_aftermath(clue):
            self._begin(*resumed)
        elif known and clue.kind == "exit" and known.clue.pid != clue.pid:
            self._begin(known.clue.quote.line + 1, known.clue.quote)

    def _is_another_nodes(self, start: Clue) -> bool:
        """Return whether a start is older than an exit above it, as in files that were joined."""
        endings = (e.clue for e in self.entries.values() if e.clue.kind == "exit")
        # Only a launcher's own lines are sure to use its clock.
        own = (times.between(c.quote, start.quote) for c in endings if c.launcher == start.launcher)
        return any(seconds is not None and -_LONGEST_RUN_S < seconds < 0 for seconds in own)

    def _begin(self, line: int, earlier: Quote | None) -> None:
        self.entries = {k: e for k, e in self.entries.items() if e.clue.quote.line >= line}
        self.earlier = earlier or self.earlier
        self.ending, self._resumed, self._cancelled, self._unsummarised = None, None, False, {}
        self.progress, self._late = self._late or self.progress, None
        self._failed = {process: at for process, at in self._failed.items() if at >= line}


def _is_ending(clue: Clue) -> bool:
    """Return whether a line tells of the job's end. Ray lives on without a worker."""
    by_srun = clue.kind == "oom" and clue.launcher == "srun"
    return by_srun or (clue.kind in _ENDINGS and clue.status != 0 and clue.launcher != "ray")


def _is_failure(clue: Clue) -> bool:
    return clue.kind == "timeout" or clue.fatal == "yes"


def _failed_process(clue: Clue, who: Writer) -> Hashable:
    """Return the rank that has failed in this line, or the host whose torchrun has given up."""
    if clue.kind == "exit":
        return (clue.host,) if clue.first and clue.launcher == "torchrun" and clue.host else None
    if _is_failure(clue) and (clue.rank is not None or who.local is not None):
        return (clue.rank,) if clue.rank is not None else who
    return None


def _is_aftermath(clue: Clue) -> bool:
    return any(_AFTERMATH.search(error.text) for error in clue.errors)


def _key(clue: Clue, who: Writer, number: int) -> Hashable:
    if clue.kind == "exit" and clue.rank is not None:
        return clue.kind, clue.rank
    about = (clue.rank, clue.group_rank, clue.group, clue.ranks, clue.size, clue.detail)
    if clue.kind == "error":
        # Equal tracebacks without a label may be of different ranks, so their number counts.
        nameless = clue.fatal == "maybe" and who == who.node
        which = number % _MAX_NAMELESS if nameless else clue.errors[0].type_name
        return clue.kind, who, clue.rank, clue.fatal, which
    # A line that was cut short must not keep out the whole one.
    call = (clue.seq, clue.op) if clue.rank is None else bool(clue.op)
    return clue.kind, who, clue.launcher, clue.host, clue.pid, about, call
