"""Keeps a repeated piece of work within a fixed share of a core, by spacing it out."""

from __future__ import annotations


class CoreShare:
    """Turns what each run has cost into the pause that must follow it."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._cost_s = 0.0
        self.pause_s = 0.0

    def spend(self, cpu_s: float) -> None:
        """Note the CPU time of a run, and set `pause_s`.

        The cheaper of the last two runs counts. One dear run may just have met a garbage
        collection, and must not put off the next for minutes.
        """
        self.pause_s = min(self._cost_s, cpu_s) / self._share
        self._cost_s = cpu_s
