"""Keeps the clues of the last run in a file, which may hold requeues and restarts before it."""

from collections.abc import Hashable
from typing import NamedTuple

from hangwatch.model.logs import Clue, Quote
from hangwatch.sources.logs.labels import Writer

_ENDINGS = ("exit", "outside", "node")
_MAX_NAMELESS = 8192
_STARTUP_LINES = 200  # how far before a launcher's first line a run may begin


class Entry(NamedTuple):
    """A clue, and who it is about while its rank may still be unknown."""

    clue: Clue
    who: Writer


class Run:
    """The clues since the last start. Of those that say the same, only one is kept."""

    def __init__(self, room: int) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.ending: Quote | None = None  # the last line that told of an end
        self.earlier: Quote | None = None
        self._room, self._added = room, 0
        self._resumed: tuple[int, Quote] | None = None  # training after an ending, and that ending
        self._restarts: Writer | None = None  # a torchrun that has failed, and given no summary

    def add(self, clue: Clue, who: Writer) -> None:
        """Keep a clue, and drop the earlier ones if it shows that they are of another run."""
        line = clue.quote.line
        if clue.kind == "start":
            failed = self.ending or next(
                (e.clue.quote for e in self.entries.values() if _is_failure(e.clue)), None
            )
            self._begin(line if failed else line - _STARTUP_LINES, failed)
        self._added += 1
        key = _key(clue, who, self._added)
        known = self.entries.get(key)
        if known and self._resumed and known.clue.quote.line < self._resumed[0]:
            if _is_failure(clue) or clue.kind in _ENDINGS:  # No process fails twice.
                self._begin(*self._resumed)
        elif known and clue.kind == "exit" and known.clue.pid != clue.pid:
            self._begin(known.clue.quote.line + 1, known.clue.quote)
        if clue.kind == "port" or (clue.kind == "error" and clue.fatal != "yes"):
            self.entries.pop(key, None)  # The job may have got over the earlier one.
        if len(self.entries) < self._room:
            self.entries.setdefault(key, Entry(clue, who))
        else:
            self.entries.setdefault("full", Entry(Clue("hidden", clue.quote), who))
        if clue.kind in _ENDINGS and clue.status != 0 and clue.launcher != "ray":
            self.ending = clue.quote
            if clue.launcher == "torchrun":
                self._restarts = who.node if clue.kind == "exit" and clue.rank is None else None

    def note_training(self, line: int, who: Writer) -> None:
        """Note a line that looks like training.

        After an ending that may be only a buffer which another node has flushed, so it takes more
        to begin a run. But torchrun restarts its ranks without a word, where it gives no summary.
        """
        if self.ending and self._restarts == who.node:
            self._begin(self.ending.line + 1, self.ending)
        elif self.ending and (self._resumed is None or self._resumed[1] is not self.ending):
            self._resumed = (line, self.ending)

    def _begin(self, line: int, earlier: Quote | None) -> None:
        self.entries = {k: e for k, e in self.entries.items() if e.clue.quote.line >= line}
        self.earlier = earlier or self.earlier
        self.ending = self._resumed = self._restarts = None


def _is_failure(clue: Clue) -> bool:
    return clue.kind == "timeout" or clue.fatal == "yes"


def _key(clue: Clue, who: Writer, number: int) -> Hashable:
    if clue.kind == "exit" and clue.rank is not None:
        return clue.kind, clue.rank
    about = (clue.rank, clue.group_rank, clue.group, clue.ranks, clue.size, clue.detail)
    if clue.kind == "error":
        # Equal tracebacks without a label may be of different ranks, so their number counts.
        nameless = clue.fatal == "maybe" and who == who.node
        which = number % _MAX_NAMELESS if nameless else clue.errors[0].type_name
        return clue.kind, who, clue.rank, clue.fatal, which
    call = (clue.seq, clue.op) if clue.rank is None else None
    return clue.kind, who, clue.launcher, clue.host, clue.pid, about, call
