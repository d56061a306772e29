"""A real rank that spins with the GIL is named at its timeout, which is no incident."""

from jobs import WORLD, forked


def test_a_spinning_rank_is_named_while_its_peer_waits(job):
    job.write(
        WORLD,
        """\
        train()
        if rank == 1:
            sum(range(10**15))  # here
        dist.barrier()
        """,
    ).start(forked(2), ("--timeout=6s", "--timeout=startup=2m", "--on-hang=kill"))
    job.until(lambda: "counts as hung" in job.stderr, "the notice")
    assert (job.process.poll(), job.incidents()) == (None, [])
    [line] = [line for line in job.stderr.splitlines() if "counts as hung" in line]
    assert f"rank 1 is busy at train.py:{job.line()} " in line
    assert "rank 0 waits for it" in line
