"""Follows optimizer steps, batches, backward passes and evaluation in torch."""

from __future__ import annotations

import _thread
import os
import sys
import weakref

from .. import backward, flight, layout, phases, places, process
from .. import gpu_watch as gpu_watch  # Loaded here for the sampler, which must not import.
from ..safety import compiler, note_fault, observe
from . import c10d, gil, graphs, resuming

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _on_main_thread() -> bool:
    return process.endpoint is not None and process.endpoint.main_thread == _thread.get_ident()


def _note_error(error: BaseException | None) -> None:
    if error is not None and process.rank is not None and _on_main_thread():
        process.rank.exits.error_passes(error)


def watch_torch(torch: Any) -> None:
    """Install all the hooks that need only `import torch`."""

    def stepped(*args: Any) -> None:
        if not compiler.is_tracing():
            try:
                process.tracker.optimizer_step()
                if process.rank is not None:
                    c10d.note_gpu(process.rank)
            except Exception as error:
                note_fault(error)

    tuner = gil.SwitchIntervalTuner()

    def backward_begins(*args: Any, **kwargs: Any) -> None:
        backward.begins(sys._getframe(2))  # Skip this function and its wrapper.
        process.tracker.backward()
        if process.rank is not None and process.rank.recorded is not None:
            process.rank.recorded.backward_begins(sys._getframe(2))
        tuner.backward_begins()

    def backward_over(*args: Any, **kwargs: Any) -> None:
        backward.ends()
        tuner.backward_ends()

    def backward_failed() -> None:
        backward_over()
        _note_error(sys.exc_info()[1])

    def out_of_memory(error: BaseException, *args: Any) -> None:
        _note_error(error)

    wanted = [0, 0]  # The id of the last iterator asked for a batch, and its batches until then.

    def batch_requested(iterator: Any) -> None:
        if _on_main_thread():
            process.tracker.batch_requested(torch.is_grad_enabled())
            process.tracker.clock.workers = int(getattr(iterator, "_num_workers", 0))
            wanted[:] = id(iterator), getattr(iterator, "_num_yielded", 1)

    def no_batch() -> None:
        if not isinstance(sys.exc_info()[1], StopIteration):
            _note_error(sys.exc_info()[1])
        elif _on_main_thread():
            process.tracker.loader_exhausted(*wanted)

    def batch_fetched(iterator: Any) -> None:
        if _on_main_thread():
            process.tracker.batch_fetched(id(iterator), first=not wanted[1])
        else:
            process.tracker.progress()

    def evaluated(model: Any) -> None:
        if not _on_main_thread():
            return
        # Ignore a frozen model, which can enter eval mode at any time, and a call whose stack
        # already shows a phase.
        trainable = any(parameter.requires_grad for parameter in model.parameters())
        if trainable and phases.read(places.rows(sys._getframe()))[0] is None:
            process.tracker.model_evaluated(weakref.ref(model))

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)
    observe(torch.autograd, "_engine_run_backward", backward_begins, backward_over, backward_failed)
    # Jobs catch this error to skip a batch, and nothing else shows one from a forward pass.
    observe(torch.cuda.OutOfMemoryError, "__init__", after=out_of_memory)
    os.register_at_fork(after_in_child=tuner.restore)
    os.register_at_fork(after_in_child=backward.forget)
    observe(torch.nn.Module, "eval", after=evaluated)
    iterator = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    observe(iterator, "__next__", batch_requested, batch_fetched, no_batch)
    resuming.watch_torch(torch)
    on_gpu = torch.version.cuda or getattr(torch.version, "hip", None)
    if on_gpu or os.environ.get(layout.COLLECTIVES_VARIABLE) == "recorder":
        flight.turn_on(torch)
    graphs.watch_graphs(torch)
