"""DeepSpeed's own step count: under ZeRO the optimizer steps once for each parameter group."""

from __future__ import annotations

from .. import process
from ..safety import observe
from . import dynamo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _count(engine: Any, *args: Any, **kwargs: Any) -> None:
    process.tracker.engine_step(int(engine.global_steps))


def watch_engine(module: Any) -> None:
    observe(module.DeepSpeedEngine, "_take_model_step", _count, _count)
    dynamo.skip_agent()
