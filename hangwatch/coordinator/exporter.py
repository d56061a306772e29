"""Serves the Prometheus metrics, for as long as this coordinator is the one that watches ranks."""

import threading
from collections.abc import Callable

from hangwatch.coordinator.core.job import Job
from hangwatch.model.status import Status
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import link, wire

_RETRY_S = 1.0
_PORT_WAIT_S = 5.0  # Another wrapper of this job, or its last run, may be about to free the port.
_QUERY_TIMEOUT_S = 5.0


class MetricsExporter:
    """Starts and stops the HTTP server. A scrape asks for the status as any command does."""

    def __init__(self, job: Job, run_dir: RunDir, say: Callable[[str], None]) -> None:
        self._job, self._run_dir, self._say = job, run_dir, say
        self._stop: Callable[[], None] | None = None
        self._tried_at = -_RETRY_S
        self._failing_since: float | None = None
        self._complained = False

    def tick(self, now: float) -> None:
        address, home = self._job.settings.metrics, self._job.nodes.home
        if address is None or home is None or self._job.is_killing:
            return
        if home.heartbeat.reports_to_head:
            if self._stop is not None:
                threading.Thread(target=self._stop, daemon=True).start()
            self._stop = self._failing_since = None
        elif self._stop is None and now - self._tried_at >= _RETRY_S:
            self._tried_at = now
            self._start(*address, now)

    def _start(self, host: str, port: int, now: float) -> None:
        from hangwatch.report import metrics

        try:
            self._stop = metrics.serve(host, port, self._read_status)
        except (OSError, UnicodeError) as error:
            self._failing_since = self._failing_since or now
            if now - self._failing_since >= _PORT_WAIT_S and not self._complained:
                self._complained = True
                address = link.endpoint(host, port).removeprefix("tcp://")
                cause = getattr(error, "strerror", None) or error
                self._say(f"no metrics on {address}: {cause}; give --metrics another")

    def _read_status(self) -> Status | None:
        reply = link.query(self._run_dir, wire.Query("status"), _QUERY_TIMEOUT_S)
        return reply.status if reply else None
