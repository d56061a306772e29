"""Real jobs whose hang shows at one place, and has its cause at another."""

import pytest
from jobs import PACED_WORLD, blamed, details, forked, on_nccl, summary, torch_release

DDP = """\
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    def forward(self, batch, whole=True):
        return (self.head(self.trunk(batch)) if whole else self.trunk(batch)).sum()
net = torch.nn.parallel.DistributedDataParallel(Net())
"""


def start(job, ranks):
    return job.start(forked(ranks, "torch._dynamo"), []).verdict()


def test_a_majority_that_cleans_up_after_an_error_is_blamed(job):
    job.write(
        PACED_WORLD,
        """\
        class Session:
            def __enter__(self):
                pass
            def __exit__(self, *error):
                dist.barrier()
        try:
            open("no-checkpoint")
        except OSError:
            with Session():
                train()
                print(1 / (rank == 0))  # here
                train()
        """,
    )
    incident = job.start(forked(3), []).verdict()
    assert blamed(incident) == [(1, job.line()), (2, job.line())]
    assert incident["proven"] and incident["waiting"] == [0]
    assert incident["headline"].startswith("ranks 1-2 raised ZeroDivisionError at train.py:")


@on_nccl
def test_a_teardown_that_blocks_after_an_error_is_proven_without_a_timeout(job):
    job.write(
        PACED_WORLD,
        """\
        try:
            train()
            print(1 / (rank == 0))  # here
            train()
        finally:
            dist.destroy_process_group()
        """,
    )
    incident = job.start(forked(2), ["--timeout=off"]).verdict()
    assert incident["proven"] and blamed(incident) == [(1, job.line())]


def test_a_rank_that_has_caught_its_error_and_skipped_the_batch(job):
    job.write(
        PACED_WORLD,
        """\
        for step in range(9):
            try:
                if (rank, step) == (1, 4):
                    raise torch.cuda.OutOfMemoryError("no room")  # here
                train(1)
            except RuntimeError:
                pass
            dist.broadcast(torch.ones(1), 0)
        """,
    )
    incident = job.start(forked(2), []).verdict()
    assert summary(incident) == ("collective_mismatch", "train", [(1, job.line())])
    assert "OutOfMemoryError: no room" in details(incident)
    assert "on all ranks or on none" in incident["advice"][0]


def test_a_backward_pass_that_leaves_a_bucket_unready(job):
    job.write(
        PACED_WORLD,
        DDP,
        """\
        for step in range(9):
            net(torch.ones(4), whole=(rank, step) != (0, 4)).backward()  # here
            hangwatch.step()
            dist.barrier()
        """,
    )
    incident = start(job, 2)
    assert summary(incident) == ("collective_mismatch", "train", [(0, job.line())])
    assert "find_unused_parameters=True" in incident["advice"][0] and incident["step"] == 4


def test_a_loader_that_runs_out_early(job):
    job.write(
        PACED_WORLD,
        DDP,
        """\
        for batch in torch.utils.data.DataLoader(torch.ones(5 + rank, 4)):
            net(batch).backward()
            hangwatch.step()
        dist.barrier()
        """,
    )
    incident = start(job, 2)
    assert incident["headline"].startswith("rank 0 ran out of batches")
    assert "drop_last" in incident["advice"][0] and "after 5 batches" in incident["evidence"][0]


@pytest.mark.skipif(torch_release() < (2, 6), reason="needs torch 2.6 or later")
def test_a_sharded_module_that_one_rank_leaves_out(job):
    job.write(
        PACED_WORLD,
        """\
        from torch.distributed.fsdp import fully_shard
        class Net(torch.nn.ModuleList):
            def forward(self, batch, count):
                return sum(layer(batch).sum() for layer in list(self)[:count])
        net = Net(fully_shard(torch.nn.Linear(4, 4)) for _ in range(3))
        for step in range(9):
            net(torch.ones(4), 3 - ((rank, step) == (1, 4))).backward()
            hangwatch.step()
        dist.barrier()
        """,
    )
    incident = start(job, 2)
    assert incident["headline"].startswith("the ranks ran different modules under FSDP")
    assert incident["step"] == 4 and "dummy input" in incident["advice"][0]
