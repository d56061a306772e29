"""Everything that the user reads about a verdict: its wording, its text, its files and its page."""

from hangwatch.report.wording import render

__all__ = ["render"]
