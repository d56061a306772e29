"""Turns the record of a Ray driver or worker into its part of the heartbeat."""

from signal import SIGKILL, SIGTERM

from msgspec.structs import replace

from hangwatch.agent import layout
from hangwatch.agent.places import CodeMap
from hangwatch.model.actors import DEATH_ERRORS, RayProcess, RayTask
from hangwatch.node.journal import JournalReader
from hangwatch.probes import records

_WORKER_ERRORS = (*DEATH_ERRORS, "RayTaskError")


def has_crashed(status: int | None, ending: records.EndingRecord | None, code: CodeMap) -> bool:
    """Return whether a worker is known to have ended against Ray's will.

    Ray ends its workers with status 1, SIGTERM or SIGKILL, so those mean nothing.
    """
    by_user = ending and ending.status and any(code.is_user(row[0]) for row in ending.stack)
    return bool(by_user) or status not in (None, 0, 1, -SIGTERM, -SIGKILL)


class RayTasks:
    """Dates the changes in one process's record on the relay's clock."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal = journal
        self.record: records.RayRecord | None = None
        self._moved: dict[str, tuple[object, float]] = {}  # by task, what was last seen and when
        self._tasks: list[RayTask] = []
        self._turnover = (0, 0.0)
        self.is_worker = False
        self.is_idle = False  # It is a worker, and runs nothing.

    def poll(self, oldest: int, unsampled: bool, now: float) -> None:
        """Read the record. `oldest` is the journal's counter with the id of the oldest task.

        An `unsampled` process is stopped or holds the GIL, so its tasks wait for nobody else.
        """
        record = self.record = self._journal.slot(layout.RAY_SLOT, records.RayRecord) or self.record
        if record is None:
            return
        self._tasks = record.tasks
        self.is_worker = record.kind != "driver"
        self.is_idle = self.is_worker and not (oldest or record.tasks)
        if unsampled:
            task = f"{oldest:016x}" if oldest or not record.tasks else record.tasks[0].id
            known = next((one for one in record.tasks if one.id == task), RayTask(task))
            self._tasks = [RayTask(task, known.name, untried=known.untried)]
        before, self._moved = self._moved, {}
        for one in self._tasks:
            seen, at = before.get(one.id, (None, now))
            state = (one.moves, unsampled)
            self._moved[one.id] = (state, at if seen == state else now)
        if record.turnover != self._turnover[0]:
            self._turnover = (record.turnover, now)

    def describe(
        self, ending: records.EndingRecord | None, has_ranks: bool, now: float
    ) -> RayProcess | None:
        """Return the heartbeat's part. A process that `has_ranks` as children may await them."""
        if (record := self.record) is None:
            return None
        error = ending.error if ending else None
        texts = (error.text, *error.causes) if error else ()
        return RayProcess(
            record.kind,
            record.name,
            record.label,
            record.module,
            record.actor,
            record.detached,
            tuple(
                replace(t, age_s=now - self._moved[t.id][1], parked=t.parked or has_ranks)
                for t in self._tasks
            ),
            now - self._turnover[1],
            not self.is_idle,
            record.raised is not None,
            record.deaths,
            record.has_submitted,
            record.created,
            any(name in text.partition(":")[0] for name in _WORKER_ERRORS for text in texts),
            record.last_ended,
        )
