"""Spinning for the GPU or for NCCL stretches no deadline, and work beside it still does."""

from commands import hangwatch, status_when
from jobs import WORLD, forked, on_nccl

from hangwatch.coordinator.core.deadlines import MAX_STRETCH

TIMEOUT_S = 4
OPTIONS = (f"--timeout={TIMEOUT_S}s", "--timeout=startup=2m")
ALONE = """\
import ctypes, threading, time, torch, hangwatch
loss = torch.ones(1, device="cuda")
hangwatch.step()
"""
pytestmark = on_nccl


def assert_not_stretched(incident):
    assert TIMEOUT_S <= incident["stalled_for_s"] < MAX_STRETCH * TIMEOUT_S


def test_a_process_that_spins_behind_an_endless_kernel_gets_one_timeout(job):
    job.write(ALONE, "torch.cuda._sleep(10**13)\nprint(loss.item())").start(options=OPTIONS)
    assert_not_stretched(job.verdict())
    status_when(job, lambda status: status["worlds"][0]["rows"][0]["awaits_gpu"])
    assert "train.py:5 in <module>, waiting for the GPU" in hangwatch(job, "status", "out").stdout


def test_ranks_whose_call_never_finishes_get_one_timeout(job):
    job.write(
        WORLD,
        """\
        train()
        loss = torch.ones(1, device="cuda")
        if rank == 1:
            torch.cuda._sleep(10**13)
        dist.all_reduce(loss)
        loss.item()
        """,
    ).start(forked(2), OPTIONS)
    assert_not_stretched(job.verdict())


def test_a_stuck_rank_is_not_kept_alive_by_its_proxy_thread(job):
    job.write(
        WORLD,
        """\
        train()
        loss = torch.ones(1, device="cuda")
        if rank == 0:
            torch.cuda._sleep(10**13)
        dist.all_reduce(loss)
        if rank == 1:
            time.sleep(999)
        dist.all_reduce(loss)
        loss.item()
        """,
    ).start(forked(2), OPTIONS)
    assert_not_stretched(job.verdict())


def test_work_on_the_gpu_or_beside_a_wait_for_it_still_stretches_the_timeout(job):
    job.write(
        ALONE,
        f"""\
        seconds = {TIMEOUT_S + 5}
        def for_a_while(work):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                work()
        def kernel():
            torch.cuda._sleep(4 * 10**9)
            loss.item()
        for_a_while(kernel)
        hangwatch.step()

        threading.Thread(target=for_a_while, args=[lambda: sum(range(1000))]).start()
        torch.cuda._sleep(seconds * 2 * 10**9)
        loss.item()
        hangwatch.step()

        # One native call that runs without a page fault, as a large operator on the CPU does.
        libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
        threading.Timer(seconds, libc.pthread_spin_unlock, [lock]).start()
        [libc.pthread_spin_lock(lock), loss.item()]
        """,
    ).start(options=(*OPTIONS, "--on-hang=kill")).assert_healthy()
