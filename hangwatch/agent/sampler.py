"""Samples a rank several times a second from the agent's thread, for what no hook reports."""

from __future__ import annotations

import gc
import os
import sys
import time

from . import backward, debuggers, layout, phases, places, plans
from .frameworks import step_source
from .other_threads import OtherThreads
from .overheads import OverheadSampler
from .safety import attempt, compiler, module_attribute

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .gpu_watch import GpuWatch
    from .rank import RankAgent

TICK_S = 0.2
_MAX_LOOP_THREADS = 16
_PR_SET_PTRACER = 0x59616D61


class RankSampler:
    """Follows a rank's stack, imports, compilations and progress bars, and its script's end."""

    def __init__(self, rank: RankAgent) -> None:
        self._rank = rank
        self._modules = 0
        self._step_source: str | None = None
        self._graphs = 0
        self._compiling = False
        self._positions: dict[int, float] = {}
        self._bar: dict[str, object] | None = None
        self._ptracer_set = False
        self._gpu: GpuWatch | None = None
        self._others = OtherThreads()
        self._overheads = OverheadSampler(rank.tracker.clock, rank.endpoint.main_thread)

    def tick(self) -> None:
        """Take one sample and write it to the journal."""
        rank = self._rank
        debuggers.spare_this_thread()
        if rank.on_tick is not None:
            attempt(rank.on_tick)
            self._overheads.main_thread = rank.endpoint.main_thread
        if (modules := len(sys.modules) - rank.endpoint.own_imports) > self._modules:
            self._modules = modules
            self._step_source = step_source(sys.modules)
            rank.tracker.progress()
            rank.publish()
            self._allow_ptrace()
        if compiler.stepped:
            compiler.stepped = False
            rank.tracker.progress()
        since = (rank.epoch, rank.tracker.steps)
        frames = places.current_frames()
        gpu = self._gpu_in_use()
        stand = gpu.stand(frames) if gpu else None
        worker = backward.take_worker(frames, rank.endpoint.main_thread)
        main = frames.pop(rank.endpoint.main_thread, None)
        stack = places.rows(main) + places.rows(worker)
        phase, flags = phases.read(stack)
        gpu_flags = gpu.flags(worker or main) if gpu and main is not None else set()
        flags |= gpu_flags
        in_wait = rank.recorded is not None and rank.recorded.is_in_wait(main, flags)
        self._follow_script(main)
        others = self._others
        others.look(frames, rank.code)
        # A checkpoint may be written by another thread, while the main one waits for it.
        transferring = bool(others.transferring)
        # A server is not idle while another thread may be handling a request.
        wait = phases.request_wait(stack)
        if wait and not others.at_work:
            flags.add(wait)
        if phase is not None or phases.IN_JOIN in flags:
            rank.tracker.clock.disturbed = True
        del main, worker  # Frames keep the job's local variables alive.
        elapsed_s, lost = self._overheads.sample(
            stack, frames, rank.code, phases.COMPILING in flags, bool(stand or gpu_flags)
        )
        self._follow_compiler(phases.COMPILING in flags)
        self._follow_bars()
        rank.failed_calls.check()
        if rank.poller is not None:
            rank.poller.poll(rank)
        recorder = rank.recorded.sample(in_wait) if rank.recorded else None
        queues = self._gpu.queues.sample() if self._gpu else None
        # Before the first step, unfinished NCCL calls tell a world that is waiting from one that is
        # idle.
        if gpu and gpu.queues.waiting and not rank.tracker.counters[layout.STEP]:
            flags.add(phases.COMMUNICATING)
        rank.tracker.check_evaluation()
        steps = "hooks" if rank.tracker.counts_real_steps else self._step_source
        sample = {
            "at": time.monotonic(),
            "since": since,
            "phase": phase,
            "flags": sorted(flags | {phases.TRANSFERRING} if transferring else flags),
            "place": places.brief(stack, rank.code),
            "bar": self._bar,
            "queues": queues,
            "recorder": recorder,
            "uses_gpu": gpu is not None,
            "stand": stand,
            "steps": steps,
            "main_thread": getattr(_thread(rank.endpoint.main_thread), "_native_id", None),
            "loop_threads": [] if steps == "hooks" else self._loop_threads(),
            "debugger": debuggers.attended(
                {**others.at_debugger, rank.endpoint.main_thread: stack}
            ),
            "elapsed_s": elapsed_s,
            "pause_s": rank.endpoint.pause_s,
            "overheads": lost,
            "collections": gc.get_stats()[-1]["collections"],
        }
        rank.journal.put(layout.SAMPLE_SLOT, sample)

    def _loop_threads(self) -> list[int]:
        """Return the kernel's ids of the other threads that may be running the script's loop.

        Daemon threads are left out, since they mostly log or send heartbeats.
        """
        threads = map(_thread, self._others.at_work)
        ids = (getattr(one, "_native_id", 0) for one in threads if one and not one.daemon)
        return [number for number in ids if number][:_MAX_LOOP_THREADS]

    def _gpu_in_use(self) -> GpuWatch | None:
        """Return the watch on the rank's GPU, if it uses one."""
        # The hooks for torch load the module. This thread must not import.
        if self._gpu is None and (kind := module_attribute(f"{__package__}.gpu_watch", "GpuWatch")):
            self._gpu = kind(self._rank)
        return self._gpu if self._gpu and self._gpu.in_use else None

    def _follow_script(self, frame: FrameType | None) -> None:
        """Detect the script's end: its frame has left the main thread's stack and has finished."""
        script = outermost = None
        while frame is not None:
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                script = frame
            outermost, frame = frame, frame.f_back
        exits = self._rank.exits
        known = None if outermost and _is_runpy(outermost) else exits.script
        if script is not None:
            exits.script = script
        elif exits.over or (known and _has_ended(known)):
            exits.script_over()

    def _follow_compiler(self, compiling: bool) -> None:
        """Count each new compiled graph, and each finished compilation, as progress."""
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        graphs = counters.get("stats", {}).get("unique_graphs", 0)
        if graphs != self._graphs or (self._compiling and not compiling):
            self._rank.tracker.progress()
        self._graphs, self._compiling = graphs, compiling

    def _follow_bars(self) -> None:
        """Count moving tqdm bars as progress, and note how long the latest one has left.

        This also sees a bar that is moved by assigning to `n`, which no hook does.
        """
        if plans.catch_up(self._rank.tracker.steps):
            self._rank.tracker.progress()
        tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        try:
            bars = list(getattr(tqdm, "_instances", ()))
        except RuntimeError:
            return  # Another thread changed the set of bars meanwhile.
        positions = {id(bar): getattr(bar, "n", 0) for bar in bars}
        if positions.keys() != self._positions.keys():
            self._bar = None
        for bar in bars:
            if positions[id(bar)] != self._positions.get(id(bar), positions[id(bar)]):
                self._rank.tracker.progress()
                self._bar = _describe_bar(bar)
        self._positions = positions

    def _allow_ptrace(self) -> None:
        """Let the relay's py-spy read this process under Yama. Without Yama the call just fails."""
        # Wait until the job has imported ctypes, as torch does. If this thread imported it, a fork
        # could inherit the import lock while it is held.
        ctypes = sys.modules.get("ctypes")
        if hasattr(ctypes, "pythonapi") and not self._ptracer_set:
            try:
                owner = int(os.readlink(f"{self._rank.run_dir}/owner"))
            except (OSError, ValueError):
                return  # The node daemon is still starting.
            self._ptracer_set = True
            library: Any = ctypes
            library.CDLL(None).prctl(_PR_SET_PTRACER, library.c_ulong(owner), 0, 0, 0)


def _thread(ident: int) -> Any:
    return (module_attribute("threading", "_active") or {}).get(ident)


def _has_ended(frame: FrameType) -> bool:
    """Return whether a module's frame has finished running.

    Its absence from the stack is not proof: a stack can stop short at a greenlet, or at a generator
    that has just yielded.
    """
    try:
        # Python has no other test: `clear` raises for a running frame. It is harmless here, since a
        # module's frame has no local variables.
        frame.clear()
    except RuntimeError:
        return False
    return True


def _is_runpy(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "runpy"


def _describe_bar(bar: Any) -> dict[str, object] | None:
    try:
        done = float(bar.n - bar.initial)
        remaining_s = (time.time() - bar.start_t) * float(bar.total - bar.n) / done
        label = str(bar.desc or "").strip(": ")[:80]
        return {"label": label, "n": int(bar.n), "total": int(bar.total), "left_s": remaining_s}
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return None  # It has no total, or has only begun.
