"""Prints the answers for `hangwatch status` and `hangwatch dump`."""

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
_SHARED_TIMEOUT_S, _AT_ONCE = 2.0, 32
_ENDED = "the job has ended; `hangwatch report` shows what it left"


@contextlib.contextmanager
def _jobs(given: str | None) -> Iterator[list[finding.RunningJob]]:
    jobs = finding.find(given)
    try:
        yield jobs
    finally:
        for job in jobs:
            job.close()


def _statuses(jobs: list[finding.RunningJob]) -> list[Status]:
    """Ask all jobs at once, so that one that does not answer cannot hide the others."""
    query = wire.Query("status")

    def try_one(job: finding.RunningJob) -> Status | None:
        try:
            reply = job.ask(query) if len(jobs) == 1 else job.ask(query, _SHARED_TIMEOUT_S)
        except HangwatchError as error:
            if len(jobs) == 1:
                raise
            return Status(job=job.name, host=node_name(), state="unknown", notes=[str(error)])
        return reply.status if reply else None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = pool.map(try_one, jobs) if len(jobs) > 1 else map(try_one, jobs)
        return [status for status in found if status is not None]


def _console() -> Console:
    # Under NO_COLOR, rich by itself drops colours but keeps bold text.
    return Console(color_system=None if os.environ.get("NO_COLOR") else "auto", highlight=False)


def _print(statuses: list[Status], as_json: bool) -> None:
    if as_json:
        print(msgspec.json.encode({"format": 1, "jobs": statuses}).decode(), flush=True)
    else:
        _console().print(board.render(statuses), soft_wrap=True)


def status(given: str | None, as_json: bool) -> None:
    """Print the status of the given job, or of all that are found."""
    with _jobs(given) as jobs:
        if not (statuses := _statuses(jobs)):
            raise HangwatchError(_ENDED)
        _print(statuses, as_json)


def watch(given: str | None, as_json: bool) -> None:
    """Show the status every second, until the jobs end or the user presses Ctrl-C.

    A terminal is redrawn in place. Other output gets one status after another.
    """
    with _jobs(given) as jobs, contextlib.suppress(KeyboardInterrupt):
        if as_json or not _console().is_interactive:
            for statuses in _each_second(jobs):
                _print(statuses, as_json)
                print(end="" if as_json else "\n")
        else:
            _redraw(_each_second(jobs))
        print(f"hangwatch: {_ENDED}", file=sys.stderr)


def _each_second(jobs: list[finding.RunningJob]) -> Iterator[list[Status]]:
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
        if last is not None:  # Leave the last status on the screen.
            _print(last, as_json=False)


def _ask_once(given: str | None, query: wire.Query) -> tuple[str, wire.Reply]:
    with _jobs(given) as jobs:
        if len(jobs) > 1:
            names = finding.short_list([job.name for job in jobs])
            raise HangwatchError(f"several jobs run here; give one: {names}")
        if (reply := jobs[0].ask(query)) is None:
            raise HangwatchError(_ENDED)
        return jobs[0].name, reply


def dump(given: str | None, native: bool) -> str:
    """Return the merged stacks of the job's ranks as text."""
    name, reply = _ask_once(given, wire.Query("native stacks" if native else "stacks"))
    if not reply.dumps:
        raise HangwatchError(f"no rank of job {name} runs just now; ask again")
    return "\n".join(text.render_dump(name, one) for one in reply.dumps)


def record(folder: str) -> Record | None:
    """Return the current record of the job that writes to `folder`, or None if none answers."""
    try:
        return _ask_once(folder, wire.Query("record"))[1].record
    except HangwatchError:
        return None
