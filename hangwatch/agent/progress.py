"""Counts a process's steps and progress, follows its phase, and times its steps.

The hooks report events here. In a rank the counters live in the journal, where the relay reads
them.
"""

from __future__ import annotations

import sys
from _collections import deque  # type: ignore[import-not-found,unused-ignore]
from _struct import Struct  # type: ignore[import-not-found,unused-ignore]
from time import monotonic, time_ns

from . import handling, layout
from .collector import CollectorClock
from .layout import CLOSED, PHASE, PROGRESS, STEP
from .plans import PlanTracker
from .safety import thread_ident, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .journal import Journal

STARTUP, TRAIN, EVAL = (layout.PHASES.index(name) for name in ("startup", "train", "eval"))

# The sources of the step count. Once a source has counted a step, those before it are ignored.
_BAR, _OPTIMIZER, _ENGINE, _USER = range(4)
# This many events in a row make a pattern. A model that enters eval mode in that many steps does so
# as part of training, and a bar that moves that often replaces a closed one.
_STREAK = 3
_STEP = Struct(layout.STEP_RECORD)
_NO_CALL = (0, 0, 0.0)


class StepClock:
    """Times each step with the CPU's clock alone, so that it never waits for the GPU.

    A step's record holds its duration, its parts, and the times at which the rank reached its
    collectives. Comparing those times across ranks shows who waited for whom.

    A series is a sequence of steps that are timed together: 0 for steps counted by a hook or by the
    user, or else the id of the line that made a progress bar.
    """

    def __init__(self) -> None:
        # Whether this step included an evaluation or a checkpoint.
        self.disturbed = False
        self.compile_s = 0.0  # The sampler adds to this.
        self.collector = CollectorClock()
        self._collected_s = 0.0
        self.workers = 0  # The number of workers of the loader that was used last.
        # When the last steps ended, on Flight Recorder's clock, and their numbers.
        self.ends: deque[tuple[int, int]] = deque(maxlen=layout.STEP_ENDS)
        self._began: dict[int, float] = {}  # When the current step began, by series.
        self._data_s = 0.0
        self._requested_at = 0.0

    def batch_requested(self) -> None:
        self._requested_at = monotonic()

    def batch_fetched(self) -> None:
        self._data_s += monotonic() - self._requested_at

    def restart(self, series: int) -> None:
        """Start timing the first step of a series."""
        if len(self._began) > 64:
            self._began.clear()
        self._began[series] = monotonic()

    def tick(self, journal: Journal | None, step: int, series: int = 0) -> None:
        """End the current step, write its record if there is a journal, and start the next."""
        now, began = monotonic(), self._began.get(series)
        self._began[series] = now
        self.ends.append((time_ns(), step))
        collected_s = self.collector.total_s
        if journal is not None:
            self.collector.start()
            calls = [*journal.first_calls.values()][: layout.STEP_CALLS - 1]
            calls += [journal.last_call or _NO_CALL] + [_NO_CALL] * (
                layout.STEP_CALLS - 1 - len(calls)
            )
            journal.first_calls, journal.last_call = {}, None
            length_s = -1.0 if began is None or self.disturbed else now - began
            head = (journal.next_step(), step, series, self.workers, length_s, self._data_s)
            lost = (self.compile_s, collected_s - self._collected_s)
            journal.put_step(_STEP.pack(*head, *lost, *(part for call in calls for part in call)))
        self._data_s = self.compile_s = 0.0
        self._collected_s = collected_s
        self.disturbed = False


class ProgressTracker:
    """Turns the hooks' events into a step count, a progress count and the current phase."""

    def __init__(self) -> None:
        self.counters: Any = [0] * (layout.COUNTERS_END // 8)
        self.journal: Journal | None = None
        self.on_progress: Callable[[], None] | None = None
        self.on_step: Callable[[], None] | None = None
        self.stepping_thread = 0  # The one that made the last step.
        self.advances = 0  # Counts batches, backward passes and steps, but no other progress.
        self.clock = StepClock()
        self.plans = PlanTracker()
        self._counter = _BAR
        self._moves: dict[int, int] = {}  # How often each series of bars has moved.
        self._series = 0  # The series that has moved most, and so counts the steps.
        # 0 while that series is open. After it closes, 1 plus the moves of other bars since.
        self._since_closed = 0
        self._backwards_at_step = -1
        # A weak reference to the model in eval mode.
        self._evaluated: Callable[[], Any] | None = None
        self._last_eval_step = -1
        self._eval_streak = 0
        self._declared: list[dict[str, object]] = []  # The open `hangwatch.phase` blocks.
        # An exception's id, and its declared phase.
        self._raised_in: tuple[int, object] = (0, None)

    def attach(self, journal: Journal) -> None:
        """Move the counters into the journal, when the process becomes a rank."""
        for index in range(STEP, len(self.counters)):
            journal.counters[index] = self.counters[index]
        self.counters, self.journal, self.on_progress = journal.counters, journal, None
        self._publish_declared()

    def progress(self) -> None:
        """Count one sign of progress, which restarts the rank's deadline."""
        self.counters[PROGRESS] += 1
        if self.on_progress is not None:
            self.on_progress()

    def _advance(self, phase: int) -> None:
        """Count progress that shows the training loop to be running, and set the phase."""
        self.counters[PHASE] = phase
        self.counters[CLOSED] = 0
        self.advances += 1
        self.progress()

    @property
    def steps(self) -> int:
        return int(self.counters[STEP])

    @property
    def counts_real_steps(self) -> bool:
        """Whether a hook or the script has counted a step. A bar may count anything."""
        return self._counter != _BAR

    def _count(self, counter: int, step: int | None = None, series: int = 0) -> None:
        """Set the step count on behalf of `counter`, unless a better source is counting.

        Without `step`, add one, starting again from 1 if another source has counted until now.
        """
        if counter < self._counter:
            return
        before = self.steps if counter == self._counter else 0
        self._counter = counter
        step = self.counters[STEP] = before + 1 if step is None else step
        if step != before:
            self.stepping_thread = thread_ident()
            self.clock.tick(self.journal, step, series)
            self.plans.stepped(step)
            handling.stepped()
            if self.on_step is not None:
                self.on_step()

    def bar_step(self, series: int) -> None:
        """Count a bar's move as a step, if its series is the one that counts steps.

        That is the series that has moved most or, after it has closed, another that keeps moving.
        """
        if self._counter == _BAR and (series in self._moves or len(self._moves) < 64):
            moves = self._moves[series] = self._moves.get(series, 0) + 1
            self._since_closed += bool(self._since_closed)
            if moves >= self._moves.get(self._series, 0) or self._since_closed > _STREAK:
                self._series, self._since_closed = series, 0
                self._count(_BAR, moves, series)
                self._advance(TRAIN)

    def bar_closed(self, series: int, counted_steps: bool = True) -> None:
        """Leave the training phase when the bar that counted the steps closes.

        The bar may have counted something else, so its pace must not set the deadline for what
        follows. If `counted_steps` is false it certainly did, and its steps are discarded.
        """
        if self._counter == _BAR and series and series == self._series:
            self._since_closed = 1
            if self.counters[PHASE] == TRAIN:
                self.counters[PHASE] = STARTUP
            if not counted_steps:
                self.counters[STEP] = 0
        if not counted_steps:
            self._moves.pop(series, None)

    def backward(self) -> None:
        """Note the start of a backward pass, which ends any evaluation."""
        self.counters[layout.PASSES] += 1
        self.counters[layout.PASS_STEP] = self.counters[STEP]
        self._evaluated = None
        self._advance(TRAIN)

    def optimizer_step(self) -> None:
        """Count an optimizer's step, but only one for each backward pass."""
        # A subclass's step and its super().step() both fire the hook, after one backward pass.
        passes = self.counters[layout.PASSES]
        if passes == 0 or passes != self._backwards_at_step:
            self._backwards_at_step = passes
            self._count(_OPTIMIZER)
        self._evaluated = None
        self._advance(TRAIN)

    def engine_step(self, step: int) -> None:
        """Take the step count from a framework that keeps its own."""
        self._count(_ENGINE, step)
        self._advance(TRAIN)

    def declared_step(self) -> None:
        """Count a call of `hangwatch.step()`."""
        self._count(_USER)
        self._advance(TRAIN)

    def batch_requested(self, with_grad: bool) -> None:
        """Note a request for a batch. One made with gradients disabled means evaluation."""
        self.clock.batch_requested()
        if not with_grad:
            self.counters[PHASE] = EVAL
            self.clock.disturbed = True
        elif self.counters[PHASE] == EVAL and self._evaluated is None:
            self.counters[PHASE] = TRAIN

    def batch_fetched(self, iterator: int, first: bool) -> None:
        """Note that a batch arrived. The first one ends the startup phase."""
        self.clock.batch_fetched()
        self.plans.batch_fetched(iterator, first)
        self.counters[layout.BATCHES] += self.counters[PHASE] != EVAL
        self._advance(TRAIN if self.counters[PHASE] == STARTUP else self.counters[PHASE])

    def loader_exhausted(self, iterator: int, batches: int) -> None:
        """Note that the loader iterator with this id ran out after giving `batches` batches."""
        if self.plans.loader_exhausted(iterator, batches):
            self.counters[layout.RAN_OUT_AT] = self.counters[layout.BATCHES]

    def model_evaluated(self, model: Callable[[], Any]) -> None:
        """Enter the eval phase, since a trainable model was put into eval mode.

        `model` is a weak reference. The call is ignored during startup, and if it comes in every
        step.
        """
        step = self.counters[STEP]
        if step != self._last_eval_step:
            self._eval_streak = self._eval_streak + 1 if step == self._last_eval_step + 1 else 1
            self._last_eval_step = step
        if self.counters[PHASE] != STARTUP and self._eval_streak < _STREAK:
            self._evaluated = model
            self.clock.disturbed = True
            self.counters[PHASE] = EVAL

    def check_evaluation(self) -> None:
        """Leave the eval phase if its model has been freed or is back in training mode."""
        reference = self._evaluated
        if reference is not None and getattr(reference(), "training", True):
            self._evaluated = None
            self.counters[PHASE] = TRAIN

    def enter_phase(self, name: object, timeout_s: object) -> object:
        """Open a declared phase and return its token. Invalid arguments only cause a warning."""
        if name not in layout.PHASES:
            warn(f"{name!r} is no phase; use one of {', '.join(layout.PHASES)}", "phase")
            name = None
        if timeout_s is not None and not (isinstance(timeout_s, (int, float)) and timeout_s > 0):
            warn(f"phase timeout {timeout_s!r} ignored; give seconds, above 0", "timeout")
            timeout_s = None
        # JSON has no infinity.
        seconds = min(timeout_s, 1e12) if isinstance(timeout_s, (int, float)) else None
        entry: dict[str, object] = {"phase": name, "timeout_s": seconds}
        self._declared.append(entry)
        self.clock.disturbed |= name not in ("train", None)
        self._publish_declared()
        return entry

    def leave_phase(self, token: object) -> None:
        """Close a declared phase, remembering it if an exception is passing through."""
        error = sys.exc_info()[1]
        if error is not None and self._raised_in[0] != id(error) and self._declared:
            self._raised_in = (id(error), self._declared[-1]["phase"])
        self._declared = [entry for entry in self._declared if entry is not token]
        self._publish_declared()

    def phase_of(self, error: BaseException | None) -> object:
        """Return the declared phase in which `error` was raised, or else the current one."""
        if error is not None and self._raised_in[0] == id(error):
            return self._raised_in[1]
        return self._declared[-1]["phase"] if self._declared else None

    def _publish_declared(self) -> None:
        if self.journal is not None:
            self.journal.put(layout.DECLARED_SLOT, self._declared[-1] if self._declared else {})
        self.progress()
