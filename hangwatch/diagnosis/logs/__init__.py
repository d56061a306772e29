"""The rules for a log, which leaves much out. They never prove, and in doubt they name nobody.

`story.py` sorts the clues into causes and consequences. `failures.py` has the rules for what broke,
and `timeouts.py` those for whom the ranks waited for.
"""
