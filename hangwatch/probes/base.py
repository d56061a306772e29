"""The interface of a probe, which collects one kind of evidence on a node.

To add a probe, subclass `Probe` and add the class to `runner.PROBES`. The relay and `attach` then
both run it, and its evidence reaches the snapshot. `gpus.py` is an example.
"""

import time
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from hangwatch.model import Evidence, Unavailable


class ProbeTarget(NamedTuple):
    """A rank on this node that evidence is wanted about. Its process may have died."""

    rank: int
    pid: int
    environment: Mapping[str, str]  # as it was when the process started
    gpu_uuid: str | None = None  # None unless the rank has said which GPU it uses
    quiet_s: float = 0.0  # the time since it last made progress or a call


class Probe:
    """Collects one kind of evidence.

    The methods run one at a time, in a thread that belongs to this probe. They may therefore block
    or raise, which costs only this probe's evidence. The constructor must do neither.
    """

    name: ClassVar[str]  # the tag of the evidence that it collects
    interval_s: ClassVar[float | None] = None  # between the calls of `poll`; None for no calls

    def __init__(self, host: str) -> None:
        self.host = host
        self.ahead: tuple[float, Sequence[Evidence]] = (0.0, ())  # Any thread may read it.

    def send_ahead(self, found: Sequence[Evidence]) -> None:
        """Have this sent unasked, in place of the last, for when the node cannot be asked."""
        self.ahead = (time.monotonic(), found)

    def start(self) -> None:
        """Take a baseline, if the probe needs one. This runs once, when watching begins."""

    def poll(self, targets: Sequence[ProbeTarget]) -> None:
        """Take a cheap reading, so that a change can be dated. `targets` are the living ranks.

        This runs right after `start`, and then every `interval_s`, or less often if it is costly.
        """

    def prepare(self) -> None:
        """Begin any slow reading. `collect` follows when the ranks' stacks have been taken."""

    def collect(
        self, targets: Sequence[ProbeTarget], timeout_s: float
    ) -> list[Evidence] | Unavailable:
        """Return the evidence about these ranks and their node, within `timeout_s`.

        An empty list means that there is nothing to report, so a reading that failed must be
        returned as `Unavailable`: alone, or in the list if only a part is missing.
        """
        raise NotImplementedError
