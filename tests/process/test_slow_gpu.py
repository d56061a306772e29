"""Real jobs with NCCL's shape, in which one GPU or one host holds the others back."""

from jobs import KILL, forked, on_nccl, summary

LOOP = """\
import os, time
os.environ["TORCH_NCCL_ENABLE_TIMING"] = "{timing}"
import torch, torch.distributed as dist
import hangwatch
dist.init_process_group("nccl")
rank, loss = dist.get_rank(), torch.zeros(1, device="cuda")
for step in range(99999):
    late = rank == 1 and step >= 15
    {delay}
    dist.all_reduce(loss)  # call
    loss.item()
    hangwatch.step()
"""


def straggler_of(job):
    job.start(forked(3), KILL)
    # On a busy machine the samples may come so rarely that a slowdown is reported first.
    job.until(lambda: any(i["kind"] == "straggler" for i in job.incidents()), "a straggler")
    [incident] = job.incidents()
    return incident


@on_nccl
def test_a_slow_gpu_is_named_with_the_call_that_it_reaches_late(job):
    delay = "torch.cuda._sleep(900_000_000 if late else 100_000_000)"
    incident = straggler_of(job.write(LOOP.format(timing=1, delay=delay)))
    assert summary(incident) == ("straggler", "train", [(1, job.line("call"))])
    assert incident["headline"].startswith("the GPU of rank 1 is slow")


@on_nccl
def test_a_slow_host_is_given_its_line_while_the_others_wait_for_their_gpus(job):
    job.write(LOOP.format(timing=0, delay="time.sleep(0.45 if late else 0.05)  # here"))
    incident = straggler_of(job)
    assert summary(incident) == ("straggler", "train", [(1, job.line())])
    assert incident["waiting"] == [0, 2]
