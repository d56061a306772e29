"""When a hang is certain enough to end the job for it."""

from hangwatch.model import Stall

PROOF_QUIET_S = 10.0
AUTO_LEAST_S = 480.0  # NCCL's own timeout is 10 minutes.


def allows_action(proven: bool, quiet_s: float, stall: Stall | None, recovers: bool) -> bool:
    """Return whether the `--on-hang` action may be taken.

    `quiet_s` is the time without progress. A job that `recovers`, such as an elastic one with
    restarts left, may replace its failed ranks by itself, so a proof alone does not end it.
    """
    if proven and quiet_s >= PROOF_QUIET_S and not recovers:
        return True
    return stall is not None and allows_for_stall(stall)


def allows_for_stall(stall: Stall) -> bool:
    """Return whether a passed deadline is enough: the user set it, or the stall is very long."""
    return stall.explicit or stall.stalled_for_s >= AUTO_LEAST_S
