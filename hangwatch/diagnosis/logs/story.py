"""Sorts a log's clues into failures of a rank's own, and what merely followed from another's."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from hangwatch.agent.frameworks import FRAMEWORKS, waiting_paths
from hangwatch.diagnosis.endings import is_own_failure, is_peer_error
from hangwatch.diagnosis.reading import place
from hangwatch.model import Error, Kind, Stack
from hangwatch.model.findings import Finding
from hangwatch.model.log_reasons import LogCause, Logged
from hangwatch.model.logs import DEFAULT_GROUP, Clue, ClueKind, Log
from hangwatch.model.stacks import library_frames, passes_through
from hangwatch.model.suspects import Suspect

# A launcher or a driver raises these to pass on another process's end, and a rank when it is ended.
_PASSED_ON = re.compile(
    r"^[\w.]{0,99}(ChildFailedError|SignalException|Process(Raised|Exited)Exception|RayTaskError"
    r"|Actor(Died|Unavailable)Error|RayActorError|WorkerCrashedError|TrainingFailedError"
    r"|WorkerGroupError|KeyboardInterrupt|SystemExit|SIGTERMException)"
    r"|killed by signal: Terminated"
    r"|CalledProcessError.{0,999}(torchrun|deepspeed|torch\.distributed|srun|mpirun|accelerate)"
)
# These do not look like errors of communication, but ranks get them when a peer fails or hangs.
_FROM_A_PEER = re.compile(
    r"DDP expects same model|peer GPU memory|Detected mismatch between|^[\w.]{0,99}Rendezvous"
    r"|^[\w.]{0,99}\.Dist(Backend|Network|Store)?Error"
    r"(?!.{0,999}(Cuda failure|Duplicate GPU|in use))"
    r"|socket has timed out|retrieving ncclUniqueId|Stop_waiting response|Broken pipe"
    r"|nccl(Remote|System|Internal)Error"
)
_TIMED_OUT = re.compile(r"(?i)timed out|timeout|failed to pass")
_PHASES = [
    (path, names, meaning)
    for row in FRAMEWORKS
    for path, names, meaning in row.frames
    if meaning in ("startup", "data", "eval", "checkpoint", "shutdown")
]
_MAX_ASIDES = 3
ABORTED = (-6, 134)  # SIGABRT, as Python and as a shell give it


class Story:
    """One log, with its clues sorted. A clue that has no rank stays apart from all others."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self._kinds: dict[str, list[Clue]] = defaultdict(list)
        self._first_lines: dict[tuple[str, str], int] = {}
        self._progress = {quote.file: quote.line for quote in log.progress}
        self.own_errors: list[tuple[Clue, Error]] = []
        errors = (error for clue in log.clues for error in clue.errors)
        self._peers_texts = sorted({error.text for error in errors if _is_from_a_peer(error)})
        for clue in log.clues:
            clue = self._sorted(clue)
            self._kinds[clue.kind].append(clue)
            self._first_lines.setdefault((clue.kind, clue.quote.file), clue.quote.line)
        waits = self._first_waits()
        self.waits = waits if any(map(self._came_before_the_end, waits)) else []
        self.waiting = {clue.rank for clue in self.waits if clue.rank is not None}
        # Without it, a rank's error may have been cut off, as by `tail`.
        self.has_beginning = bool(log.progress or self.of("start"))
        self.failed_exits = [clue for clue in self.of("exit") if clue.status != 0]
        self.exits_by_rank: dict[int | None, list[Clue]] = defaultdict(list)
        for clue in self.of("exit"):
            self.exits_by_rank[clue.rank].append(clue)
        self.cut = {clue.rank for clue in self.of("cut")} - {None}
        raising = {c.rank for c in self.of("error") if c.fatal != "no"} - {None}
        told = self.waiting | self.cut | raising
        # The exits with Python's status for an error, for which no line with a rank accounts.
        self.bare_exits = [c for c in self.failed_exits if c.status == 1 and c.rank not in told]
        self._name_waits()
        raised = {clue.rank for clue, _ in self.own_errors}
        usual = {_which_call(wait) for wait in self.waits if wait.rank not in raised}
        self._rejoined = {wait.rank for wait in self.waits if _which_call(wait) in usual} - {None}

    def of(self, *kinds: ClueKind) -> list[Clue]:
        return [clue for kind in kinds for clue in self._kinds[kind]]

    def follows(self, clue: Clue, *kinds: ClueKind) -> bool:
        """Return whether a clue of one of these kinds comes earlier in the same file."""
        file, line = clue.quote.file, clue.quote.line
        return any(self._first_lines.get((kind, file), line) < line for kind in kinds)

    def went_on(self, clue: Clue) -> bool:
        """Return whether the job was still training after this line."""
        return self._progress.get(clue.quote.file, 0) > clue.quote.line

    def rejoined(self, rank: int | None) -> bool:
        """Return whether a rank gave up in the same call as some rank that printed no error."""
        return rank in self._rejoined

    def finding(
        self, kind: Kind, cause: LogCause, suspects: Sequence[Suspect] = (), **facts: Any
    ) -> Finding:
        """Return a finding, with the waits of the other ranks and the errors left unexplained."""
        blamed = {suspect.rank for suspect in suspects} - {None}
        waits = tuple(wait for wait in self.waits if wait.rank not in blamed)
        reason = Logged(cause, waits=waits, **facts)
        if reason.error is None:
            own = (c for c, _ in self.own_errors if c.rank in blamed or not self._is_old(c))
            asides = [*self.of("network")[:1], *reversed(list(own))]
            reason = replace(reason, asides=tuple(asides[:_MAX_ASIDES]))
        errors = [error for clue in (*reason.clues, *waits) for error in clue.errors[-1:]]
        return Finding(
            kind,
            reason,
            tuple(suspects),
            waiting=frozenset(self.waiting - blamed),
            phase=_phase(reason.error or next(iter(errors), Error(""))),
        )

    def _came_before_the_end(self, wait: Clue) -> bool:
        """When a job is ended from outside, its ranks lose each other. That is no fault."""
        if self.follows(wait, "outside"):
            return False
        ends = self._kinds["outside"]
        return wait.kind != "lost" or not ends or ("outside", wait.quote.file) in self._first_lines

    def _is_old(self, clue: Clue) -> bool:
        """Return whether the job has trained on for long after an error."""
        return self._progress.get(clue.quote.file, 0) > clue.quote.line + 100

    def _sorted(self, clue: Clue) -> Clue:
        """Restate an error that a peer caused as a wait, and note one that is the rank's own."""
        if clue.kind != "error":
            return clue
        first, last = clue.errors[0], clue.errors[-1]
        if any(_is_from_a_peer(error) for error in clue.errors):
            if _is_own(first):  # It was cleaning up after its own error.
                self.own_errors.append((replace(clue, detail="handling"), first))
                return clue
            if clue.fatal == "no" and self.went_on(clue):
                return replace(clue, kind="seen")
            error = next(filter(_is_from_a_peer, clue.errors))
            kind: ClueKind = "timeout" if _TIMED_OUT.search(error.text) else "lost"
            return replace(clue, kind=kind, op=_call(error.stack), errors=(error,))
        if self._is_cut_short(last):
            return replace(clue, kind="cut")
        if _is_own(last):
            self.own_errors.append((clue, last))
        elif last.type_name == "KeyboardInterrupt":
            return replace(clue, kind="outside", detail="Ctrl-C")
        else:
            return replace(clue, kind="seen")
        return clue

    def _is_cut_short(self, error: Error) -> bool:
        """Return whether an error is the mere beginning of one that others got from a peer."""
        at = bisect.bisect(self._peers_texts, error.text)
        return any(text.startswith(error.text) for text in self._peers_texts[at : at + 1])

    def _first_waits(self) -> list[Clue]:
        """Return each rank's first timeout, with its group and counts, or else its lost peer."""
        counts: dict[object, Clue] = {
            (c.rank, c.group_rank, c.seq): c for c in self.of("counts") if c.seq is not None
        }
        sites = {clue.rank: clue.errors for clue in reversed(self.of("call site"))} | {None: ()}
        found: dict[object, Clue] = {}
        timeouts = sorted(self.of("timeout"), key=lambda clue: clue.seq is None)
        # The line about the timeout may be lost, while the one after it is not.
        for clue in (*timeouts, *self.of("lost"), *(counts.values() if timeouts else ())):
            if status := counts.get((clue.rank, clue.group_rank, clue.seq)):
                clue = replace(clue, group=status.group, enqueued=status.enqueued)
                clue.errors = sites.get(clue.rank, ())
            nameless = (clue.group_rank, clue.seq) if clue.seq is not None else clue.quote
            found.setdefault(nameless if clue.rank is None else clue.rank, clue)
        # Once one node has failed, torchrun on the others loses its store. Those are not ranks.
        of_ranks = [wait for wait in found.values() if not _is_torchruns(wait)]
        ranks_failed = of_ranks or any(exit.launcher == "torchrun" for exit in self.of("exit"))
        return of_ranks if ranks_failed else list(found.values())

    def _name_waits(self) -> None:
        """Give ranks to equal tracebacks without one, if as many ranks have failed."""
        nameless = [wait for wait in self.waits if wait.rank is None]
        ranks = {clue.rank for clue in self.bare_exits if clue.rank is not None}
        others = any(clue.rank is None and clue.fatal != "no" for clue, _ in self.own_errors)
        if others or len(ranks) != len(nameless) or len({(w.op, w.seq) for w in nameless}) != 1:
            return
        if nameless[0].errors and not nameless[0].group_rank:
            named = map(lambda wait, rank: replace(wait, rank=rank), nameless, sorted(ranks))
            self.waits = [*(wait for wait in self.waits if wait.rank is not None), *named]
            self.waiting |= ranks
            self.bare_exits = []

    def members(self, group: str, numbers: Iterable[int]) -> set[int] | None:
        """Return the ranks that have these numbers in a group, or None if the log does not tell.

        Groups are nearly always evenly spaced, so two members give the others.
        """
        waits = (w for w in self.waits if w.group == group and w.rank is not None)
        known = sorted({(w.group_rank, w.rank or 0) for w in waits if w.group_rank is not None})
        if group == DEFAULT_GROUP or (self.log.size == 2 and all(a == b for a, b in known)):
            return set(numbers)
        if len(known) < 2 or known[0][0] == known[-1][0]:
            return None
        (low, first), (high, last) = known[0], known[-1]
        step = (last - first) // (high - low)
        if step < 1 or any(rank != first + (number - low) * step for number, rank in known):
            return None
        ranks = {first + (number - low) * step for number in numbers}
        return ranks if min(ranks, default=0) >= 0 else None


def _which_call(wait: Clue) -> object:
    return wait.op, wait.seq, wait.elements, wait.errors and place(wait.errors[0].stack)


def _is_torchruns(clue: Clue) -> bool:
    paths = ("/torch/distributed/elastic/agent/", "/torch/distributed/elastic/rendezvous/")
    return any(passes_through(error.stack, *paths) for error in clue.errors)


def _is_from_a_peer(error: Error) -> bool:
    if _PASSED_ON.search(error.text):
        return False
    return is_peer_error(error) or bool(_FROM_A_PEER.search(error.text))


def _is_own(error: Error) -> bool:
    return is_own_failure(error) and not (_PASSED_ON.search(error.text) or _is_from_a_peer(error))


def _call(stack: Stack) -> str:
    """Return the name of the collective in which a traceback ends, or else of its last function."""
    frames = library_frames(stack)
    if any(frame.function == "init_process_group" for frame in frames):
        return "init_process_group"
    calls = (frame for frame in frames if passes_through((frame,), *waiting_paths()))
    name = next((frame.function for frame in (*calls, *frames[-1:])), "")
    return "backward" if name == "_engine_run_backward" else name


def _phase(error: Error) -> str:
    """Return the phase that a traceback shows. Most do not, and then it is taken to be training."""
    for frame in error.stack:
        for path, names, phase in _PHASES:
            if path in frame.file and (not names or frame.function in names):
                return phase
    return "startup" if error.type_name in ("ImportError", "ModuleNotFoundError") else "train"
