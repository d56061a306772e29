"""How much the relays are to send, so that the coordinator's work hardly grows with the job."""

import math

from hangwatch.coordinator.core.worlds import World
from hangwatch.model.settings import Settings
from hangwatch.transport.wire import SendPolicy

BEATS_PER_S = 2048  # So a job of up to this many ranks sends every heartbeat whole.
_STEPS_PER_S = 4096
_SLOWER_PULSE = 2**16
_LEAST_QUIET_S = 2.0
_PATIENCE_S = 12.0  # at 131,072 ranks


def of_job(worlds: list[World], settings: Settings) -> SendPolicy:
    largest = max(worlds, key=lambda world: world.size, default=None)
    if largest is None or largest.size <= BEATS_PER_S:
        return SendPolicy()
    step_s = largest.pace.longest_step_s() or 1.0
    halves = (timeout / 2 for timeout in settings.timeout.values() if isinstance(timeout, float))
    return SendPolicy(
        heartbeat_s=largest.size / BEATS_PER_S,
        stride=2 ** max(0, math.ceil(math.log2(largest.size / _STEPS_PER_S / step_s))),
        quiet_s=min([float(math.ceil(max(_LEAST_QUIET_S, 2 * step_s))), *halves]),
        extra_timeout_s=_PATIENCE_S * min(1.0, largest.size / 2**17),
        keepalive_s=1.0 if largest.size <= _SLOWER_PULSE else 2.0,
    )
