"""Tells the rank that failed first from those that only lost their peer."""

import re
import signal

from hangwatch.diagnosis import advice, parting, phrases, suspects, twins
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import is_blocked, place
from hangwatch.diagnosis.sequences import sides
from hangwatch.diagnosis.waits import Graph
from hangwatch.model import Call, Ending, RankState, Snapshot
from hangwatch.runtime import words

_PEER_ERROR = re.compile(
    r"^Dist(Backend|Network|Store)?Error|/gloo/|monitoredBarrier|NCCL (error|comm)|Watchdog caught"
    r"|^RuntimeError.*(Connection (closed|reset)|Timed out|Socket Timeout|[Ww]ait timeout)"
)
_OWN_ERROR = re.compile(
    r"EADDRINUSE|[Aa]ddress already in use|[Oo]ut of memory|Duplicate GPU|same GPU"
)
_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A rank's sockets close a moment before its end is noted, so its peers may fail before it.
_SLACK_S = 2.0
_EXITING_S = 6.0  # to free its memory and its GPU


def is_victim(state: RankState, graph: Graph) -> bool:
    """Whether it ended of a communication error. `graph` counts dead ranks as waiters."""
    ending = state.ending
    if ending is None:
        return False
    if ending.error is not None:
        texts = (ending.error.text, *ending.error.causes)
        return any(_PEER_ERROR.search(text) and not _OWN_ERROR.search(text) for text in texts)
    # NCCL's watchdog aborts a rank whose call has timed out.
    timed_out = any(wait.channel.backend == "nccl" for wait in graph.of.get(state.beat.rank, ()))
    return ending.signal == signal.SIGABRT and timed_out


def was_told_to_stop(ending: Ending) -> bool:
    if ending.how == "exception":
        return ending.error is not None and ending.error.text.startswith("KeyboardInterrupt")
    told = ending.status is not None and ending.status - 128 in _REQUESTS
    return told or (ending.signal in _REQUESTS and not ending.status)


def _ending_of(state: RankState) -> Ending | None:
    """A rank that was ended while it cleaned up after an exception ended of that exception."""
    ending = state.ending
    if ending and ending.how in ("signal", "unknown") and state.thread_error:
        thread, error = state.thread_error
        if thread == "MainThread" and not _PEER_ERROR.search(error.text):
            age_s = max(ending.age_s, state.thread_error_age_s)
            return Ending("exception", age_s, ending.phase, 1, None, error.stack, error)
    return ending


def has_left(state: RankState) -> bool:
    """Whether its script is over, and no exit handler of the user's is running."""
    return state.beat.dead or (state.beat.left and place(state.process.stack) is None)


class Deaths:
    def __init__(self, snapshot: Snapshot, of_the_living: Graph) -> None:
        self._snapshot = snapshot
        beats = of_the_living.beats
        live = {rank for rank, beat in beats.items() if not beat.dead}
        whole = len(live) == len(beats)
        everyone = of_the_living if whole else Graph(beats, waiting=set(beats))
        ranks = snapshot.ranks
        self.endings = {r: e for r, s in ranks.items() if s.ending and (e := _ending_of(s))}
        self.victims = {r for r in self.endings if is_victim(snapshot.ranks[r], everyone)}
        stopped = {rank for rank, ending in self.endings.items() if was_told_to_stop(ending)}
        # Who waited when the trouble began: those that the launcher then ended count too.
        self.graph = of_the_living if whole else Graph(beats, waiting=live | self.victims | stopped)
        self.over = snapshot.over or not (live or snapshot.unanswered)
        self._began_s = max((self.endings[rank].age_s for rank in self.victims), default=0.0)
        self._causes = {
            rank: ending
            for rank, ending in self.endings.items()
            if beats[rank].failed
            and rank not in self.victims | stopped
            and ending.age_s >= self._began_s - _SLACK_S
        }

    def first_failure(self, in_python: bool) -> Finding | None:
        """`in_python` leaves out deaths by a signal, which a mismatch may have caused."""
        known = {r: e for r, e in self._causes.items() if e.how != "unknown" or e.status}
        causes = known or (self._causes if self.victims or self.graph.on(self._causes) else {})
        if not causes:
            return None
        first = max(causes.values(), key=lambda ending: ending.age_s)
        if in_python and first.how in ("signal", "unknown", "return"):
            return None
        same = [r for r, e in causes.items() if e is first or _alike(e, first)]
        waiting = self.graph.upstream(same) - set(same)
        if not (self.over or self._snapshot.stall or waiting - set(self.endings)):
            return None  # Nobody needs it so far.
        if not (self.over or self._snapshot.stall) and all(map(self._is_exiting, same)):
            return None
        finding = self.departure(same, proven=self.over or bool(waiting))
        if later := set(causes) - set(same):
            finding.evidence.append(
                words.sentence(words.ranks(later, "failed later, in another way"))
            )
        return finding

    def _is_exiting(self, rank: int) -> bool:
        """No Python keeps it alive, so its launcher is about to see a crash, and end the job."""
        state = self._snapshot.ranks[rank]
        in_python = state.process.main is not None and bool(state.process.main.stack)
        return not (state.beat.dead or in_python) and self.endings[rank].age_s < _EXITING_S

    def without_cause(self) -> Finding | None:
        """The job died of communication errors, and no rank had failed before."""
        early = {
            rank: ending
            for rank, ending in self.endings.items()
            if rank not in self.victims and ending.age_s >= self._began_s - _SLACK_S
        }
        gone = [r for r, e in early.items() if not was_told_to_stop(e)]
        # The launcher's own SIGTERM follows a victim's death, so only an earlier one is a cause.
        gone = gone or [r for r, e in early.items() if e.age_s > self._began_s]
        needed = [rank for rank in gone if self.graph.on([rank])]
        return self.departure(needed or gone, proven=True) if gone else None

    def unexplained(self) -> Finding:
        first = max(self.victims, key=lambda rank: self.endings[rank].age_s)
        state, ending = self._snapshot.ranks[first], self.endings[first]
        finding = Finding(
            "communication_stall",
            f"rank {first} was the first to fail, with a communication error",
            [],
            phase=ending.phase,
            evidence=[words.sentence(f"rank {first} {suspects.fate(ending)}")],
            unknown=["the cause: no watched rank had failed, left or fallen behind"],
            advice=advice.for_communication(self._snapshot, [state], first=state.beat.step == 0),
        )
        finding.evidence += [ending.error.text] if ending.error else []
        absent = set(range(self._snapshot.size)) - set(self._snapshot.ranks)
        absent |= {rank for rank, beat in self._snapshot.beats.items() if beat.asked is None}
        if absent and any(frame.function == "init_process_group" for frame in ending.stack):
            finding.kind, finding.unknown, finding.advice = "missing_rank", [], []
            finding.headline = words.ranks(absent, "did not reach init_process_group in time")
            finding.suspects = suspects.of_ranks(self._snapshot, absent)
        return finding

    def departure(self, ranks: list[int], proven: bool) -> Finding:
        """These ranks crashed or left, and others needed them."""
        snapshot, graph = self._snapshot, self.graph
        ending = self.endings[ranks[0]]
        headline = words.ranks(ranks, suspects.fate(ending))
        finding = Finding(
            "rank_exited",
            headline + phrases.who_waits(snapshot, graph, ranks),
            [suspects.ended(snapshot.ranks[rank], self.endings[rank]) for rank in ranks],
            proven,
            phase=ending.phase,
            waiting=graph.upstream(ranks) - set(ranks),
            evidence=phrases.wait_lines(snapshot, graph, ranks),
            advice=advice.for_ending(snapshot.ranks[ranks[0]], ending),
        )
        if not snapshot.ranks[ranks[0]].beat.failed:
            parted = parting.explain(snapshot, finding, (w.channel for w in graph.on(ranks)))
            if ending.how == "return":
                self._add_extra_callers(finding, parted)
        if self.victims:
            lost = words.ranks(self.victims, "failed afterwards, and only for the loss of a peer")
            finding.evidence.append(words.sentence(lost))
        elif proven and not self.over:
            finding.evidence.append("Proven: that call will never be made.")
        if ending.how == "unknown" and ending.status is None:
            finding.unknown.append("how it died: it raised nothing, and its status was not seen")
        if ending.how == "return" and _left_by_a_call(ending):
            finding.unknown.append("the return or raise SystemExit by which it left")
        return finding

    def _add_extra_callers(self, finding: Finding, parted: dict[int, Call]) -> None:
        """Ranks that ran to their end may be right, and those that wait have called too much."""
        found = sides({rank: call.site for rank, call in parted.items()})
        odd = set(twins.blame(self._snapshot, found).ranks) if len(found) > 1 else set()
        if not odd or not odd & finding.waiting:
            return
        callers = [
            suspects.calling(self._snapshot.ranks[r], parted[r])
            for r in sorted(odd & finding.waiting)
        ]
        if odd <= finding.waiting:
            finding.kind, finding.suspects = "collective_mismatch", []
            finding.headline = (
                f"{words.ranks(odd, 'made a call that the others did not')}; {finding.headline}"
            )
        finding.suspects += callers
        finding.waiting -= odd

    def needs(self, rank: int) -> bool:
        """Whether a live rank is blocked in a call that this one has not made."""
        waiters = (waiter for wait in self.graph.on([rank]) for waiter in wait.waiters)
        return any(is_blocked(self._snapshot.ranks[waiter]) for waiter in waiters)


def _alike(one: Ending, other: Ending) -> bool:
    return place(one.stack) is not None and suspects.fate(one) == suspects.fate(other)


def _left_by_a_call(ending: Ending) -> bool:
    frame = place(ending.stack)
    return frame is None or (frame.function == "<module>" and "main(" in (frame.code or ""))
