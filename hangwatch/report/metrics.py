"""Serves a job's status as Prometheus metrics. The number of series does not grow with the job."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from hangwatch.agent.layout import PHASES
from hangwatch.model import Kind
from hangwatch.model.status import RankWord, Status


def serve(host: str, port: int, read: Callable[[], Status | None]) -> Callable[[], None]:
    """Start the HTTP server, and return a function that stops it.

    `read` is called for each scrape, from the server's thread.
    """
    registry = CollectorRegistry()
    registry.register(_Collector(read))
    server, _ = start_http_server(port, host, registry)
    # A scraper that hangs up must not put a traceback into the job's log.
    server.handle_error = lambda request, client_address: None  # type: ignore[method-assign]

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop


class _Collector(Collector):
    def __init__(self, read: Callable[[], Status | None]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        status = self._read()
        yield GaugeMetricFamily("hangwatch_up", "Whether the coordinator answers.", bool(status))
        if status is not None:
            yield from _job_metrics(status)


def _labelled(name: str, text: str, label: str, values: dict[str, int]) -> Metric:
    """Return a metric with one series for each value of a label."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(name, text, labels=[label])
    for value, count in values.items():
        family.add_metric([value], count)
    return family


def _job_metrics(status: Status) -> Iterator[Metric]:
    info = GaugeMetricFamily("hangwatch_job_info", "Slurm's id, or a pid.", labels=["id", "host"])
    info.add_metric([status.job, status.host], 1)
    yield info
    yield GaugeMetricFamily("hangwatch_hung", "Whether a hang is open.", status.state == "hung")
    kinds = dict.fromkeys(get_args(Kind), 0)
    found = Counter(notice.kind for notice in status.incidents)
    still_open = Counter(notice.kind for notice in status.incidents if notice.open)
    yield _labelled("hangwatch_incidents_total", "Incidents so far.", "kind", kinds | found)
    yield _labelled(
        "hangwatch_incidents_open",
        "Those of running ranks, not resolved.",
        "kind",
        kinds | still_open,
    )
    states, phases = dict.fromkeys(get_args(RankWord), 0), dict.fromkeys(PHASES, 0)
    for row in (row for world in status.worlds for row in world.rows):
        states[row.state] += len(row.ranks)
        if row.phase in phases:
            phases[row.phase] += len(row.ranks)
    yield _labelled("hangwatch_ranks", "Ranks by their state.", "state", states)
    yield _labelled("hangwatch_phase_ranks", "Ranks by their phase.", "phase", phases)
    for world in status.worlds[:1]:
        readings = (
            ("step", "The furthest rank's step.", world.step),
            ("stall_age_seconds", "Since the last progress of any rank.", world.stall_s),
            ("step_seconds", "A typical recent step.", world.step_s),
            ("step_data_seconds", "Its wait for data.", world.data_s),
        )
        for name, text, value in readings:
            if value is not None:  # An unknown value is left out, since 0 would be a reading.
                yield GaugeMetricFamily(f"hangwatch_{name}", text, value)
