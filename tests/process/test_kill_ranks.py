"""`--on-hang kill-ranks` under a real launcher, and without one."""

from jobs import QUICK, blamed, torchrun

KILL_RANKS = [*QUICK, "--on-hang=kill-ranks"]


def test_torchrun_restarts_the_ranks_and_its_own_status_is_kept(job):
    job.write(
        """\
        import os, signal, subprocess, sys, time
        import torch, torch.distributed as dist
        import hangwatch
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        run, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store{run}", rank=rank, world_size=2)
        for step in range(6):
            if (run, rank, step) == ("0", 1, 3):
                subprocess.run(["sleep", "999"], start_new_session=True)  # here
            dist.all_reduce(torch.ones(4))
            hangwatch.step()
        dist.destroy_process_group()
        os.write(1, f"run {run} done\\n".encode())
        """
    )
    assert job.start(torchrun(2, "--max-restarts=1"), KILL_RANKS).wait() == 0
    [incident] = job.incidents()
    assert blamed(incident)[0] == (1, job.line())
    assert (job.stdout, job.processes()) == ("run 1 done\n" * 2, [])


def test_the_status_is_124_only_if_the_command_fails_without_new_ranks(job):
    job.write("import time, hangwatch\nhangwatch.step()\ntime.sleep(999)")
    options = [*KILL_RANKS, "--timeout=train=1s"]
    assert job.start(["sh", "-c", "python train.py; echo spared; false"], options).wait() == 124
    assert job.stdout == "spared\n"
    assert job.said[-1].startswith("hangwatch: ended the hung job: rank 0 is stuck")
    assert job.start(["sh", "-c", "python train.py; python -c 'exit(3)'"], options).wait() == 3
