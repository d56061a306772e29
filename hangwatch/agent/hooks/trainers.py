"""Records whether the trainers of transformers and Lightning reached their `max_steps`.

A trainer that stopped on purpose is told apart from one that ran out of data.
"""

from __future__ import annotations

from .. import process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _trained(trainer: Any, *args: Any, **kwargs: Any) -> None:
    plans, state = process.tracker.plans, trainer.state
    # The trainer also sets its stop flag when an epoch has no samples, which is not on purpose.
    ran_out = plans.epoch_was_empty or not trainer.control.should_training_stop
    plans.declare(int(state.global_step), int(trainer.args.max_steps), ran_out)


def watch_transformers(module: Any) -> None:
    """Record the result of `Trainer.train` when it returns."""
    observe(module.Trainer, "train", after=_trained)


def _fitted(trainer: Any, *args: Any, **kwargs: Any) -> None:
    ran_out = not (trainer.should_stop or trainer.interrupted)
    process.tracker.plans.declare(int(trainer.global_step), int(trainer.max_steps), ran_out)


def watch_lightning(module: Any) -> None:
    """Record the result of `Trainer.fit` when it returns."""
    observe(module.Trainer, "fit", after=_fitted)
