"""Real jobs in which other threads than the main one make collectives."""

from jobs import PACED_WORLD, blamed, forked, on_both_backends


def test_an_asynchronous_save_that_races_with_a_barrier_is_named_at_its_line(job):
    job.write(
        PACED_WORLD,
        """
        import torch.distributed.checkpoint as dcp
        class Planner(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                if rank:
                    await_call(calls + 1)
                return super().create_local_plan()
        def await_call(number):
            while dist.group.WORLD._get_sequence_number_for_group() < number:
                time.sleep(0.01)
        train()
        calls = dist.group.WORLD._get_sequence_number_for_group()
        dcp.async_save({"w": torch.ones(2)}, checkpoint_id="saved", planner=Planner())  # here
        if not rank:
            await_call(calls + 1)
        dist.barrier()
        """,
    ).start(forked(2, "torch.distributed.checkpoint"))
    incident = job.verdict()
    assert incident["kind"] == "collective_mismatch"
    assert 'two threads race on group "default"' in incident["headline"]
    assert (0, job.line()) in blamed(incident)
    assert "process_group=" in incident["advice"][0]


@on_both_backends
def test_a_cycle_through_a_future_blames_the_rank_that_skipped_the_job(job):
    job.write(
        PACED_WORLD,
        """
        from concurrent.futures import ThreadPoolExecutor
        side, pool = dist.new_group(), ThreadPoolExecutor(1, "metrics")
        def report():
            dist.all_reduce(values := torch.ones(2), group=side)  # call
            return values.tolist()
        pool.submit(report).result()
        train()
        if rank != 1:
            pool.submit(report).result()
        dist.barrier()  # here
        """,
    ).start(forked(3))
    incident = job.verdict()
    assert (incident["kind"], blamed(incident)) == ("deadlock", [(1, job.line())])
    assert not incident["proven"] and "thread metrics_0" in job.stderr
    page = job.folder / "out/incident-0001.html"
    job.until(page.exists, "the page")
    assert f"train.py:{job.line('call')}, thread metrics_0" in page.read_text()
