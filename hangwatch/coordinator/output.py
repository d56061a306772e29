"""Writes reports and lines from a thread, so that a full pipe or a dead mount delays no action."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import msgspec

from hangwatch.coordinator.notify import Notifier
from hangwatch.model import Incident, Snapshot
from hangwatch.model.plan import JobPlan
from hangwatch.model.record import Record
from hangwatch.model.status import Notice
from hangwatch.report import files, standing, text
from hangwatch.runtime import stderr, words

_WHOLE_PAGE = 2**14  # Of more ranks, it would take seconds to draw them all.


@dataclass
class Filing:
    """Where an incident lies, once it has been written."""

    number: int | None = None
    folder: Path | None = None
    incident: Incident | None = None
    snapshot: Snapshot | None = None  # the last, for its page
    over: bool = False  # its world has ended

    @property
    def path(self) -> str | None:
        return self.whole_path and words.near(self.whole_path)

    @property
    def whole_path(self) -> str | None:
        return str(self.folder / f"incident-{self.number:04}.txt") if self.folder else None


class Output:
    def __init__(
        self, plan: JobPlan, echo: Callable[[str], None], record: Callable[[], Record]
    ) -> None:
        """`echo` passes a line on to the nodes that have a log of their own."""
        self.echo = echo
        self._record = record
        self._wanted = plan.settings.out is not None  # Otherwise a healthy job leaves nothing.
        self._folder = Path(plan.out)
        self._node = plan.node
        self._filings: list[Filing] = []
        job_id = plan.scheduler.job_id
        job = f"job {job_id} on {plan.node}" if job_id else f"on {plan.node}"
        self._notifier = Notifier(plan.settings, job, self.say)
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                self._tasks.get()()
            except OSError:
                continue
            except Exception as error:  # The next report may be the one that matters.
                _write(f"hangwatch: a report could not be made: {words.plain(repr(error))}\n")

    @property
    def notices(self) -> list[Notice]:
        return [_notice(filing, filing.incident) for filing in self._filings if filing.incident]

    def note_end(self, worlds: Collection[int]) -> None:
        for filing in self._filings:
            filing.over |= filing.incident is not None and filing.incident.world in worlds

    def write(self, lines: str) -> None:
        self._tasks.put(lambda: _write(lines))

    def say(self, line: str) -> None:
        self._tasks.put(lambda: _write(f"hangwatch: {words.plain(line)}\n"))

    def file(
        self, filing: Filing, incident: Incident, snapshot: Snapshot | None, show: bool
    ) -> None:
        self._filings += [] if filing.incident else [filing]
        filing.incident = incident
        self._tasks.put(lambda: self._save(filing, incident, snapshot))
        if show:
            self._tasks.put(lambda: self._notifier.send(incident, filing.path))
            self._tasks.put(lambda: _show(incident, filing))
            headline = text.headline(incident).removeprefix("hangwatch: ")
            self.echo(
                f"{headline} (the report is on {self._node}, in {words.near(str(self._folder))})"
            )
        record = self._record()
        self._tasks.put(lambda: self._save_page(filing, incident, snapshot, record))
        self.file_record(record)

    def file_record(self, record: Record) -> None:
        def save() -> None:
            record.incidents = [f.number for f in self._filings if f.number is not None]
            self._folder.mkdir(parents=True, exist_ok=True)
            files.write(self._folder / files.RECORD, msgspec.json.encode(record))

        if self._wanted or self._filings:
            self._tasks.put(save)

    def file_standing(self, snapshot: Snapshot) -> None:
        def save() -> None:
            path = None
            with contextlib.suppress(OSError):
                path = words.near(str(files.save_standing(self._folder, snapshot)))
            _write("\n" + standing.render(snapshot, path))

        self._tasks.put(save)

    def _save(self, filing: Filing, incident: Incident, snapshot: Snapshot | None) -> None:
        folder = filing.folder or self._folder
        try:
            filing.number = files.save(folder, filing.number, incident, snapshot)
        except OSError as error:
            _write(f"hangwatch: cannot write to {words.plain(str(folder))}: {error.strerror}\n")
            folder = self._folder = Path(tempfile.mkdtemp(prefix="hangwatch-logs-"))
            filing.number = files.save(folder, None, incident, snapshot)
        filing.folder = folder

    def _save_page(
        self, filing: Filing, incident: Incident, snapshot: Snapshot | None, record: Record
    ) -> None:
        if snapshot is not None:
            filing.snapshot = snapshot if snapshot.size <= _WHOLE_PAGE else files.trimmed(snapshot)
        if filing.whole_path is not None and incident is filing.incident:  # and no later one
            path = Path(filing.whole_path).with_suffix(".html")
            files.save_page(path, incident, filing.snapshot, record)

    def flush(self, limit_s: float) -> None:
        done = threading.Event()
        self._tasks.put(done.set)
        done.wait(limit_s)

    def close(self, limit_s: float) -> None:
        self.flush(limit_s)
        self._notifier.linger()
        self.flush(0.1)


def _notice(filing: Filing, incident: Incident) -> Notice:
    hangs, over = not (incident.crashed or incident.advisory), incident.resolved or filing.over
    return Notice(
        incident.kind, incident.headline, hangs, incident.resolved, filing.whole_path, not over
    )


def _show(incident: Incident, filing: Filing) -> None:
    # On a line of its own: a progress bar may have left the cursor at its end.
    _write("\n" + text.coloured(text.render(incident, filing.path), os.isatty(2)) + "\n")


def _write(lines: str) -> None:
    # Not for ever: the files of an incident wait in line behind it.
    stderr.write(lines.encode(errors="backslashreplace"), timeout_s=3.0)
