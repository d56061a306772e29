"""One rank as its relay follows it: from the journal and /proc to a heartbeat."""

import signal
import time
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from hangwatch.agent import layout, phases
from hangwatch.agent.identity import nccl_variables
from hangwatch.agent.places import CodeMap, brief
from hangwatch.model import Frame, RankHeartbeat, Step
from hangwatch.node import journal_guard
from hangwatch.node.activity import ActivityMeter
from hangwatch.node.history import SampleHistory
from hangwatch.node.journal import JournalCounters, JournalReader
from hangwatch.node.lifetime import Lifetime
from hangwatch.probes import procfs, records
from hangwatch.runtime.rundir import discard

# /proc is only read for a rank that has been without progress for this long.
_IDLE_S = 0.4
_MAX_STEPS = 64  # in a heartbeat


class RankTracker:
    def __init__(self, path: Path, host: str, now: float) -> None:
        """Raises ValueError where the file is no journal."""
        self.path = path
        self.id = f"{host}/{path.stem}"
        self.host = host
        self.journal = JournalReader(journal_guard.locate(path))
        identity = self.journal.slot(layout.IDENTITY_SLOT, records.IdentityRecord)
        counters = self.journal.counters()
        if identity is None or counters is None or identity.pid != journal_guard.pid_of(path):
            self.journal.close()
            raise ValueError(f"{path} is no journal")
        self.identity: records.IdentityRecord = identity
        self.counters: JournalCounters = counters
        self.pid = identity.pid
        self.sample = records.SampleRecord()
        self.declared = records.PhaseRecord()
        self.ending: records.EndingRecord | None = None
        self.damaged = False
        self.launcher = False  # it started ranks
        self.life = Lifetime(self.pid)
        self.meter = ActivityMeter(path.parent, self.pid)
        self.history = SampleHistory(path.parent, self.pid)
        self._code = CodeMap(identity.user, identity.library)
        self._steps: list[Step] = []
        self._timed = counters.timed if counters.timed > layout.STEP_RECORDS else 0
        # Once: these wait for a lock of the rank's, which a stuck driver may hold.
        self.environment = procfs.environment(self.pid)
        self._script = _script_of(self.pid)
        self._shell = self._find_shell()
        self._progress_at = now
        self._call_at: float | None = now if counters.calls else None
        self._active_at: float | None = None
        self._changes: set[tuple[str, str]] = set()
        self._phase = "startup"
        self.poll(now, frozenset())

    @property
    def dead(self) -> bool:
        return self.life.died_at is not None

    @property
    def is_rank(self) -> bool:
        return not self.damaged and (self.identity.asked is not None or not self.launcher)

    def _find_shell(self) -> int | None:
        """The outermost ancestor that was launched as this same rank, as by --no-python."""
        variable, shell, pid = self.identity.variable, None, self.pid
        names = (variable, "LOCAL_RANK", "WORLD_SIZE") if variable else ()
        own = self.environment
        while names and own.get(names[0]) and (found := procfs.stat(pid)) and found.parent > 1:
            pid, theirs = found.parent, procfs.environment(found.parent)
            if layout.SITE_VARIABLE not in theirs:
                break
            if any(theirs.get(name) != own.get(name) for name in names):
                break
            shell = pid
        return shell

    def poll(self, now: float, other_ranks: frozenset[int]) -> None:
        self.life.glance()  # first, so that a dead rank's journal is read whole
        journal = self.journal
        counters = journal.counters()
        self.damaged = counters is None
        if counters is None:
            return
        identity = journal.slot(layout.IDENTITY_SLOT, records.IdentityRecord) or self.identity
        if (identity.user, identity.library) != (self.identity.user, self.identity.library):
            self._code = CodeMap(identity.user, identity.library)
        self.identity = identity
        self.sample = journal.slot(layout.SAMPLE_SLOT, records.SampleRecord) or self.sample
        if self.sample.since != (self.identity.epoch, counters.step) and self.sample.phase:
            # The rank has moved on, and may stop or die before it is sampled again.
            self.sample = replace(self.sample, phase=None, flags=[], place=[])
        self.declared = journal.slot(layout.DECLARED_SLOT, records.PhaseRecord) or self.declared
        self.ending = journal.slot(layout.ENDING_SLOT, records.EndingRecord)
        if self.ending is not None and self.sample.at < self.ending.at:
            # It has left what was sampled, and an interpreter that is ending is sampled no more.
            place = brief(self.ending.stack, self._code)
            self.sample = replace(self.sample, phase=None, flags=[], place=place)
        if self._phase == "train" and self.sample.phase is None and not self.dead:
            self.history.note(self.sample, counters.step, self._code)
        if counters.calls != self.counters.calls:
            self._call_at = now
        progressed = counters.progress != self.counters.progress
        self.counters = counters
        if counters.timed - self._timed >= layout.STEP_RECORDS // 8:  # or else at the heartbeat
            self._read_steps()
        if progressed:
            self._progress_at = now
            self._changes.clear()
            self.meter.reset()
        elif not self.dead and now - self._progress_at >= _IDLE_S:
            self._measure(now, other_ranks)
        # A new phase starts a new clock, but flitting between two does not keep it running.
        change = (self._phase, self.phase())
        self._phase = change[1]
        if change[0] != change[1] and change not in self._changes:
            self._changes.add(change)
            self._progress_at = now

    def _read_steps(self) -> None:
        steps = self.journal.steps(self._timed, self.counters.timed, self.identity.rank)
        self.history.by_step.note_steps(steps)
        self._steps += steps
        self._timed = self.counters.timed
        del self._steps[: -4 * layout.STEP_RECORDS]

    def _measure(self, now: float, other_ranks: frozenset[int]) -> None:
        reading = self.meter.read(now, other_ranks)
        saving = phases.TRANSFERRING in self.sample.flags or self._phase == "checkpoint"
        if reading.child_progressed or (saving and reading.bytes_flow):
            self._progress_at = now
        if reading.busy:
            self._active_at = now

    def phase(self, stack: list[records.FrameRow] | None = None) -> str:
        """By the agent's last sample, or by a fresher stack."""
        seen, flags = phases.read(stack) if stack else (self.sample.phase, set(self.sample.flags))
        if self.declared.phase in layout.PHASES:
            return self.declared.phase
        if seen in layout.PHASES:
            return seen
        if self.ending is not None or self.counters.closed:
            return "shutdown"
        phase = layout.PHASES[self.counters.phase]
        return "train" if phase == "startup" and phases.FORWARD in flags else phase

    def setup(self) -> dict[str, str]:
        """The rank's script, versions and NCCL variables, and nothing else of its environment."""
        told = self.journal.slot(layout.VARIABLES_SLOT, dict[str, str])
        return (
            self._script
            | self.identity.versions
            | nccl_variables(self.environment if told is None else told)
        )

    def failed(self) -> bool:
        if self.life.status is not None:
            return self.life.status != 0
        return bool(self.ending.status) if self.ending else self.dead

    def gil_held(self) -> bool:
        """Whether the agent's thread has long been unable to run."""
        return self.ending is None and time.monotonic() - self.sample.at > 2

    def quiet_s(self, now: float) -> float:
        return now - max(self._progress_at, self._call_at or 0.0)

    def _place(self) -> Frame | None:
        rows = self.sample.place[:1]
        return next((Frame(*row, user=True) for row in rows if self._code.is_user(row[0])), None)

    def take_steps(self) -> list[Step]:
        """Of very many, those that every rank would choose."""
        self._read_steps()
        steps, self._steps = self._steps, []
        stride = 1 << (len(steps) // _MAX_STEPS).bit_length()
        return [step for step in steps if not step.number % stride]

    def _is_aside(self) -> bool:
        """Such as tensorboard. A shell starts its background commands with SIGINT ignored."""
        found = procfs.stat(self.pid)
        if found is None or not procfs.has_signal(self.pid, "SigIgn", signal.SIGINT):
            return False
        output = procfs.open_files(self.pid).get(1, "")
        return any(
            layout.HELPER_VARIABLE not in procfs.environment(other)
            and not (output.startswith("pipe:") and procfs.open_files(other).get(0) == output)
            for other in procfs.children(found.parent)
            if other != self.pid and procfs.alive(other)
        )

    def _key(self) -> str | None:
        """Launches on different nodes may use one address, as long as each stays on its own."""
        key, size = self.identity.key, str(self.identity.size)
        local = size in (self.environment.get(name) for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"))
        return f"{key} on {self.host}" if key is not None and local else key

    def beat(self, now: float) -> RankHeartbeat:
        identity, flags, gpu = self.identity, self.sample.flags, self.history.gpu
        spare = self.dead and identity.asked is None and self._shell is not None
        return RankHeartbeat(
            id=self.id,
            host=self.host,
            pid=self.pid,
            key=self._key(),
            rank=identity.rank,
            size=identity.size,
            asked=identity.asked,
            epoch=identity.epoch,
            step=self.counters.step,
            phase=self._phase,
            timeout_s=self.declared.timeout_s,
            progress_age_s=now - self._progress_at,
            call_age_s=None if self._call_at is None else now - self._call_at,
            active_age_s=None if self._active_at is None else now - self._active_at,
            counts=self.journal.counts(identity.key, identity.epoch),
            place=self._place(),
            last_call=self.journal.last_call(self.counters.calls),
            gpu=None if gpu is None else (gpu.index, gpu.utilisation),
            loaded_at=self.counters.loaded_at,
            bar=self.sample.bar,
            frameworks=identity.frameworks,
            compiling=phases.COMPILING in flags,
            communicating=phases.COMMUNICATING in flags,
            shadowing=phases.IN_JOIN in flags,
            broken=bool(self.counters.broken),
            recovers=identity.recovers,
            aside=identity.key is None and not self.counters.step and self._is_aside(),
            short=self.ending is not None and self.ending.plan is not None,
            left=self.ending is not None,
            failed=self.failed(),
            dead=self.dead,
            replaceable=spare and procfs.alive(self._shell or 0),
        )

    def close(self) -> None:
        self.journal.close()
        self.life.close()
        discard(self.path)


def _script_of(pid: int) -> dict[str, str]:
    """Its name alone: an argument may be a secret."""
    argv = procfs.read(pid, "cmdline").split("\0")
    named = (word for before, word in pairwise(argv) if before == "-m" or word.endswith(".py"))
    name = next(named, "").rpartition("/")[2]
    return {"script": name} if name else {}
