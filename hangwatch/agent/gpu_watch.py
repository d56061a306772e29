"""Gathers the parts of the agent that follow a rank's GPU.

The hooks for torch import this module, so a process without torch never pays for loading it.
"""

from __future__ import annotations

from . import flight, instructions, layout
from .queue_watch import QueueWatch
from .safety import module_attribute
from .stands import SYNCHRONISING, StandWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from .rank import RankAgent


class GpuWatch:
    """Tells the sampler whether a rank waits for its GPU, and how far its NCCL calls have come."""

    def __init__(self, rank: RankAgent) -> None:
        self._counters = rank.tracker.counters
        self._endpoint = rank.endpoint
        self._stands = StandWatch(rank.endpoint.main_thread)
        self.queues = QueueWatch(rank.journal)
        rank.endpoint.read_queues = self.queues.answer

    @property
    def in_use(self) -> bool:
        """Whether the rank has an NCCL group or has initialised CUDA."""
        return bool(flight.nccl_groups or module_attribute("torch.cuda", "_initialized"))

    def stand(self, frames: dict[int, FrameType]) -> dict[str, object] | None:
        """Return a `StandRecord` if the main thread has been in one call since the last sample."""
        if self._endpoint.main_thread != self._stands.main_thread:
            return (
                None  # Ray runs the work in another thread, and only Python's first can be asked.
            )
        return self._stands.sample(frames, self._counters[layout.PROGRESS])

    def flags(self, acting: FrameType) -> set[str]:
        """Return the sample's flags, given the innermost frame of the main thread's work."""
        return {SYNCHRONISING} if instructions.synchronises(acting) else set()
