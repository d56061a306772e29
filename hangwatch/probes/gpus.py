"""The GPU probe: finds the GPU that each rank uses, and reports its state."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hangwatch.agent import frameworks
from hangwatch.agent.task_gpus import bound_task, request_pipe
from hangwatch.model import Evidence, Gpu, GpuReading, Unavailable
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.nvml import GpuPoller
from hangwatch.probes.task_gpus import TaskGpus

_FRESH_READING_S = 0.5  # how long NVML has for a reading, counted from `prepare`
_LOCAL_RANKS = (*frameworks.local_rank_variables(), "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_ALLOTMENTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "NVIDIA_VISIBLE_DEVICES")


class GpuProbe(Probe):
    """Returns a `GpuReading` for each rank that can see a GPU."""

    name = "gpu"

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._poller = GpuPoller()
        self._asked_at: float | None = None
        self._own_view = _view(os.environ)
        self.run_dir: Path | None = None  # where the readers of other Slurm tasks report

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
        allowed_s = min(_FRESH_READING_S, timeout_s)
        readers = {t.rank: reader for t in users if (reader := self._reader(t.environment))}
        asked_at = {rank: reader.refresh() for rank, reader in readers.items()}
        own, own_problem = self._poller.read(self._asked_at or self._poller.refresh(), allowed_s)
        evidence: list[Evidence] = []
        unread: dict[str, list[int]] = {}
        for rank, _, environment, uuid, *_ in users:
            gpu, problem = self._among_own(own, uuid, environment), own_problem
            if gpu is None and rank in readers:
                theirs, problem = readers[rank].read(asked_at[rank], allowed_s)
                gpu = find(theirs, uuid, environment)
            if gpu is not None:
                evidence.append(GpuReading(rank, gpu))
            if gpu is None or problem is not None:
                unread.setdefault(problem or "the rank's GPU was not found", []).append(rank)
        return evidence + [
            Unavailable(self.name, self.host, why, tuple(ranks)) for why, ranks in unread.items()
        ]

    def latest(self, uuid: str | None, environment: Mapping[str, str]) -> Gpu | None:
        """Return the last reading of a rank's GPU, for its heartbeat. This never blocks."""
        gpu = self._among_own(self._poller.latest, uuid, environment)
        if gpu is None and (reader := self._reader(environment)):
            return find(reader.latest, uuid, environment)
        return gpu

    def _reader(self, environment: Mapping[str, str]) -> TaskGpus | None:
        task = bound_task(environment)
        if task is None or self.run_dir is None:
            return None
        return TaskGpus(Path(request_pipe(str(self.run_dir), task)))

    def _among_own(
        self, gpus: list[Gpu], uuid: str | None, environment: Mapping[str, str]
    ) -> Gpu | None:
        """Find a rank's GPU among those that this process sees.

        The numbers in the rank's environment count only if it sees the same GPUs. A shell outside
        the job, as with `attach`, is taken to do so if it sees as many as the rank's step has.
        """
        view = _view(environment)
        as_many = view.task is None and len(view.allotted.split(",")) == len(gpus)
        alike = view == self._own_view or (as_many and not self._own_view.allotted)
        named = uuid is not None or environment.get("CUDA_VISIBLE_DEVICES", "").startswith("GPU-")
        return find(gpus, uuid, environment) if alike or named or not view.allotted else None


class _View(NamedTuple):
    """Which GPUs a cgroup or a container shows to a process. It numbers these from 0."""

    allotted: str  # a list with commas; empty if nothing says that any are hidden
    task: str | None  # set if other tasks of its Slurm step have other GPUs


def _view(environment: Mapping[str, str]) -> _View:
    lists = (environment.get(name, "") for name in _ALLOTMENTS)
    allotted = next((listed for listed in lists if listed not in ("", "all", "void")), "")
    return _View(allotted, bound_task(environment))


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
