"""A rank's tick: notes from the agent's thread what no hook reports."""

from __future__ import annotations

import gc
import os
import sys
import time

from . import flight, layout, phases, places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .rank import RankAgent

TICK_S = 0.2
_PR_SET_PTRACER = 0x59616D61


class RankSampler:
    def __init__(self, rank: RankAgent) -> None:
        self._rank = rank
        self._modules = 0
        self._graphs = 0
        self._compiling = False
        self._positions: dict[int, float] = {}
        self._bar: dict[str, object] | None = None
        self._ptracer_set = False

    def tick(self) -> None:
        rank = self._rank
        if len(sys.modules) > self._modules:
            self._modules = len(sys.modules)
            rank.tracker.progress()
            rank.publish()
            self._allow_ptrace()
        since = (rank.epoch, rank.tracker.steps)
        frames = places.current_frames()
        main = frames.pop(rank.endpoint.main_thread, None)
        stack = places.rows(main)
        self._follow_script(main)
        # A checkpoint may be written by another thread, while the main one waits for it.
        transferring = any(
            phases.TRANSFERRING in phases.read(places.rows(f))[1] for f in frames.values()
        )
        del frames, main  # They hold the job's locals.
        phase, flags = phases.read(stack)
        # Before the first step, this tells a world that waits from one that merely idles.
        if (
            flight.nccl_groups
            and not rank.tracker.counters[layout.STEP]
            and any(flight.outstanding().values())
        ):
            flags.add(phases.COMMUNICATING)
        if phase is not None or flags & {phases.COMPILING, phases.IN_JOIN}:
            rank.tracker.clock.disturbed = True
        self._follow_compiler(phases.COMPILING in flags)
        self._follow_bars()
        if rank.poller is not None:
            rank.poller.poll(rank)
        rank.tracker.check_evaluation()
        sample = {
            "at": time.monotonic(),
            "since": since,
            "phase": phase,
            "flags": sorted(flags | {phases.TRANSFERRING} if transferring else flags),
            "place": places.brief(stack, rank.code),
            "bar": self._bar,
            # Counted and not timed: a callback of the collector would swallow a Ctrl-C.
            "collections": gc.get_stats()[-1]["collections"],
        }
        rank.journal.put(layout.SAMPLE_SLOT, sample)

    def _follow_script(self, frame: FrameType | None) -> None:
        """The script is over once its frame has left the main thread's stack, and has ended."""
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
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        graphs = counters.get("stats", {}).get("unique_graphs", 0)
        if graphs != self._graphs or (self._compiling and not compiling):
            self._rank.tracker.progress()
        self._graphs, self._compiling = graphs, compiling

    def _follow_bars(self) -> None:
        """Sees bars that are moved by setting `n`, and how long the moving one has to go."""
        tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        try:
            bars = list(getattr(tqdm, "_instances", ()))
        except RuntimeError:
            return  # A bar was opened just now.
        positions = {id(bar): getattr(bar, "n", 0) for bar in bars}
        if positions.keys() != self._positions.keys():
            self._bar = None
        for bar in bars:
            if positions[id(bar)] != self._positions.get(id(bar), positions[id(bar)]):
                self._rank.tracker.progress()
                self._bar = _describe_bar(bar)
        self._positions = positions

    def _allow_ptrace(self) -> None:
        """Under Yama, let the relay's py-spy read this process. Elsewhere the call fails."""
        # Only once the job has loaded ctypes itself, as torch does: a second thread must not
        # import it, or a fork could inherit the import lock held.
        ctypes = sys.modules.get("ctypes")
        if hasattr(ctypes, "pythonapi") and not self._ptracer_set:
            try:
                owner = int(os.readlink(f"{self._rank.run_dir}/owner"))
            except (OSError, ValueError):
                return  # The keeper is still starting.
            self._ptracer_set = True
            library: Any = ctypes
            library.CDLL(None).prctl(_PR_SET_PTRACER, library.c_ulong(owner), 0, 0, 0)


def _has_ended(frame: FrameType) -> bool:
    """A stack may break off short of it: at a generator that has just yielded, or a greenlet."""
    try:
        frame.clear()  # The only way to ask. A module's frame has no variables of its own to lose.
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
