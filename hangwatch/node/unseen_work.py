"""Finds out whether a rank whose steps no hook can see is still working.

Such a rank may use almost no CPU, as when it hands each step to an accelerator and sleeps. But its
threads keep waking up, and those of a process that is stuck do not.
"""

from collections.abc import Collection
from pathlib import Path

from hangwatch.agent import phases
from hangwatch.probes import families, procfs, records

_INTERVAL_S = 5.0
# A script that has imported torch may be preparing to train with it. If it is still busy after this
# long, it works with something else. That must be known before its stretched deadline passes.
LONGEST_PREPARATION_S = 1200.0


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
        self._only_imports = False  # It has imported a hooked framework, but does not use it.

    def restart(self) -> None:
        """Note progress, after which a hooked framework is trusted again."""
        self._only_imports = False

    def is_unseen(self, sample: records.SampleRecord) -> bool:
        """Return whether the rank and its children may make steps that no hook counts."""
        sources = {sample.steps, *self._children.values()}
        hooked = sample.steps == "hooks" or ("hooks" in sources and "bars" not in sources)
        return self._only_imports or not hooked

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
        preparing_s: float = 0.0,
    ) -> None:
        """Look for work in a rank that makes no progress. `others` are the pids of all ranks.

        Waking up is no work once the rank has `left` its script. `preparing_s` is its time without
        progress if it has never trained, and otherwise 0.
        """
        may_loop = _may_loop(sample.phase, sample.flags) and not left
        self._only_imports |= busy and may_loop and preparing_s >= LONGEST_PREPARATION_S
        if sample.steps == "hooks" and not self._only_imports:
            return
        woke = now - self._read_at >= _INTERVAL_S and self._has_woken(now, sample, others)
        if not self.is_unseen(sample):
            return
        if busy:
            self._worked_at = now
        elif woke and may_loop:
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
        looping = (pid for pid, c in cards.items() if c and _may_loop(*phases.read(c.place)))
        threads = (sample.main_thread or self._pid, *sample.loop_threads, *looping)
        self._ran_s = {thread: procfs.runnable_s(thread) for thread in threads}
        return any(ran_s > before.get(thread, 0.0) for thread, ran_s in self._ran_s.items())


def _may_loop(phase: str | None, flags: Collection[str]) -> bool:
    """Return whether a stack could be that of an unseen loop.

    Libraries poll while they hang: `datasets.map` does, and so do a data loader and its workers.
    """
    return phase is None and phases.FETCHING not in flags
