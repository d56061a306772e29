"""Real jobs whose calls come from Flight Recorder."""

import json

import pytest
from jobs import PACED_WORLD, forked, on_both_backends, summary, torch_release

pytestmark = pytest.mark.skipif(torch_release() < (2, 8), reason="gloo needs torch 2.8 or later")

# Rank 0 hooks every call, and rank 1 only the rare ones.
MIXED = PACED_WORLD.replace(
    "dist.init_process_group",
    """\
if os.environ["RANK"] == "1":
    os.environ["_HANGWATCH_COLLECTIVES"] = "recorder"
dist.init_process_group""",
)


@on_both_backends
def test_a_recorded_call_reads_as_the_hooked_one_does(job):
    job.write(
        MIXED,
        """\
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1, "metrics")
        def four():
            return torch.ones(4)
        def both(root=None):
            return [four(), four()] if root in (None, rank) else None
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(3):
            model(torch.ones(2)).sum().backward()
            dist.all_reduce(four(), dist.ReduceOp.MAX)
            dist.broadcast(four(), 1)
            dist.reduce(four(), 1)
            dist.barrier()
            dist.all_gather(both(), four())
            dist.all_gather_into_tensor(torch.ones(8), four())
            dist.reduce_scatter(four(), both())
            dist.reduce_scatter_tensor(four(), torch.ones(8))
            dist.send(four(), 1) if rank == 0 else dist.recv(four(), 0)
            dist.gather(four(), both(step % 2), step % 2)
            dist.scatter(four(), both(step % 2), step % 2)
            if dist.get_backend() == "gloo":
                dist.monitored_barrier()
            dist.all_to_all_single(four(), four())
            pool.submit(dist.all_reduce, four()).result()
            train(1)
        dist.broadcast(four(), 0) if rank else dist.all_reduce(four())  # here
        torch.ones(1).item()
        """,
    )
    incident = job.start(forked(2, "torch._dynamo"), ["--collectives=hook"]).verdict()
    assert incident["proven"]
    assert summary(incident) == ("collective_mismatch", "train", [(r, job.line()) for r in (0, 1)])
    ranks = json.loads((job.folder / "out/snapshot-0001.json").read_text())["ranks"]
    hooked, recorded = (
        [
            [call.get(field) for field in ("seq", "op", "step", "site", "thread")]
            for call in ranks[rank]["calls"][:-1]
            if "/pair/" not in call["channel"]
        ]
        for rank in "01"
    )
    assert recorded == hooked and len(hooked) > 40
    assert sum(call.get("recorded", False) for call in ranks["1"]["calls"]) > 30


def test_the_place_where_the_ranks_parted_is_found_without_importing_anything(job):
    job.write(
        PACED_WORLD,
        """\
        sys.addaudithook(lambda event, args: event == "import" and print(args[0], flush=True))
        for step in range(20):
            if not (rank == 1 and step == 7):
                dist.all_reduce(torch.ones(4))  # skipped
            hangwatch.step()
        dist.barrier()
        """,
    )
    incident = job.start(forked(2), ["--collectives=recorder"]).verdict()
    assert (incident["kind"], incident["proven"]) == ("collective_mismatch", True)
    where = f"train.py:{job.line('skipped')}"
    assert f"Rank 1 skipped the all_reduce at {where} that rank 0 made in step 7." in job.stderr
    assert "torch._inductor" not in job.stdout


@on_both_backends
def test_heartbeats_show_which_rank_has_another_open_call(job):
    job.write(
        PACED_WORLD,
        """\
        train(3)
        dist.broadcast(torch.ones(4), 0) if rank == 1 else dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(8 + rank))
        torch.ones(1).item()
        """,
    )
    job.start(forked(3), ["--collectives=recorder"]).verdict()
    ranks = json.loads((job.folder / "out/snapshot-0001.json").read_text())["ranks"]
    [first], [odd], [third] = (ranks[rank]["beat"]["open_marks"] for rank in "012")
    assert first == third != odd and first >> 32 == odd >> 32
