"""The probe of RDMA ports: follows each port during the job, and finds out which ranks use it."""

import os
import time
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from hangwatch.model import Evidence, Unavailable
from hangwatch.model.ports import PortReading, PortTrouble
from hangwatch.probes import procfs, rdma_files
from hangwatch.probes.base import Probe, ProbeTarget
from hangwatch.probes.rises import Rise, RiseLog, Tolerance

# These two are counted here, since the kernel's own counters stick at their ceiling.
_WENT_DOWN, _SLOWED = "went down", "slowed"
# What a rise of each counter means. The tolerances of the link's own are NVSentinel's defaults.
_MEANINGS: dict[str, tuple[PortTrouble, Tolerance]] = {
    _WENT_DOWN: ("flapped", Tolerance()),
    _SLOWED: ("slower", Tolerance()),
    "link_downed": ("flapped", Tolerance()),
    "carrier_changes": ("flapped", Tolerance()),
    "no_completion_cmds": ("errors", Tolerance()),
    "local_link_integrity_errors": ("errors", Tolerance()),
    "excessive_buffer_overrun_errors": ("errors", Tolerance()),
    "symbol_error": ("errors", Tolerance(120, 3600)),
    "link_error_recovery": ("errors", Tolerance(5, 60)),
    "port_rcv_errors": ("errors", Tolerance(100, 10)),
    "port_xmit_discards": ("retries", Tolerance(1000, 10)),
    "rx_drops": ("retries", Tolerance(1000, 10)),
    "roce_slow_restart": ("retries", Tolerance(100, 10)),
}
_A_RETRY: tuple[PortTrouble, Tolerance] = ("retries", Tolerance(5, 60))  # any other counter
_TRAFFIC_BYTES = 2**16  # between two readings. The fabric's own management moves less.
_THOROUGH_EVERY = 4  # polls
_NOT_FAULTS = ("retries", "idle")  # A fault anywhere else causes these too.
_IDLE_S = 15.0
_RECENT_S = 60.0  # Retries that ended this long before the ranks stopped are not worth a line.


class PortHistory:
    """What has happened to one port since it was first seen to be active."""

    def __init__(self, port: rdma_files.Port) -> None:
        self.port = port
        self.latest = rdma_files.PortSample(None)
        self.moved_at: float | None = None
        self.is_metered = False  # Its traffic could be read.
        self._was_active: bool | None = None  # None until it first is
        self._best_gbps = 0.0
        self._counts = {_WENT_DOWN: 0, _SLOWED: 0}
        self._log: RiseLog[str] = RiseLog(lambda name: _MEANINGS.get(name, _A_RETRY)[1])
        self.update()

    def update(self, thorough: bool = True) -> None:
        before, sample = self.latest, self.port.read(thorough)
        self.latest = sample
        if before.moved_bytes is not None and sample.moved_bytes is not None:
            self.is_metered = True
            if sample.moved_bytes - before.moved_bytes >= _TRAFFIC_BYTES:
                self.moved_at = time.monotonic()
        if self._was_active is None and not sample.active:
            return  # It may have no cable.
        if sample.state is not None:
            self._counts[_WENT_DOWN] += bool(self._was_active) and not sample.active
            self._was_active = sample.active
        if sample.active and sample.rate_gbps:
            self._best_gbps = max(self._best_gbps, sample.rate_gbps)
            self._counts[_SLOWED] = int(sample.rate_gbps < self._best_gbps)
        self._log.update({**sample.counters, **self._counts})

    @property
    def unread(self) -> str | None:
        """What a thorough update could not read of the port, if that could hide a fault."""
        if self.latest.state is None:
            return "a state"
        return "counters" if self.latest.active and not self.latest.counters else None

    def troubles(self, host: str, quiet_s: float = 0.0) -> Iterator[PortReading]:
        """Yield what is abnormal, given how long the ranks have been quiet."""
        sample = self.latest
        idle_s = None if self.moved_at is None else time.monotonic() - self.moved_at
        reading = partial(
            PortReading, host=host, port=self.port.name, state=sample.state, idle_s=idle_s
        )
        grouped: dict[PortTrouble, dict[str, Rise]] = {}
        for name, rise in self._log.abnormal().items():
            grouped.setdefault(_MEANINGS.get(name, _A_RETRY)[0], {})[name] = rise
        rate = sample.rate_gbps if sample.active else None
        rates = (self._best_gbps, rate) if rate and rate < self._best_gbps else None
        for trouble, rises in grouped.items():
            age_s = min(rise.age_s for rise in rises.values())
            # Of two counters, one may have risen long before the other.
            firsts = (one.first_age_s for one in rises.values() if one.age_s < age_s + _RECENT_S)
            outdated = trouble == "retries" and age_s > quiet_s + _RECENT_S
            if not outdated and (rates or trouble != "slower"):
                yield reading(
                    trouble="down" if trouble == "flapped" and not self._was_active else trouble,
                    rates_gbps=rates,
                    rises={name: one.by for name, one in rises.items() if name not in self._counts},
                    age_s=age_s,
                    first_age_s=max(firsts),
                )
        if sample.active and idle_s is not None and min(idle_s, quiet_s) >= _IDLE_S:
            yield reading(trouble="idle", age_s=idle_s)


class PortProbe(Probe):
    """Returns a `PortReading` for each trouble of a port, and nothing about a healthy one."""

    name = "ports"
    interval_s = 5.0

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self.histories: list[PortHistory] = []
        # By pid, the names of the adapters' files that a rank had open when it was last looked at.
        # They are kept, since a rank that a failed port has killed no longer has any.
        self._opened: dict[int, set[str]] = {}
        self._polls = 0
        self._faults: list[object] = []  # as they were last sent ahead

    def start(self) -> None:
        self.histories = [PortHistory(port) for port in rdma_files.find_ports()]

    def poll(self, targets: Sequence[ProbeTarget]) -> None:
        self._polls += 1
        for index, history in enumerate(self.histories):
            history.update(thorough=(self._polls + index) % _THOROUGH_EVERY == 0)
        # A rank may have thousands of files open, so only one is looked at in each poll.
        unknown = [target for target in targets if not self._opened.get(target.pid)]
        if unknown and any(history.moved_at for history in self.histories):
            self._look_at(unknown[self._polls % len(unknown)].pid)
        failed = [
            replace(one, ranks=self._users(targets, history))
            for history in self.histories
            for one in history.troubles(self.host)
            if one.trouble not in _NOT_FAULTS
        ]
        if (faults := [(one.port, one.trouble, one.rises) for one in failed]) != self._faults:
            self._faults = list(faults)
            self.send_ahead(failed)

    def collect(self, targets: Sequence[ProbeTarget], timeout_s: float) -> list[Evidence]:
        for history in self.histories:
            history.update()
        quiet_s = max((target.quiet_s for target in targets), default=0.0)
        found = [(one, list(one.troubles(self.host, quiet_s))) for one in self.histories]
        if any(troubles or history.unread for history, troubles in found):
            for target in targets:
                self._look_at(target.pid)
        evidence: list[Evidence] = []
        unread: set[str] = set()
        for history, troubles in found:
            users = self._users(targets, history) if troubles else ()
            evidence += (
                replace(one, ranks=users)
                for one in troubles
                if users or one.trouble not in _NOT_FAULTS
            )
            if history.unread:
                unread.add(history.unread)
        if unread:
            why = f"a port has {' or '.join(sorted(unread))} that cannot be read"
            evidence.append(Unavailable(self.name, self.host, why))
        return evidence

    def _look_at(self, pid: int) -> None:
        if not self._opened.get(pid) and (files := procfs.open_files(pid)):
            names = map(os.path.basename, files.values())
            self._opened[pid] = {name for name in names if name.startswith("uverbs")}

    def _users(self, targets: Sequence[ProbeTarget], history: PortHistory) -> tuple[int, ...]:
        return tuple(target.rank for target in targets if self._uses(target, history))

    def _uses(self, target: ProbeTarget, history: PortHistory) -> bool:
        """Return whether the port has carried traffic, and the rank has opened its adapter.

        Neither is enough alone: the counters cover all jobs, and NCCL opens adapters that it then
        leaves idle. If only one of the two is known, that one decides.
        """
        if rdma_files.chosen_by_nccl(history.port, target.environment) is False:
            return False
        files, opened = history.port.device_files, self._opened.get(target.pid)
        if opened is None and self._opened:  # It died unseen, and its fellows speak for it.
            opened = set().union(*self._opened.values())
        if not files or opened is None:
            return history.moved_at is not None
        return bool(files & opened) and (history.moved_at is not None or not history.is_metered)
