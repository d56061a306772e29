"""A rank stops at a real debugger, with a person to answer it or with nobody."""

import os
import time

from jobs import KILL, WORLD, summary, torchrun

STOPS = """\
train()
if rank == 1:
    breakpoint()  # here
train()
"""


def test_a_person_at_a_terminal_may_take_longer_than_the_timeout(job):
    ours, theirs = os.openpty()
    job.write(WORLD, STOPS).start(torchrun(2), KILL, stdin=theirs)
    job.until(lambda: job.said, "the line about the debugger")
    time.sleep(5)
    os.write(ours, b"continue\n")
    assert (job.wait(), job.incidents()) == (0, [])
    [line] = job.said
    assert "rank 1 has stopped in pdb at train.py:" in line
    os.close(ours), os.close(theirs)


def test_a_breakpoint_that_nobody_can_answer_is_a_hang(job):
    incident = job.write(WORLD, STOPS).start(torchrun(2)).verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert "forgotten breakpoint" in incident["headline"]
