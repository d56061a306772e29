"""Turns a snapshot into a verdict.

There is no I/O and no clock here, so a saved snapshot gives the same verdict again. There are no
sentences either: `hangwatch.report.render` words the verdict. Start reading at `rules/`.
"""

from hangwatch.diagnosis.verdict import (
    diagnose,
    early_exit,
    explain_trend,
    may_prove,
    merged_stacks,
    wrong_data,
)

__all__ = ["diagnose", "early_exit", "explain_trend", "may_prove", "merged_stacks", "wrong_data"]
