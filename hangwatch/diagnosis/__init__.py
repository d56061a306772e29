"""From a snapshot to a verdict, with no I/O and no clock, so a saved snapshot replays exactly."""

from hangwatch.diagnosis.verdict import (
    diagnose,
    early_exit,
    explain_trend,
    may_prove,
    merged_stacks,
    wrong_data,
)

__all__ = ["diagnose", "early_exit", "explain_trend", "may_prove", "merged_stacks", "wrong_data"]
