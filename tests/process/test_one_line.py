"""The agent tells what a line is doing, where one line does several things."""

from jobs import WORLD, forked, summary


def test_a_sleep_after_a_call_on_the_same_line_is_not_communication(job):
    code = "train()\ndist.barrier(async_op=True).wait(); time.sleep(999)  # here\n"
    job.write(WORLD, code).start(forked(2))
    assert summary(job.verdict()) == ("all_stalled", "train", [(0, job.line()), (1, job.line())])
