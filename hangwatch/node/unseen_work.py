"""Finds out whether a rank whose steps no hook can see is still working.

Such a rank may use almost no CPU, as when it hands each step to an accelerator and sleeps. But its
threads keep waking up, and those of a process that is stuck do not.
"""

from pathlib import Path

from hangwatch.probes import families, procfs, records

_INTERVAL_S = 5.0


class UnseenWork:
    """Follows the threads that could run one rank's loop, and its Python children.

    Other children, such as a logger's service, may poll for ever beside a rank that is stuck.
    """

    def __init__(self, run_dir: Path, pid: int) -> None:
        self._run_dir = run_dir
        self._pid = pid
        self._read_at = -_INTERVAL_S
        self._children: dict[int, str | None] = {}  # what counts the steps of each
        self._ran_s: dict[int, float] = {}  # by thread
        self._woke_at: float | None = None
        self._worked_at: float | None = None

    def is_unseen(self, sample: records.SampleRecord) -> bool:
        """Return whether the rank and its children may make steps that no hook counts."""
        sources = {sample.steps, *self._children.values()}
        return sample.steps != "hooks" and ("bars" in sources or "hooks" not in sources)

    def age_s(self, now: float) -> float | None:
        """Return the time since the rank was last found working unseen, if it ever was."""
        return None if self._worked_at is None else now - self._worked_at

    def follow(
        self,
        now: float,
        busy: bool,
        sample: records.SampleRecord,
        left: bool,
        others: frozenset[int],
    ) -> None:
        """Look for work in a rank that makes no progress. `others` are the pids of all ranks.

        Waking up is no work once the rank has `left` its script, or in a phase that its stack
        names: a hung `datasets.map` polls too.
        """
        if sample.steps == "hooks":
            return
        woke = now - self._read_at >= _INTERVAL_S and self._has_woken(now, sample, others)
        if not self.is_unseen(sample):
            return
        if busy:
            self._worked_at = now
        elif woke and sample.phase is None and not left:
            # A signal or a stack dump wakes a thread too, so it takes another wake-up to count.
            if self._woke_at is not None:
                self._worked_at = max(self._worked_at or 0.0, self._woke_at)
            self._woke_at = now

    def _has_woken(self, now: float, sample: records.SampleRecord, others: frozenset[int]) -> bool:
        """Read the children and the threads, and return whether one has run since the last time."""
        pids = families.descendants(self._pid, others)
        cards = {pid: records.read_endpoint(self._run_dir, pid) for pid in pids}
        self._children = {pid: card.steps for pid, card in cards.items() if card}
        before, self._read_at = self._ran_s, now
        threads = (sample.main_thread or self._pid, *sample.loop_threads, *self._children)
        self._ran_s = {thread: procfs.runnable_s(thread) for thread in threads}
        return any(ran_s > before.get(thread, 0.0) for thread, ran_s in self._ran_s.items())
