"""Keeps a repeated piece of work within a fixed share of a core, by spacing it out."""

from __future__ import annotations


class CoreShare:
    """Turns what each run has cost into the pause that must follow it.

    No pause exceeds `longest_s`, since a job whose progress goes unseen for long looks hung.
    """

    def __init__(self, share: float, longest_s: float) -> None:
        self._share, self._longest_s = share, longest_s
        self._cost_s = 0.0
        self.pause_s = 0.0

    def spend(self, cpu_s: float) -> None:
        """Note the CPU time of a run, and set `pause_s`.

        The cheaper of the last two runs counts. One dear run may just have met a garbage
        collection, and must not put off the next for minutes.
        """
        self.pause_s = min(min(self._cost_s, cpu_s) / self._share, self._longest_s)
        self._cost_s = cpu_s
