"""The GPU probe: finds the GPU that each rank uses, and reports its state."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hangwatch.agent import frameworks
from hangwatch.model import Evidence, Gpu, GpuReading, Unavailable
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.nvml import GpuPoller

_FRESH_READING_S = 0.5  # how long NVML has for a reading, counted from `prepare`
_LOCAL_RANKS = (*frameworks.local_rank_variables(), "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


class GpuProbe(Probe):
    """Returns a `GpuReading` for each rank that can see a GPU."""

    name = "gpu"

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._poller = GpuPoller()
        self._asked_at: float | None = None

    def start(self) -> None:
        """Start polling, because NVML reports only the errors that come after that."""
        self._poller.start()

    def prepare(self) -> None:
        self._asked_at = self._poller.refresh()

    def collect(self, targets: Sequence[ProbeTarget], timeout_s: float) -> list[Evidence]:
        """A rank gets both a reading and `Unavailable` if NVML saw a fault and then hung."""
        users = [t for t in targets if t.environment.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")]
        if not users:
            return []
        asked_at = self._asked_at or self._poller.refresh()
        allowed_s = min(_FRESH_READING_S, time.monotonic() + timeout_s - asked_at)
        gpus, problem = self._poller.read(asked_at, allowed_s)
        evidence: list[Evidence] = []
        unread = []
        for target in users:
            if gpu := find(gpus, target.gpu_uuid, target.environment):
                evidence.append(GpuReading(target.rank, gpu))
            if gpu is None or problem is not None:
                unread.append(target.rank)
        if unread:
            why = problem or "the rank's GPU was not found"
            evidence.append(Unavailable(self.name, self.host, why, tuple(unread)))
        return evidence

    def latest(self, uuid: str | None, environment: Mapping[str, str]) -> Gpu | None:
        """Return the last reading of a rank's GPU, for its heartbeat. This never blocks."""
        return find(self._poller.latest, uuid, environment)


def find(gpus: list[Gpu], uuid: str | None, environment: Mapping[str, str]) -> Gpu | None:
    """Return the GPU that a rank uses: by its UUID, or else as a guess from its environment.

    NVML's list of processes is no help, because pids differ inside a container.
    """
    if uuid is not None:
        wanted = "GPU-" + uuid.removeprefix("GPU-")
        return next((gpu for gpu in gpus if gpu.uuid == wanted), None)
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    visible = listed.split(",") if listed else [str(place) for place in range(len(gpus))]
    local = next((environment[name] for name in _LOCAL_RANKS if name in environment), "0")
    index = int(local) if local.isdecimal() and len(visible) > 1 else 0
    name = visible[index].strip() if index < len(visible) else ""
    for place, gpu in enumerate(gpus):  # CUDA's numbers count only the GPUs within reach.
        by_uuid = name.startswith("GPU-") and gpu.uuid.startswith(name)
        if by_uuid or name == str(place):
            return replace(gpu, guessed=not (len(visible) == 1 and (by_uuid or len(gpus) == 1)))
    return None
