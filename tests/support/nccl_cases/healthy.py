"""Programs for GPUs that have nothing wrong. Those that look stalled outlast their timeout."""

from textwrap import dedent

from .case import DDP, GRAPH, INIT, MESH, NET, PIPELINE, TRAIN, Case

END = "dist.destroy_process_group()\n"


def healthy(start, rest, **others):
    return Case(start + dedent(rest) + END, **others)


HEALTHY = {
    "a mesh": healthy(MESH, "train(12)\n", ranks=4, timeout_s=30),
    "a pipeline": healthy(PIPELINE, "train(12)\n", timeout_s=30),
    "every kind of call": healthy(
        DDP,
        """\
        for root in range(size):
            train(1)
            rows = list(ones(size, 5)) if rank == root else None
            dist.gather(ones(5), rows, root)
            dist.scatter(ones(5), rows, root)
            dist.reduce(ones(5), root)
            dist.reduce_scatter(ones(5), list(ones(size, 5)))
            dist.all_gather([ones(2 + peer) for peer in range(size)], ones(2 + rank))
            dist.all_to_all_single(ones(6), ones(size * (1 + rank)), [1, 2, 3], [1 + rank] * size)
            dist.all_gather_object(names := [None] * size, "name" * rank)
            assert names == ["", "name", "namename"]
            with dist._coalescing_manager():
                dist.all_reduce(ones(2)), dist.all_reduce(ones(3))
            works = [dist.broadcast(ones(5), peer, async_op=True) for peer in range(size)]
            for work in works:
                work.wait()
            time.sleep(1)  # so that the calls are compared while the job runs
        dist.barrier()
        """,
        timeout_s=30,
    ),
    "ranks that have joined shadow the last": healthy(
        DDP,
        """\
        with net.join():
            for _ in outlast_the_timeout() if rank == 0 else range(3):
                train(1)
                time.sleep(0.2)
        """,
    ),
    "a GPU works through a long queue": healthy(
        DDP,
        """\
        train()
        for _ in outlast_the_timeout(turn_s=0.9) if rank == 2 else ():
            for _ in range(60):
                torch.cuda._sleep(30_000_000)
            torch.cuda.synchronize()
        dist.barrier()
        train()
        """,
    ),
    "a slow checkpoint behind a barrier": healthy(
        DDP,
        """\
        train()
        with open(f"shard-{rank}", "wb", buffering=0) as file:
            for _ in outlast_the_timeout() if rank == 2 else ():
                file.write(b"w" * 500_000)
                time.sleep(0.2)
        dist.barrier()
        train()
        """,
    ),
    "replays of a captured call": healthy(
        GRAPH,
        """\
        import hangwatch
        hangwatch.step()
        serve(len(outlast_the_timeout()), pause_s=0.2)
        graph.reset()
        """,
    ),
    "a whole step is captured slowly and replayed": healthy(
        INIT + NET + TRAIN,
        """\
        def average(*unused):
            for weight in net.parameters():
                dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        optimizer.register_step_pre_hook(average)
        with torch.cuda.stream(torch.cuda.Stream()):
            train()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            train(1, read=False)
            time.sleep(2)
        for _ in outlast_the_timeout():
            time.sleep(0.2)
            graph.replay()
            torch.cuda.synchronize()
        graph.reset()
        """,
        timeout_s=5,
    ),
    "a compiled function with a collective": healthy(
        INIT + NET + TRAIN,
        """\
        from torch.distributed import _functional_collectives as functional
        # Without a GPU, Inductor would spend a minute in the C++ compiler.
        @torch.compile(fullgraph=True, backend="inductor" if ones(1).is_cuda else "aot_eager")
        def norm(values):
            return functional.all_reduce(values.square().sum(), "sum", dist.group.WORLD).sqrt()
        for _ in range(6):
            train(1)
            norm(ones(9)).item()
        """,
        ranks=2,
        timeout_s=30,
    ),
}
