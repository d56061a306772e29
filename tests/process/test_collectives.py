"""Mismatches and cycles in real jobs, in each parallel layout.

`scripts/other-versions` runs this file on the oldest and the newest torch too.
"""

import os

import pytest
from jobs import (
    KILL,
    PACED_WORLD,
    QUICK,
    WORLD,
    blamed,
    forked,
    on_both_backends,
    summary,
    torch_release,
    torchrun,
)

MESH = """\
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
"""


def since(*release):
    return pytest.mark.skipif(torch_release() < release, reason=f"needs torch {release} or later")


@on_both_backends
def test_in_a_group_of_two_the_other_replica_tells_who_is_right(job):
    job.write(
        PACED_WORLD,
        MESH,
        """\
        for step in range(9):
            if rank == 3 and step == 4:
                dist.broadcast(torch.ones(4), 2, mesh.get_group("tp"))  # here
            dist.all_reduce(torch.ones(4), group=mesh.get_group("tp"))
            dist.all_reduce(torch.ones(4), group=mesh.get_group("dp"))
            torch.ones(1).item()
            hangwatch.step()
        """,
    )
    incident = job.start(forked(4), []).verdict()
    assert summary(incident) == ("collective_mismatch", "train", [(3, job.line())])
    name = 'mesh dimension "tp"' if torch_release() >= (2, 5) else 'group "'
    assert incident["proven"] and name in incident["headline"] and "[2-3]" in incident["headline"]


@on_both_backends
def test_a_skipped_all_reduce_is_traced_back_from_the_hang(job):
    job.write(
        PACED_WORLD,
        """\
        for step in range(300):
            if not (rank == 1 and step == 7):
                dist.all_reduce(torch.ones(4))  # skipped
            hangwatch.step()
        dist.barrier()  # here
        """,
    )
    incident = job.start(forked(3), []).verdict()
    assert summary(incident) == ("collective_mismatch", "train", [(1, job.line())])
    assert incident["parting"]["rows"][-1][0] == "#8"
    where = f"train.py:{job.line('skipped')}"
    assert f"Rank 1 skipped the all_reduce at {where} that ranks 0,2 made in step 7." in job.stderr


def test_a_parting_that_has_left_the_journal_is_said_to_be_unknown(job):
    job.write(
        WORLD, "train(9)\nhangwatch.step() if rank else train(1)\ntrain(4500)\ndist.barrier()\n"
    )
    job.start(forked(2), [])
    # On a busy machine, so many tiny steps may show a slowdown first.
    [incident] = job.until(lambda: [i for i in job.incidents() if i["proven"]], "a proof")
    assert incident["parting"] is None and "have left the journal" in " ".join(incident["unknown"])


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (
            "all_reduce(torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)",
            "f32[4] max",
        ),
        ("all_reduce(torch.ones(4, dtype=torch.int32 if odd else torch.float32))", "i32[4]"),
        ("broadcast(torch.ones(8 if odd else 4), 0)", "f32[8] root 0"),
    ],
)
def test_a_mismatch_that_yields_wrong_data_is_reported_once_and_ends_nothing(job, call, shown):
    if "ReduceOp" in call and torch_release() < (2, 4):
        pytest.skip("this torch does not tell a call's reduce op")
    job.write(
        WORLD,
        f"""\
        for step in range(200):
            odd = rank == 2 and step % 50 == 5
            dist.{call}  # here
            hangwatch.step()
            time.sleep(0.02)
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    assert job.start(forked(3), KILL).wait() == 0
    [incident] = job.incidents()
    assert summary(incident) == ("collective_mismatch", "train", [(2, job.line())])
    assert job.said[0].startswith("hangwatch: WRONG DATA in train, step 5: rank 2 called")
    assert shown in job.said[0] and incident["silent"]


@on_both_backends
def test_wrong_data_in_the_last_call_of_a_job_is_reported(job):
    kind = "torch.int32 if rank == 0 else torch.float32"
    job.write(
        PACED_WORLD,
        f"train()\ndist.all_reduce(torch.ones(1, dtype={kind}))  # here\ndist.barrier()\n",
    )
    assert job.start(torchrun(3), []).wait() == 0
    assert [blamed(incident) for incident in job.incidents()] == [[(0, job.line())]]


@on_both_backends
def test_a_root_that_differs(job):
    job.write(
        PACED_WORLD, "train()\ndist.broadcast(torch.ones(4), int(rank == 2))  # here\ntrain()\n"
    )
    incident = job.start(forked(3), []).verdict()
    assert summary(incident) == ("collective_mismatch", "train", [(2, job.line())])


@on_both_backends
def test_a_ring_of_receives_is_shown_as_a_cycle(job):
    job.write(PACED_WORLD, "train()\ndist.recv(torch.ones(1), (rank + 1) % 3)  # here\n")
    incident = job.start(forked(3), []).verdict()
    assert summary(incident) == ("deadlock", "train", [(rank, job.line()) for rank in range(3)])
    rows = [(row[0], row[2]) for row in incident["calls"]["rows"]]
    assert sorted(rows) == [(f"rank {rank}", f"rank {(rank + 1) % 3}") for rank in range(3)]


def test_a_stage_that_leaves_out_its_half_of_a_batch_of_messages(job):
    job.write(
        WORLD,
        """\
        for step in range(9):
            ops = [dist.P2POp(dist.irecv, torch.ones(4), (rank - 1) % 3)]
            if rank == 1 and step == 4:
                time.sleep(999)  # here
            ops.append(dist.P2POp(dist.isend, torch.ones(4), (rank + 1) % 3))
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            hangwatch.step()
        """,
    )
    assert summary(job.start(forked(3)).verdict()) == ("lagging_rank", "train", [(1, job.line())])


@on_both_backends
def test_groups_made_in_another_order(job):
    job.write(
        PACED_WORLD,
        """\
        train()
        if rank != 2:
            dist.new_group([0, 1])
        dist.barrier(dist.new_group([0, 1, 2]))  # here
        """,
    )
    # On NCCL new_group meets nobody, so the ranks block in the barrier, which proves nothing.
    incident = job.start(forked(3), [] if job.backend == "gloo" else QUICK).verdict()
    assert summary(incident) == ("deadlock", "train", [(2, job.line())])
    if job.backend == "gloo":
        assert incident["proven"] and "on every rank" in incident["advice"][0]


def test_a_group_that_is_destroyed_holds_nobody(job):
    job.write(
        WORLD,
        """\
        pair = dist.new_group([0, 1])
        train()
        if rank == 0:
            work = dist.irecv(torch.ones(1), 1, pair)
        dist.destroy_process_group(pair)
        for _ in torch.utils.data.DataLoader(range(30 * (rank == 0))):
            time.sleep(0.2)
        dist.barrier()
        os._exit(0)
        """,
    )
    job.start(forked(2), KILL).assert_healthy()


MODEL = "net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))\n"
LOOP = """\
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(9):
    if rank == 1 and step == 3:
        time.sleep(999)  # here
    net(torch.ones(2, 8)).sum().backward()
    optimizer.step()
"""
WRAPPERS = {
    "ddp": "net = torch.nn.parallel.DistributedDataParallel(net)",
    "fsdp1": """\
from torch.distributed.fsdp import FullyShardedDataParallel
net = FullyShardedDataParallel(net, device_id=torch.device("cpu"))""",
    "fsdp2 and tensor parallel": MESH
    + """\
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel as tp
tp.parallelize_module(net, mesh["tp"], {"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel()})
fully_shard(net, mesh=mesh["dp"])""",
}


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("ddp", 2),
        pytest.param("fsdp1", 2, marks=since(2, 6)),
        pytest.param("fsdp2 and tensor parallel", 4, marks=since(2, 6)),
    ],
)
def test_waits_lead_to_the_one_rank(job, layout, ranks):
    job.write(WORLD, MODEL, WRAPPERS[layout], "\n", LOOP)
    options = ["--timeout=train=8s"]
    incident = job.start(forked(ranks, "torch._dynamo"), options).verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert (incident["step"], len(incident["waiting"])) == (3, ranks - 1)


ODD_CALL = "train()\ndist.barrier() if rank == 1 else train()  # here\n"


@on_both_backends
def test_without_the_hook_a_lagging_rank_is_still_named(job):
    job.write(PACED_WORLD, "train()\nif rank == 1:\n    time.sleep(999)  # here\ntrain()\n")
    incident = job.start(forked(3), ["--timeout=train=3s", "--collectives=recorder"]).verdict()
    assert summary(incident) == ("lagging_rank", "train", [(1, job.line())])
    assert "#4" in incident["headline"]


# As on a busy node: the call that makes the majority is not there at the first asking.
ONE_SLOW_ANSWER = """\
from _hangwatch_agent import flight
def slow(*args, dump=flight.dump, delays=[2.0] * (rank == 2), **kwargs):
    time.sleep(delays.pop() if delays else 0)
    return dump(*args, **kwargs)
flight.dump = slow
"""


@since(2, 8)
@on_both_backends
def test_without_the_hook_flight_recorder_shows_the_mismatch(job):
    hooked = 'torch._C._dispatch_has_kernel_for_dispatch_key("c10d::reduce_", "BackendSelect")'
    job.write(PACED_WORLD, f"assert not {hooked}\n", ONE_SLOW_ANSWER, ODD_CALL)
    incident = job.start(torchrun(3), ["--timeout=train=3s", "--collectives=recorder"]).verdict()
    assert summary(incident) == ("collective_mismatch", "train", [(1, job.line())])


@pytest.mark.parametrize(
    "disguise",
    ["torch.__version__ = '3.1.0'", "del torch._C._dispatch_keyset_full_after"],
    ids=["too new", "changed"],
)
def test_an_unknown_torch_degrades_with_one_warning(job, disguise):
    job.write(f"import torch; {disguise}\n", WORLD, "train()\ndist.destroy_process_group()\n")
    assert (job.start(torchrun(2)).wait(), job.incidents()) == (0, [])
    [line] = job.said
    assert "Flight Recorder is used alone" in line


@pytest.mark.skipif("TEST_TORCH_PYTHON" in os.environ, reason="needs the CPU build of torch")
def test_replays_of_a_cuda_graph_are_progress(job):
    # Without a GPU only the native method beneath torch's own is missing.
    job.write(
        WORLD,
        """\
        train()
        torch._C._CUDAGraph.replay = lambda self: time.sleep(0.2)
        graph = object.__new__(torch.cuda.CUDAGraph)
        graph._tracker = None
        for _ in range(35):
            graph.replay()
        """,
    )
    job.start(forked(1), KILL).assert_healthy()


@since(2, 16)
def test_the_status_of_the_new_recorder_is_read_for_the_right_group(job):
    job.write(
        WORLD,
        """\
        from _hangwatch_agent import flight
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
        for number, group in enumerate(groups, 100):
            flight.add_group(number, group.group_name, group._get_backend(torch.device("cpu")))
        if rank == 0:
            pending = [dist.all_reduce(torch.ones(1), group=groups[2], async_op=True) for _ in "ab"]
            flight.by_channel[101].queue.catch_up(1)
            flight.by_channel[102].queue.catch_up(2)
            print(flight.read()[0], flush=True)
        time.sleep(999)
        """,
    )
    job.start(torchrun(2), []).printed("\n")
    assert job.stdout == "[(101, 1, None, None), (102, 2, 0, None)]\n"
