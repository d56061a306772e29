"""What the agent and the relay report of real ranks on NCCL's stand-in, whatever the verdict."""

import json

import pytest
from jobs import QUICK, WORLD, forked, on_nccl, summary, torchrun, until

pytestmark = on_nccl

GPU_WORLD = (
    WORLD
    + """\
def ones(size=4):
    return torch.ones(size, device="cuda")
"""
)
EAGER_WORLD = GPU_WORLD.replace('init_process_group("gloo"', "init_process_group(device_id=0")
TIMED = (*QUICK, "--gpu-timing", "on")


def saved_states(job):
    """Wait for a verdict, and return the states of the ranks in its snapshot, in order."""
    path = job.folder / "out/snapshot-0001.json"
    job.until(lambda: "Full report" in job.stderr and path.exists(), "a verdict")
    states = json.loads(path.read_text())["ranks"]
    return [states[rank] for rank in sorted(states)]


def by_kind(state, field):
    """Return the values of a field such as `outstanding`, by the kind of their channel."""
    return {key.split("/")[1]: value for key, value in state.get(field, {}).items()}


def user_lines(stack):
    return [frame["line"] for frame in stack if frame.get("user")]


def test_a_call_that_blocks_while_nccl_connects_has_not_finished(job):
    job.write(
        GPU_WORLD,
        """\
        train()
        if rank == 0:
            dist.send(ones(), 2)
        if rank == 1:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), 2)])
        time.sleep(999)
        """,
    )
    *senders, receiver = saved_states(job.start(forked(3)))
    for state in senders:
        # torch's status shows nothing pending, because the call is not enqueued yet.
        assert set(state["outstanding"].values()) != {0}, "the call counts as finished"
        assert by_kind(state, "outstanding") == {"group": 0, "pair": 1}
        assert state["blocked_in"] == [state["calls"][-1]["channel"], 1]
    assert by_kind(receiver, "outstanding") == {"group": 0} and "blocked_in" not in receiver


def test_a_message_is_not_finished_by_a_collective_of_the_same_number(job):
    job.write(
        GPU_WORLD,
        """\
        for _ in range(2):
            (dist.send, dist.recv)[rank](ones(), 1 - rank)
        train(3)
        torch.cuda.synchronize()
        if rank == 1:
            dist.recv(ones(), 0)
            torch.cuda.synchronize()
        time.sleep(999)
        """,
    )
    sender, receiver = saved_states(job.start(forked(2)))
    assert by_kind(sender, "outstanding")["group"] == 0
    assert by_kind(receiver, "outstanding").get("pair", 0) != 0


def test_blocking_wait_set_to_false_is_off(job):
    job.env["TORCH_NCCL_BLOCKING_WAIT"] = "false"
    job.write(GPU_WORLD, "train()\ntime.sleep(999)")
    states = saved_states(job.start(forked(2)))
    assert [by_kind(state, "outstanding") for state in states] == [{"group": 0}] * 2


@pytest.mark.parametrize("collectives", ["hook", "recorder"])
def test_start_events_show_which_gpu_has_not_reached_a_call(job, collectives):
    job.write(
        GPU_WORLD,
        """\
        train()
        if rank == 1:
            torch.cuda._sleep(10**13)
        train(2)
        torch.cuda.synchronize()
        """,
    )
    states = saved_states(job.start(forked(2), (*TIMED, "--collectives", collectives)))
    assert [by_kind(state, "outstanding") for state in states] == [{"group": 2}] * 2
    assert [by_kind(state, "unstarted") for state in states] == [{"group": 1}, {"group": 2}]
    assert states[0]["oldest_open"] in states[0]["outstanding"]


def test_ranks_that_the_watchdog_has_ended_keep_their_last_reading(job):
    job.env |= {"TORCH_NCCL_DESYNC_DEBUG": "1", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}
    job.write(
        GPU_WORLD,
        """\
        import datetime
        train()
        dist.barrier()
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=6))
        else:
            torch.cuda._sleep(10**13)
        train(1)
        torch.cuda.synchronize()
        time.sleep(999)
        """,
    )
    states = saved_states(job.start(torchrun(2), ["--timeout", "2m"]))
    assert [by_kind(state, "outstanding") for state in states] == [{"group": 1}] * 2
    assert [by_kind(state, "unstarted") for state in states] == [{"group": 0}, {"group": 1}]
    assert states[0]["ending"]["thread"] == "native"


def test_calls_and_hooks_on_autograds_thread_belong_to_the_line_of_backward(job):
    job.write(
        GPU_WORLD,
        """\
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.device_mesh import init_device_mesh
        replicated = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
        sharded = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        replicated(ones()).sum().backward()  # replicated
        sharded(ones()).sum().backward()  # sharded
        train()
        value = ones().requires_grad_()
        value.register_hook(lambda gradient: time.sleep(999))  # hook
        value.sum().backward()  # hooked
        """,
    )
    state = saved_states(job.start(forked(2, "torch._dynamo", "torch.distributed.fsdp")))[0]
    sites = [(call["op"], *user_lines(call.get("site", ()))) for call in state["calls"]]
    assert ("all_reduce", job.line("replicated")) in sites
    assert ("reduce_scatter", job.line("sharded")) in sites
    [main] = (thread for thread in state["process"]["threads"] if thread.get("main"))
    assert user_lines(main["stack"])[-2:] == [job.line("hooked"), job.line("hook")]


@pytest.mark.parametrize("call", ["split_group(split_ranks=[[0, 1]])", "new_group([0, 1])"])
def test_with_a_device_id_a_new_group_waits_for_a_rank_that_is_no_member(job, call):
    job.write(
        EAGER_WORLD,
        f"""\
        train()
        if rank == 2:
            time.sleep(999)  # here
        dist.{call}
        """,
    )
    states = saved_states(job.start(forked(3)))
    assert summary(job.verdict()) == ("lagging_rank", "train", [(2, job.line())])
    assert states[0]["calls"][-1]["op"] == call.partition("(")[0]


def test_the_rendezvous_has_torchs_own_default_timeout(job):
    ways = {
        "device_id=0": 600,
        "'NCCL'": 600,
        "dist.Backend.NCCL": 600,
        "'cpu:gloo,cuda:nccl'": 1800,
        "backend='gloo', timeout=datetime.timedelta(seconds=77)": 77,
    }
    job.write(
        """\
        import datetime, json, re, sys, torch.distributed as dist
        journal = sys.modules["_hangwatch_agent.process"].rank.journal
        """,
        *(
            f"dist.init_process_group({way}, store=dist.HashStore(), rank=0, world_size=1)\n"
            "dist.destroy_process_group()\n"
            for way in ways
        ),
        """print(*map(float, re.findall(rb'"timeout_s":([0-9.]+)', journal._map)))\n""",
    )
    job.start().assert_healthy()
    assert list(map(float, job.stdout.split())) == list(ways.values())


def test_replays_and_direct_calls_are_counted_for_each_rank(job):
    communicator = """\
        class PyNcclCommunicator:
            disabled = False
            def all_reduce(self, tensor):
                return tensor
        """
    for package in ("vllm", "sglang/srt"):
        job.write(communicator, name=f"{package}/distributed/device_communicators/pynccl.py")
    job.write(
        GPU_WORLD,
        """\
        sys.path.insert(0, ".")
        from vllm.distributed.device_communicators import pynccl
        from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator
        one, other = pynccl.PyNcclCommunicator(), PyNcclCommunicator()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            one.all_reduce(0)
        for _ in range(2 + rank):
            assert one.all_reduce(7) == other.all_reduce(7) == 7
            graph.replay()
        other.disabled = True
        other.all_reduce(0)
        train()
        time.sleep(999)
        """,
    )
    states = saved_states(job.start(forked(2)))
    assert [(state["replays"], state["direct_calls"]) for state in states] == [(2, 4), (3, 6)]


@pytest.mark.parametrize(
    ("setting", "own", "expected"), [("on", None, "1"), ("off", None, "None"), ("off", "y", "y")]
)
def test_gpu_timing_reaches_a_rank_that_starts_hangwatch_itself(job, setting, own, expected):
    job.env["HANGWATCH_GPU_TIMING"] = setting
    job.env |= {"TORCH_NCCL_ENABLE_TIMING": own} if own else {}
    job.write(
        "import os, hangwatch\nhangwatch.start()\nprint(os.getenv('TORCH_NCCL_ENABLE_TIMING'))"
    )
    job.launch(["python", "train.py"]).assert_healthy()
    assert job.stdout.strip() == expected
    until(lambda: not job.processes(), "the daemon's end")
