"""Turns the core's verdicts into incidents: their files, their text on stderr, notifications."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hangwatch.coordinator.core.effects import AddNote, SaveIncident
from hangwatch.coordinator.notify import Notifier
from hangwatch.coordinator.output import OutputThread, write_now
from hangwatch.model import Incident, Snapshot
from hangwatch.model.plan import JobPlan
from hangwatch.model.record import Record
from hangwatch.report import files, loading, notices, positions, render, text
from hangwatch.report.sharing import GroupAccess
from hangwatch.runtime import words
from hangwatch.runtime.clock import timestamp
from hangwatch.schedulers import kubernetes

log = logging.getLogger(__name__)

_WHOLE_PAGE_RANKS = 2**14  # Drawing more ranks than this would take seconds.
_FOLDER_WAIT_S = 3.0  # A folder that takes longer may lie on the mount that hangs the job.
_NO_REASON_TO_END = ("slowdown", "straggler")


@dataclass
class StoredIncident:
    """The latest form of an incident, and where it is once it has been written."""

    incident: Incident
    number: int | None = None
    folder: Path | None = None
    snapshot: Snapshot | None = None  # kept for redrawing the page
    copy: "StoredIncident | None" = None  # in a temporary folder, if its own was slow to answer

    @property
    def path(self) -> str | None:
        """The absolute path of its text file."""
        if self.folder is None:
            return self.copy.path if self.copy else None
        return str(self.folder / f"incident-{self.number:04}.txt")

    @property
    def short_path(self) -> str | None:
        return self.path and words.near(self.path)


class IncidentStore:
    """Keeps the job's folder up to date.

    The folder has a thread of its own, `writer`, so that the verdict is shown even if it hangs.
    """

    def __init__(
        self,
        plan: JobPlan,
        output: OutputThread,
        echo: Callable[[str], None],
        record: Callable[[], Record],
        tell_pods: Callable[[str], None],
    ) -> None:
        """`echo` passes a line to the nodes with their own log. `record` reads the job's record.

        `tell_pods` passes the termination message to the other nodes.
        """
        self.stored: dict[int, StoredIncident] = {}  # by the core's id
        self._plan, self._output, self._echo, self._record = plan, output, echo, record
        self._folder = Path(plan.out)
        self.writer = OutputThread()
        self.started = timestamp()
        self._access = GroupAccess(plan.settings.report_group, output.say)
        self._tell_pods = tell_pods
        self._standing = self._termination_message = ""
        job_id = plan.scheduler.job_id
        job = f"job {job_id} on {plan.node}" if job_id else f"on {plan.node}"
        self.notifier = Notifier(plan.settings, job, output.say)

    def save(self, effect: SaveIncident) -> None:
        stored = self.stored.get(effect.incident)
        incident = replace(
            incident_of(effect),
            time=stored.incident.time if stored else timestamp(),
            notes=stored.incident.notes if stored else [],
        )
        stored = self.stored.setdefault(effect.incident, StoredIncident(incident))
        self._write(stored, incident, effect.snapshot, effect.announce)
        log.info("%s: %s", "reported" if effect.announce else "updated", incident.headline)

    def add_note(self, effect: AddNote) -> None:
        stored, line = self.stored[effect.incident], notices.note_line(effect.note)
        notes = [*stored.incident.notes, words.sentence(line)]
        self._write(stored, replace(stored.incident, notes=notes, resolved=effect.resolved))
        self._output.say(line)
        self._echo(line)

    def _write(
        self,
        stored: StoredIncident,
        incident: Incident,
        snapshot: Snapshot | None = None,
        announce: bool = False,
    ) -> None:
        """Queue the files, the most urgent first: the page can take seconds to draw."""
        submit = self._output.submit
        stored.incident = incident
        self._update_termination_message()
        self.writer.submit(lambda: self._write_files(stored, incident, snapshot))
        written = self.writer.marker()
        submit(lambda: self._copy_unless(written, stored, incident, snapshot))
        if announce:
            submit(lambda: self.notifier.send(incident, stored.short_path))
            submit(lambda: _show(incident, stored.short_path))
            folder = words.near(str(self._folder))
            self._echo(notices.headline_for_other_nodes(incident, self._plan.node, folder))
        record = self.record()
        self.writer.submit(lambda: _write_page(stored, incident, snapshot, record, self._access))
        self.save_record(record)

    def _copy_unless(
        self,
        written: threading.Event,
        stored: StoredIncident,
        incident: Incident,
        snapshot: Snapshot | None,
    ) -> None:
        """Wait for the incident's files. If the folder hangs, keep a copy in a temporary folder."""
        if stored.copy is None and self.writer.reaches(written, _FOLDER_WAIT_S):
            return
        copy = stored.copy = stored.copy or StoredIncident(incident)
        if copy.folder is None:
            copy.folder = Path(tempfile.mkdtemp(prefix="hangwatch-logs-"))
            late = words.plain(f"{self._folder} does not answer, so a copy goes to {copy.folder}")
            write_now(f"hangwatch: {late}\n")
        copy.number = files.save(copy.folder, copy.number, incident, snapshot, self._access)

    def _update_termination_message(self) -> None:
        """Say why a pod would end now: the latest fault that stands, and where the ranks stood.

        It is written ahead of the end, which may come as a SIGKILL.
        """
        if self._plan.termination_log is None:
            return
        incidents = (stored.incident for stored in self.stored.values())
        faults = [i for i in incidents if not i.resolved and i.kind not in _NO_REASON_TO_END]
        parts = [*map(text.render, faults[-1:]), *filter(None, [self._standing])]
        message = kubernetes.shortened("\n".join(parts))
        if message != self._termination_message:
            self._termination_message = message
            self._tell_pods(message)
            path = self._plan.termination_log
            self._output.submit(lambda: kubernetes.write_message(path, message))

    def _write_files(
        self, stored: StoredIncident, incident: Incident, snapshot: Snapshot | None
    ) -> None:
        folder = stored.folder or self._folder
        try:
            stored.number = files.save(folder, stored.number, incident, snapshot, self._access)
        except OSError as error:
            write_now(f"hangwatch: cannot write to {words.plain(str(folder))}: {error.strerror}\n")
            folder = self._folder = Path(tempfile.mkdtemp(prefix="hangwatch-logs-"))
            stored.number = files.save(folder, None, incident, snapshot, self._access)
        stored.folder = folder

    def record(self) -> Record:
        """Return the job's record as of now."""
        slurm = self._plan.scheduler.name == "slurm"
        return replace(self._record(), started=self.started, slurm=slurm)

    def save_record(self, record: Record) -> None:
        """Write `job.json`. A healthy job leaves no folder, unless `--out` has asked for one."""

        def save() -> None:
            stored = list(self.stored.values())
            record.incidents = [one.number for one in stored if one.number is not None]
            self._access.make_folder(self._folder)
            files.write(
                self._folder / loading.RECORD_NAME, msgspec.json.encode(record), self._access
            )

        if self._plan.settings.out is not None or self.stored:
            self.writer.submit(save)

    def save_positions(self, snapshot: Snapshot) -> None:
        by_slurm = self._plan.scheduler.stops_by_signal and self._plan.termination_log is None
        self._standing = positions.render(snapshot, by_slurm=by_slurm)
        self._update_termination_message()

        saved: list[Path] = []

        def save() -> None:
            saved.append(files.save_positions(self._folder, snapshot, self._access, by_slurm))

        def show() -> None:
            self.writer.reaches(self.writer.marker(), _FOLDER_WAIT_S)
            path = words.near(str(saved[0])) if saved else None
            write_now("\n" + positions.render(snapshot, path, by_slurm=by_slurm))

        self.writer.submit(save)
        self._output.submit(show)


def incident_of(effect: SaveIncident) -> Incident:
    """Word the effect's verdict, with how long the job had been stalled."""
    snapshot = effect.snapshot
    incident = render(effect.verdict, snapshot)
    return notices.with_timing(incident, snapshot.stall, effect.stalled_for_s)


def _show(incident: Incident, path: str | None) -> None:
    # Start on a new line, since a progress bar may have left the cursor at the end of one.
    write_now("\n" + text.coloured(text.render(incident, path), os.isatty(2)) + "\n")


def _write_page(
    stored: StoredIncident,
    incident: Incident,
    snapshot: Snapshot | None,
    record: Record,
    access: GroupAccess,
) -> None:
    if snapshot is not None:
        whole = snapshot.size <= _WHOLE_PAGE_RANKS
        stored.snapshot = snapshot if whole else files.trimmed(snapshot)
    if stored.path is not None and incident is stored.incident:  # No later revision is queued.
        files.save_page(
            Path(stored.path).with_suffix(".html"), incident, stored.snapshot, record, access
        )
