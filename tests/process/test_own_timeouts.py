"""Calls that end by their own timeout: the job may catch the error and go on, or die of it."""

from jobs import WORLD, forked, summary


def test_a_job_that_catches_its_timeouts_is_left_alone(job):
    job.write(
        WORLD,
        """\
        from contextlib import suppress
        from datetime import timedelta
        probed, listened, extras = (dist.new_group() for _ in range(3))
        dist.barrier(extras)
        soon = timedelta(seconds=2.5)
        dist.distributed_c10d._set_pg_timeout(soon, extras)
        for probe in (
            lambda: dist.monitored_barrier(probed, soon),
            lambda: dist.irecv(torch.ones(1), 1, listened).wait(soon),
            lambda: dist.all_reduce(torch.ones(1), group=extras),
        ):
            train()
            with suppress(RuntimeError):
                if rank == 0:
                    probe()
        train()
        with suppress(RuntimeError):  # By the counts, this pairs with the call that timed out.
            dist.all_reduce(torch.ones(5), group=extras)
        train(30)
        """,
    )
    job.start(forked(2), ["--on-hang", "kill"]).assert_healthy()


def test_a_mismatch_that_its_timeout_ends_is_still_explained(job):
    job.write(
        WORLD,
        """\
        from datetime import timedelta
        group = dist.new_group()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
        train()
        if rank == 1:
            dist.broadcast(torch.ones(4), 0, group)  # here
        dist.all_reduce(torch.ones(4), group=group)
        """,
    )
    assert job.start(forked(3), []).wait() != 0
    [incident] = job.incidents()
    assert summary(incident) == ("collective_mismatch", "train", [(1, job.line())])
