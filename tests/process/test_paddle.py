"""PaddlePaddle under its own launcher. `scripts/other-versions` installs it and runs this."""

import os

import pytest
from jobs import KILL, summary

PYTHON = os.environ.get("TEST_PADDLE_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="scripts/other-versions runs it")

PIPELINE = """\
import os, paddle, paddle.distributed as dist
dist.init_parallel_env()
rank, pipeline = dist.get_rank(), dist.new_group([0, 1])
stage = paddle.nn.Linear(8, 8)
optimizer = paddle.optimizer.Adam(parameters=stage.parameters())
def forward(samples):
    outputs = []
    for index in range(4 if rank else samples):
        hidden = paddle.ones([8])
        if rank == 0:
            outputs.append(stage(hidden))
            dist.send(outputs[-1].detach(), dst=1, group=pipeline)
        else:
            dist.recv(hidden, src=0, group=pipeline)  # receives
            outputs.append(stage(hidden))
    return paddle.stack(outputs)
for _ in range(10):
    forward(4).mean().backward()
    optimizer.step()
stage.eval()
with paddle.no_grad():
    for samples in (4, 4, int(os.environ["LAST"])):
        dist.broadcast(forward(samples), src=1, group=pipeline)  # shares
dist.barrier()
"""


def launch(job, last):
    job.env |= {"LAST": str(last), "PADDLE_DISTRI_BACKEND": "gloo"}
    command = [PYTHON, "-m", "paddle.distributed.launch", "--nproc_per_node=2", "train.py"]
    return job.write(PIPELINE).start(command, [*KILL, "--timeout=20s"])


def test_a_short_last_batch_deadlocks_the_stages(job):
    assert launch(job, last=2).wait() == 124
    [incident] = job.incidents()
    places = [(0, job.line("shares")), (1, job.line("receives"))]
    assert summary(incident) == ("deadlock", "eval", places)
    assert (incident["proven"], incident["step"]) == (True, 10)


def test_whole_batches_are_healthy(job):
    launch(job, last=4).assert_healthy()
