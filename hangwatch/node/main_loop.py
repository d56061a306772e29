"""Finds out that start-up is over in a rank that serves or infers, and so makes no steps.

Start-up does each thing once or a few times. A rank that keeps doing the same thing has reached its
main loop.
"""

from collections import Counter
from collections.abc import Hashable

from hangwatch.agent import layout, phases
from hangwatch.model.calls import RENDEZVOUS_OPS
from hangwatch.node.journal import JournalCounters, JournalReader
from hangwatch.probes import records

ROUNDS = 10  # A warm-up repeats itself too, but seldom more often than this.
# Loading a model repeats these for every tensor, so they do not show that the model is running.
_HANDING_OUT = ("broadcast", "scatter", "barrier", "monitored_barrier")
_MAX_CALLS = 64  # that are looked at in one poll
_MAX_KINDS = 4096


class MainLoop:
    """Counts how often one rank repeats each of its calls, and how often it enters a model."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal = journal
        self._calls_seen = 0
        self._launches_seen = 0
        self._in_model = False
        self._begin(epoch=0)

    def _begin(self, epoch: int) -> None:
        self._epoch = epoch
        self._rounds: Counter[Hashable] = Counter()
        self._found_at = 0.0
        self.looped_s: float | None = None  # from when the loop was found until its latest round
        self.computes = False  # The loop does more than hand out tensors.

    def follow(
        self, epoch: int, counters: JournalCounters, sample: records.SampleRecord, now: float
    ) -> None:
        """Count what the rank has done since the last poll, unless its phase is known anyway."""
        seen, self._calls_seen = self._calls_seen, counters.calls
        launches = counters.replays + counters.direct_calls
        launched, self._launches_seen = launches != self._launches_seen, launches
        was_in_model, self._in_model = self._in_model, phases.IN_MODEL in sample.flags
        if epoch != self._epoch or layout.PHASES[counters.phase] != "startup":
            self._begin(epoch)
        elif sample.phase is None and phases.TRANSFERRING not in sample.flags:
            for order in range(max(seen, counters.calls - _MAX_CALLS), counters.calls):
                call = self._journal.call(order + 1)
                if call is not None and call.op not in RENDEZVOUS_OPS:
                    kind = (call.channel, call.site, call.op)
                    self._count(kind, call.op not in _HANDING_OUT, now)
            if self._in_model and not was_in_model:
                self._count(phases.IN_MODEL, True, now)
            # These keep a server's loop going. Alone they show none, since a graph may also train.
            if launched and self.looped_s is not None:
                self.looped_s = now - self._found_at

    def _count(self, kind: Hashable, computes: bool, now: float) -> None:
        if len(self._rounds) >= _MAX_KINDS:
            self._rounds.clear()
        self._rounds[kind] += 1
        if self._rounds[kind] <= ROUNDS:
            return
        # Once the rank computes, its loop is timed from then, and not from the loading of weights.
        if self.looped_s is None or (computes and not self.computes):
            self._found_at, self.computes = now, computes
        self.looped_s = now - self._found_at

    def is_idle_server(self, sample: records.SampleRecord) -> bool:
        """Return whether the rank only waits for its next request.

        A bare `accept` may also wait for a peer during start-up, so it counts only in a main loop.
        """
        return phases.SERVING in sample.flags or (
            self.computes and phases.ACCEPTING in sample.flags
        )
