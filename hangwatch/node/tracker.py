"""Follows one rank through its journal and /proc, and builds its heartbeat."""

import logging
import signal
import time
from itertools import pairwise
from pathlib import Path
from zlib import crc32

from msgspec.structs import replace

from hangwatch.agent import layout, phases
from hangwatch.agent.identity import nccl_variables
from hangwatch.agent.places import CodeMap, brief
from hangwatch.model import Frame, RankHeartbeat, Step
from hangwatch.node import journal_guard, queues, ray_tasks
from hangwatch.node.activity import ActivityMeter, calls_pending
from hangwatch.node.gpu_samples import GpuSamples
from hangwatch.node.history import SampleHistory
from hangwatch.node.journal import JournalCounters, JournalReader
from hangwatch.node.lifetime import Lifetime
from hangwatch.node.main_loop import MainLoop
from hangwatch.node.ray_tasks import RayTasks
from hangwatch.node.recorded import RecordedCalls
from hangwatch.node.traffic import TrafficMeter
from hangwatch.node.transfers import TransferWatch
from hangwatch.node.unseen_work import UnseenWork
from hangwatch.node.waiting import WaitingShare
from hangwatch.probes import procfs, records
from hangwatch.runtime.rundir import discard

log = logging.getLogger(__name__)

# A rank's activity is measured only after this long without progress, to save CPU.
_IDLE_S = 0.4
_THREADS_IDLE_S = 1.0  # Its threads are read only after this long, as there may be hundreds.
_DEBUGGER_SAMPLE_S = 5.0
_MAX_STEPS = 64  # per rank and heartbeat


class RankTracker:
    """The relay's running record of one process that has a journal.

    All `now` arguments come from the relay's clock, which stops while the job is suspended.
    """

    def __init__(
        self, path: Path, host: str, now: float, transfers: TransferWatch | None = None
    ) -> None:
        """Open the journal at `path`. Raise ValueError if the file is not a valid journal."""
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
        self.is_launcher = False  # It has started other processes that have journals.
        self.lifetime = Lifetime(self.pid)
        self.meter = ActivityMeter(path.parent, self.pid)
        self._traffic = TrafficMeter(path.parent, self.pid, transfers or TransferWatch(), now)
        self._unseen = UnseenWork(path.parent, self.pid)
        self.history = SampleHistory(path.parent, self.pid)
        self._gpu_samples = GpuSamples(self.journal.channel_keys)
        self._waiting = WaitingShare(self.journal.groups)
        self.recorded = RecordedCalls(path.parent, self.pid)
        self._code = CodeMap(identity.user, identity.library)
        self._steps: list[Step] = []
        self._steps_read = counters.timed if counters.timed > layout.STEP_RECORDS else 0
        # Read these only once: the kernel takes the rank's memory lock for them, and a stuck driver
        # may be holding it.
        self.environment = procfs.environment(self.pid)
        self._script = _script_of(self.pid)
        self._shell = self._find_shell()
        self._progress_at = now
        self._call_at: float | None = now if counters.calls else None
        self._active_at: float | None = None
        self._held_in: records.StandRecord | None = None
        self._gpu_worked_at: float | None = None  # during its present wait
        self._last_queues: records.QueuesRecord | None = None  # at the last measurement
        self._phase_changes: set[tuple[str, str]] = set()
        self._phase = "startup"
        self._loop = MainLoop(self.journal)
        self.ray = RayTasks(self.journal)
        self.poll(now, frozenset())

    def __str__(self) -> str:
        return f"rank {self.identity.rank} of {self.identity.size} (pid {self.pid})"

    @property
    def dead(self) -> bool:
        return self.lifetime.died_at is not None

    @property
    def is_rank(self) -> bool:
        """Whether to report this process. A launcher counts only if it joins a process group."""
        joined = self.identity.asked is not None or self.ray.record is not None
        return not self.damaged and (joined or not self.is_launcher)

    def _find_shell(self) -> int | None:
        """Return the outermost ancestor that was launched as this same rank, if there is one.

        With `torchrun --no-python`, for example, the launcher starts a shell that starts Python.
        """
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
        """Read what is new in the journal, and note any progress, call or activity."""
        self.lifetime.poll()  # This comes first, so that a dead rank's journal is read to its end.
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
        outdated = self.sample.since != (self.identity.epoch, counters.step)
        if outdated and self.sample.phase:
            # The rank may stop or die before the next sample.
            self.sample = replace(self.sample, phase=None, flags=[], place=[])
        elif outdated and self.gil_held():  # It has left the call in which it was last seen.
            flags = [flag for flag in self.sample.flags if flag != phases.COMMUNICATING]
            self.sample = replace(self.sample, flags=flags)
        self.declared = journal.slot(layout.DECLARED_SLOT, records.PhaseRecord) or self.declared
        ending = journal.slot(layout.ENDING_SLOT, records.EndingRecord)
        if ending is not None and self.ending is None:
            log.info("%s has left its script by %s, status %s", self, ending.how, ending.status)
        self.ending = ending
        if self.ending is not None and self.sample.at < self.ending.at:
            # The script has ended since the sample, and no more are taken during shutdown.
            place = brief(self.ending.stack, self._code)
            self.sample = replace(self.sample, phase=None, flags=[], place=place)
        if self._phase == "train" and self.sample.phase is None and not self.dead:
            self.history.note(self.sample, counters.step, self._code)
            self._gpu_samples.note(self.sample)
            self._waiting.note(self.sample)
        if counters.calls != self.counters.calls:
            self._call_at, self._gpu_worked_at = now, None
        self._loop.follow(identity.epoch, counters, self.sample, now)
        self.ray.poll(counters.ray_task, self.gil_held() and not self.dead, now)
        progressed = counters.progress != self.counters.progress
        self.counters = counters
        # Steps are normally read for the next heartbeat, but fast ones would overrun the ring.
        if counters.timed - self._steps_read >= layout.STEP_RECORDS // 8:
            self._read_steps()
        if progressed:
            self._progress_at, self._gpu_worked_at, self._held_in = now, None, None
            self._last_queues = None
            self._phase_changes.clear()
            self.meter.reset()
            self._traffic.restart(now)
            self._unseen.restart()
        elif not (self.dead or self.ray.is_idle) and now - self._progress_at >= _IDLE_S:
            self._measure(now, other_ranks)
        # A change of phase counts as progress, but going back and forth between two does not.
        change = (self._phase, self.phase())
        self._phase = change[1]
        if change[0] != change[1] and change not in self._phase_changes:
            self._phase_changes.add(change)
            self._progress_at = now

    def _read_steps(self) -> None:
        steps = self.journal.steps(self._steps_read, self.counters.timed, self.identity.rank)
        self.history.by_step.note_steps(steps)
        self._gpu_samples.note_steps(steps)
        self._waiting.note_steps(steps)
        self._steps += steps
        self._steps_read = self.counters.timed
        del self._steps[: -4 * layout.STEP_RECORDS]

    def _measure(self, now: float, other_ranks: frozenset[int]) -> None:
        sample = replace(self.sample, stand=self._stand())
        by_thread = now - self._progress_at >= _THREADS_IDLE_S
        activity = self.meter.read(now, other_ranks, sample if by_thread else None)
        if not activity.measured:
            return
        saving = phases.TRANSFERRING in self.sample.flags or self._phase == "checkpoint"
        if saving or not activity.busy:
            activity = self._traffic.add_to(activity, now, self.identity, sample, other_ranks)
        if activity.child_progressed or (saving and activity.bytes_flow):
            self._progress_at = now
        # A wait that has ended shows that the GPU works, even if the host has slept through it.
        released = self._held_in is not None and not self._held()
        if activity.busy or released:
            self._active_at = now
        self._held_in = activity.held_in
        left, trains = self.ending is not None, self.counters.step or self.counters.passes
        preparing_s = 0.0 if trains else now - self._progress_at
        self._unseen.follow(now, activity.busy, self.sample, left, other_ranks, preparing_s)
        self._follow_gpu(now)

    def _follow_gpu(self, now: float) -> None:
        """Count it as activity if the rank waits for a GPU that finishes calls or is computing.

        A kernel that hangs or awaits a peer keeps its GPU busy, but leaves the GPU's memory alone.
        """
        earlier, self._last_queues = self._last_queues, self.sample.queues
        if queues.has_advanced(earlier, self.sample.queues):
            self._active_at = self._gpu_worked_at = now
        gpu = self.history.gpu
        in_call = phases.COMMUNICATING in self.sample.flags and calls_pending(self.sample)
        if gpu is None or gpu.lost or not (self._held_in or in_call):
            return
        if gpu.memory_utilisation != 0:  # Where it is unknown, the GPU may well be computing.
            self._active_at = now
        if gpu.memory_utilisation:
            self._gpu_worked_at = now

    def _stand(self) -> records.StandRecord | None:
        """Return the call in which the main thread stands, unless the sample is too old to tell."""
        return None if self.ending or self.dead or self.gil_held() else self.sample.stand

    def _held(self) -> bool:
        """Return whether the main thread is still in the call in which it was found held up."""
        stand = self._stand()
        return bool(stand and self._held_in and stand.since == self._held_in.since)

    def _awaits_gpu(self) -> bool:
        """Return whether it waits for its own GPU, and not in a call that awaits other hosts."""
        reading = self.sample.queues
        return self._held() and (reading is None or reading.blocked_in is None)

    def phase(self, stack: list[records.FrameRow] | None = None) -> str:
        """Return the rank's phase, judging by `stack` if given, or else by the last sample."""
        seen, flags = phases.read(stack) if stack else (self.sample.phase, set(self.sample.flags))
        if self.declared.phase in layout.PHASES:
            return self.declared.phase
        if seen in layout.PHASES:
            return seen
        if self.ending is not None or self.counters.closed:
            return "shutdown"
        phase = layout.PHASES[self.counters.phase]
        return "train" if phase == "startup" and phases.FORWARD in flags else self.refined(phase)

    def refined(self, phase: str) -> str:
        """Return the phase, given the one that the hooks show. To them, inference is start-up."""
        return "eval" if phase == "startup" and self._loop.computes else phase

    def setup(self) -> dict[str, str]:
        """Return the rank's script name, library versions and NCCL variables.

        The rest of its environment is left out, because it may hold secrets.
        """
        recorded = self.journal.slot(layout.VARIABLES_SLOT, dict[str, str])
        return (
            self._script
            | self.identity.versions
            | nccl_variables(self.environment if recorded is None else recorded)
        )

    def failed(self) -> bool:
        """Return whether the rank ended badly. A death without a known status counts as that."""
        if self.ray.is_worker:
            return ray_tasks.has_crashed(self.lifetime.status, self.ending, self._code)
        if self.lifetime.status is not None:
            return self.lifetime.status != 0
        return bool(self.ending.status) if self.ending else self.dead

    def _sample_overdue_s(self) -> float:
        return time.monotonic() - self.sample.at - 1.25 * self.sample.pause_s

    def gil_held(self) -> bool:
        """Return whether the agent's thread has been unable to take a sample for a while."""
        return self.ending is None and self._sample_overdue_s() > 2

    def is_unread(self) -> bool:
        """Return whether some of its calls are only in Flight Recorder, with no fresh reading."""
        seen, calls = self.sample.recorder, self.counters.calls
        return seen is not None and (seen.read_at != calls or self.recorded.useless_at == calls)

    def _open_marks(self) -> tuple[int, ...]:
        if self.sample.recorder is None or self.is_unread():
            return ()
        return self.recorded.open_marks(self.counters.calls, self.journal.channel_keys())

    def _debugger(self) -> str | None:
        """Return the debugger that a person is at. An old sample must not pause the job."""
        fresh = self._sample_overdue_s() < _DEBUGGER_SAMPLE_S
        own = self.sample.debugger if fresh else None
        return None if self.dead else own or self.meter.child_debugger

    def quiet_s(self, now: float) -> float:
        """Return the time since the rank last made progress or a call."""
        return now - max(self._progress_at, self._call_at or 0.0)

    def _place(self) -> Frame | None:
        rows = self.sample.place[:1]
        return next((Frame(*row, user=True) for row in rows if self._code.is_user(row[0])), None)

    def take_steps(self) -> list[Step]:
        """Return the steps made since the last call.

        If there are very many, they are thinned out by step number, so that all ranks keep the same
        ones. The numbers are hashed, or a pause in every 100th step could seem to be in every 25th.
        """
        self._read_steps()
        steps, self._steps = self._steps, []
        stride = 1 << (len(steps) // _MAX_STEPS).bit_length()
        return [step for step in steps if step.gpu or not crc32(b"%d" % step.number) % stride]

    def _is_background_script(self) -> bool:
        """Return whether a shell runs this in the background of other work, as with tensorboard.

        A shell starts its background commands with SIGINT ignored.
        """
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

    def _launch_key(self) -> str | None:
        """Return the key that the ranks of one launch share.

        Separate single-node launches may all use the same address, so their keys include the host.
        """
        key, size = self.identity.key, str(self.identity.size)
        local = size in (self.environment.get(name) for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"))
        return f"{key} on {self.host}" if key is not None and local else key

    def heartbeat(self, now: float) -> RankHeartbeat:
        identity, flags, gpu = self.identity, self.sample.flags, self.history.gpu
        unconfirmed = self.dead and identity.asked is None and self._shell is not None
        gpu_worked = phases.COMMUNICATING in flags and self._gpu_worked_at is not None
        active_at = self._gpu_worked_at if gpu_worked else self._active_at
        named = self.declared.phase or self.sample.phase or self._phase == "shutdown"
        return RankHeartbeat(
            id=self.id,
            host=self.host,
            pid=self.pid,
            key=self._launch_key(),
            rank=identity.rank,
            size=identity.size,
            asked=identity.asked,
            epoch=identity.epoch,
            step=self.counters.step,
            phase=self._phase,
            timeout_s=self.declared.timeout_s,
            looped_s=None if named else self._loop.looped_s,
            idle=not (named or self.counters.step) and self._loop.is_idle_server(self.sample),
            progress_age_s=now - self._progress_at,
            call_age_s=None if self._call_at is None else now - self._call_at,
            active_age_s=None if active_at is None else now - active_at,
            counts=self.journal.counts(identity.key, identity.epoch),
            place=self._place(),
            last_call=self.journal.last_call(self.counters.calls),
            gpu=None if gpu is None else (gpu.index, gpu.utilisation),
            loaded_at=self.counters.loaded_at,
            bar=self.sample.bar,
            frameworks=identity.frameworks,
            unseen=self._unseen.is_unseen(self.sample),
            worked_age_s=self._unseen.age_s(now),
            on_call=identity.on_call,
            compiling=phases.COMPILING in flags,
            communicating=phases.COMMUNICATING in flags,
            holds_gil=self.gil_held() and not self.dead,
            awaits_gpu=self._awaits_gpu(),
            gpu_worked=gpu_worked,
            shadowing=phases.IN_JOIN in flags,
            broken=bool(self.counters.broken),
            unhooked=identity.unhooked,
            over_budget=identity.over_budget,
            unread=self.is_unread(),
            open_marks=self._open_marks(),
            # Ray or the driver may well replace a worker that has ended.
            recovers=identity.recovers or (self.ray.is_worker and bool(self.dead or self.ending)),
            aside=identity.key is None and not self.counters.step and self._is_background_script(),
            short=self.ending is not None and self.ending.plan is not None,
            left=self.ending is not None,
            failed=self.failed(),
            dead=self.dead,
            debugger=self._debugger(),
            ray=self.ray.describe(self.ending, self.is_launcher, now),
            replaceable=unconfirmed and procfs.alive(self._shell or 0),
        )

    def close(self) -> None:
        """Release the descriptors, and delete the journal."""
        self.journal.close()
        self.lifetime.close()
        discard(self.path)


def _script_of(pid: int) -> dict[str, str]:
    """Return the name of the process's script, without its arguments, which may hold secrets."""
    argv = procfs.read(pid, "cmdline").split("\0")
    named = (word for before, word in pairwise(argv) if before == "-m" or word.endswith(".py"))
    name = next(named, "").rpartition("/")[2]
    return {"script": name} if name else {}
