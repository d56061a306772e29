"""Takes the step count from DeepSpeed's engine.

Counting optimizer steps would be wrong under ZeRO, which steps once for each parameter group.
"""

from __future__ import annotations

from .. import process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _count(engine: Any, *args: Any, **kwargs: Any) -> None:
    process.tracker.engine_step(int(engine.global_steps))


def watch_engine(module: Any) -> None:
    """Read `global_steps` before and after each of the engine's steps."""
    observe(module.DeepSpeedEngine, "_take_model_step", _count, _count)
