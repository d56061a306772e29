"""The stand-in for NCCL has the traits for which other tests rely on it. hangwatch does not run."""

import signal

from jobs import forked, on_nccl, torchrun

pytestmark = on_nccl

# Ranks order their steps with `tell` and `hear`, which do not use the stand-in.
START = """\
import os, pickle, sys, threading, time
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
def until(condition):
    while not condition():
        time.sleep(0.02)
def tell(word):
    open(word, "w").close()
def hear(word):
    until(lambda: os.path.exists(word))
def recorder():
    return pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(True, False, False))
def status(row="0"):
    numbers = recorder()["pg_status"].get(row)
    return numbers and tuple(numbers.values())  # enqueued, started, completed
def task(thread_id, part):
    return open(f"/proc/self/task/{thread_id}/{part}").read()
def spins(thread_id):
    return all(task(thread_id, "stat").rsplit(") ")[1][0] == "R" for _ in range(20))
def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
def innermost(thread):
    return sys._current_frames()[thread.ident].f_code.co_name
"""
WORLD = START + 'dist.init_process_group("nccl")\ndist.barrier()\n'


def passes(job, command):
    return job.launch(command).wait() == 0


def test_init_meets_nobody_and_first_calls_block_the_host(job):
    job.write(
        START,
        """\
        if rank == 0:
            dist.init_process_group("nccl")
            first = in_thread(dist.all_reduce, torch.ones(1))
            until(dist.group.WORLD._get_sequence_number_for_group)
            until(lambda: spins(first.native_id))
            assert first.is_alive() and (status(), recorder()["entries"]) == (None, [])
            tell("connecting")
            first.join()
            until(lambda: status() == (1, -1, 1))
        else:
            hear("connecting")
            dist.init_process_group("nccl")
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

        store = "file://" + os.path.abspath("store")
        def init():
            dist.init_process_group(init_method=store, rank=rank, world_size=2, device_id=rank)
        if rank == 0:
            eager = in_thread(init)
            until(lambda: innermost(eager) == "_new_process_group_helper")
            until(lambda: spins(eager.native_id))
            tell("eager")
            eager.join()
            send = in_thread(dist.send, torch.ones(1), 1)
            until(lambda: recorder()["entries"][-1]["profiling_name"] == "nccl:send 0->1")
            until(lambda: spins(send.native_id))
            assert status("1") == (-1, -1, -1)
            tell("sending")
            send.join()
        else:
            hear("eager")
            init()
            hear("sending")
            dist.recv(torch.ones(1), 0)
        alone = dist.split_group(split_ranks=[[0], [1]])
        assert dist.get_process_group_ranks(alone) == [rank]
        dist.barrier(alone)
        dist.destroy_process_group()
        """,
    )
    assert passes(job, torchrun(2))


def test_calls_return_at_once_and_the_host_spins_in_a_later_wait(job):
    job.env |= {"TORCH_NCCL_ENABLE_TIMING": "1", "NCCL_SET_THREAD_NAME": "1"}
    job.write(
        WORLD,
        """\
        value = torch.ones(1, device="cuda")
        def read():
            assert value.item() == 2
            tell("read")
        if rank == 1:
            hear("waiting")
        dist.all_reduce(value)
        dist.all_reduce(torch.ones(1))
        if rank == 0:
            reader = in_thread(read)
            threads = {task(id, "comm").strip(): id for id in os.listdir("/proc/self/task")}
            until(lambda: spins(reader.native_id) and spins(threads["NCCL Progress 0"]))
            until(lambda: status() == (3, 2, 1) and innermost(reader) == "read")
            states = [entry["state"] for entry in recorder()["entries"]]
            assert states == ["completed", "started", "scheduled"]
            tell("waiting")
            hear("read")
            until(lambda: not spins(threads["NCCL Progress 0"]))
        until(lambda: status() == (3, 3, 3))

        # The first call differs, so neither GPU gets as far as the second.
        dist.all_reduce(torch.ones(1 + rank))
        dist.all_reduce(torch.ones(1))
        until(lambda: status() == (5, 4, 3))
        tell(f"reached {rank}"), hear(f"reached {1 - rank}")
        time.sleep(0.5)
        assert status() == (5, 4, 3)
        """,
    )
    assert passes(job, forked(2))


def test_only_a_small_send_ends_without_its_receiver(job):
    job.write(
        WORLD,
        """\
        dist.barrier()
        dist.barrier()
        if rank == 0:
            works = [dist.isend(torch.ones(length), 1) for length in (1, 1, 10**6)]
            until(lambda: status() == (3, -1, 2))  # Messages are numbered apart.
            assert not works[2].is_completed()
            tell("sent")
            until(works[2].is_completed)
        else:
            dist.recv(torch.ones(1), 0)
            hear("sent")
            dist.recv(torch.ones(1), 0), dist.recv(torch.ones(10**6), 0)
        dist.destroy_process_group()
        """,
    )
    assert passes(job, forked(2))


def test_backward_runs_on_a_thread_without_the_users_frames(job):
    job.write(
        START,
        """\
        seen = []
        def hook(gradient):
            name = task(threading.get_native_id(), "comm")
            seen.append((name, sys._getframe().f_back, threading.get_ident() in threading._active))
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(hook)
        weight.sum().backward()
        assert seen == [("pt_autograd_0\\n", None, False)] and weight.grad == 1
        """,
    )
    assert passes(job, forked(1))


def test_a_captured_call_takes_a_number_and_its_replays_leave_nothing(job):
    job.write(
        WORLD,
        """\
        value = torch.ones(1)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(value)
        for total in (2, 4):
            graph.replay()
            assert value.item() == total
        dist.barrier()
        assert [entry["collective_seq_id"] for entry in recorder()["entries"]] == [1, 3]
        """,
    )
    assert passes(job, forked(2))


def test_the_watchdog_aborts_a_rank_whose_call_is_late_unless_waits_block(job):
    job.env |= {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1", "RANK": "0"}
    job.write(
        START,
        """\
        from datetime import timedelta
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        blocking = dist.new_group(timeout=timedelta(seconds=0.1))
        torch.cuda._sleep(10**9)
        work = dist.all_reduce(torch.ones(1), group=blocking, async_op=True)
        work.wait()
        print(work.is_completed(), status("1"), flush=True)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1))
        torch.cuda._sleep(10**13)
        dist.all_reduce(torch.ones(1))
        time.sleep(999)
        """,
    )
    assert job.launch(["python", "train.py"]).wait() == -signal.SIGABRT
    assert job.stdout == "True (-1, -1, -1)\n" and "operation timeout" in job.stderr
