"""What `hangwatch status` and `hangwatch dump` do."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec
from rich.console import Console
from rich.live import Live
from rich.text import Text

from hangwatch.agent.discovery import node_name
from hangwatch.client import finding
from hangwatch.model.record import Record
from hangwatch.model.status import Status
from hangwatch.report import board, text
from hangwatch.runtime.errors import HangwatchError
from hangwatch.transport import wire

_REFRESH_S = 1.0
_SHARED_PATIENCE_S, _AT_ONCE = 2.0, 32
_ENDED = "the job has ended; `hangwatch report` shows what it left"


@contextlib.contextmanager
def _jobs(given: str | None) -> Iterator[list[finding.Job]]:
    jobs = finding.find(given)
    try:
        yield jobs
    finally:
        for job in jobs:
            job.close()


def _statuses(jobs: list[finding.Job]) -> list[Status]:
    """Of several jobs, one that does not answer must not hide the others."""
    at = wire.Query("status")

    def try_one(job: finding.Job) -> Status | None:
        try:
            sight = job.look(at) if len(jobs) == 1 else job.look(at, _SHARED_PATIENCE_S)
        except HangwatchError as error:
            if len(jobs) == 1:
                raise
            return Status(job=job.name, host=node_name(), state="unknown", notes=[str(error)])
        return sight.status if sight else None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = pool.map(try_one, jobs) if len(jobs) > 1 else map(try_one, jobs)
        return [status for status in found if status is not None]


def _console() -> Console:
    # Without this, bold would stay.
    return Console(color_system=None if os.environ.get("NO_COLOR") else "auto", highlight=False)


def _print(statuses: list[Status], as_json: bool) -> None:
    if as_json:
        print(msgspec.json.encode({"format": 1, "jobs": statuses}).decode(), flush=True)
    else:
        _console().print(board.render(statuses), soft_wrap=True)


def status(given: str | None, as_json: bool) -> None:
    with _jobs(given) as jobs:
        if not (statuses := _statuses(jobs)):
            raise HangwatchError(_ENDED)
        _print(statuses, as_json)


def watch(given: str | None, as_json: bool) -> None:
    """Until the jobs end, or Ctrl-C. Where no terminal can be redrawn, each status is added."""
    with _jobs(given) as jobs, contextlib.suppress(KeyboardInterrupt):
        if as_json or not _console().is_interactive:
            for statuses in _each_second(jobs):
                _print(statuses, as_json)
                print(end="" if as_json else "\n")
        else:
            _redraw(_each_second(jobs))
        print(f"hangwatch: {_ENDED}", file=sys.stderr)


def _each_second(jobs: list[finding.Job]) -> Iterator[list[Status]]:
    while statuses := _statuses(jobs):
        yield statuses
        time.sleep(_REFRESH_S)


def _redraw(stream: Iterator[list[Status]]) -> None:
    console, last = _console(), None
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for last in stream:
                lines = board.render(last).split(allow_blank=True)[: max(1, console.height - 2)]
                footer = Text(f"{time.strftime('%H:%M:%S')}  Ctrl-C leaves; the job goes on", "dim")
                page = Text("\n", no_wrap=True, overflow="ellipsis").join([*lines, Text(), footer])
                live.update(page, refresh=True)
    finally:
        if last is not None:  # It stays in the terminal.
            _print(last, as_json=False)


def _look_once(given: str | None, at: wire.Query) -> tuple[str, wire.Reply]:
    with _jobs(given) as jobs:
        if len(jobs) > 1:
            names = finding.listed([job.name for job in jobs])
            raise HangwatchError(f"several jobs run here; give one: {names}")
        if (sight := jobs[0].look(at)) is None:
            raise HangwatchError(_ENDED)
        return jobs[0].name, sight


def dump(given: str | None, native: bool) -> str:
    name, sight = _look_once(given, wire.Query("native stacks" if native else "stacks"))
    if not sight.dumps:
        raise HangwatchError(f"no rank of job {name} runs just now; ask again")
    return "\n".join(text.render_dump(name, one) for one in sight.dumps)


def record(folder: str) -> Record | None:
    """The latest of a job that runs."""
    try:
        return _look_once(folder, wire.Query("record"))[1].record
    except HangwatchError:
        return None
