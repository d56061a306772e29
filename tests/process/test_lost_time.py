"""Real jobs that lose time to something with a name. Each runs until its verdict is in."""

from jobs import WORLD, forked, summary


def test_a_thread_that_holds_the_gil_is_the_place_and_training_is_not(job):
    job.write(
        WORLD,
        """\
        import json, threading
        def report():
            table = list(range(400_000))
            while True:
                json.dumps(table)  # here
        for step in range(99999):
            if step == 30 and rank == 1:
                threading.Thread(target=report, name="reporter", daemon=True).start()
            for _ in range(10):
                time.sleep(0.008)
            train(1)
        """,
    )
    incident = job.start(forked(2), []).verdict()
    assert summary(incident) == ("straggler", "train", [(1, job.line())])
    assert incident["headline"].startswith("a thread that holds the GIL on rank 1")
    assert "in its thread reporter" in incident["suspects"][0]["details"]


def test_garbage_that_is_collected_in_every_third_step(job):
    del job.env["HANGWATCH_QUIET"]
    job.write(
        """\
        import gc, os, time, hangwatch
        index = [[number] for number in range(1_500_000)]
        for step in range(99999):
            time.sleep(0.02)
            if step % 3 == 0:
                gc.collect()  # here
            hangwatch.step()
            if os.path.exists("out/incident-0001.json"):
                break
        """
    )
    assert job.start(options=[]).wait() == 0
    [incident] = job.incidents()
    assert summary(incident) == ("slowdown", "train", [(0, job.line())])
    assert incident["headline"].startswith("garbage collection on rank 0")
    assert "less often" in incident["advice"][0]
    assert "% to garbage collection" in job.stderr


def test_a_new_shape_in_every_step_is_recompilation_with_dynamos_reason(job):
    job.write(
        """\
        import time, torch, hangwatch
        torch._dynamo.config.cache_size_limit = 256
        def backend(graph, inputs):
            time.sleep(0.4)
            return graph.forward
        double = torch.compile(lambda tokens: 2 * tokens, backend=backend, dynamic=False)
        for step in range(250):
            double(torch.ones(max(step, 25)))  # here
            time.sleep(0.02)
            hangwatch.step()
        """
    )
    incident = job.start(options=[]).verdict()
    assert summary(incident) == ("slowdown", "train", [(0, job.line())])
    assert incident["headline"].startswith("recompilation on rank 0")
    assert "size mismatch" in " ".join(incident["evidence"])


def test_long_steps_that_one_rank_causes_now_and_then(job):
    job.write(
        WORLD,
        """\
        for step in range(99999):
            time.sleep(0.06)
            if step >= 50 and step % 4 == 0 and rank == 1:
                time.sleep(0.8)  # here
            train(1)
        """,
    )
    incident = job.start(forked(2), []).verdict()
    assert summary(incident) == ("straggler", "train", [(1, job.line())])
