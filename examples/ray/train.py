"""Trains a small model with Ray Train on two workers, with checkpoints and one restart allowed.

With --hang, rank 1 blocks in step 25 of the first attempt.
"""

import os
import sys
import tempfile
import time

import ray
import torch
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model

STEPS = 40


def fetch_batch(blocks: bool) -> torch.Tensor:
    time.sleep(9999 if blocks else 0.1)
    return torch.randn(4, 8)


def train(config: dict) -> None:
    model, first_step = torch.nn.Linear(8, 1), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, first_step = torch.load(f"{folder}/state.pt")
            model.load_state_dict(weights)
    model = prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rank = ray.train.get_context().get_world_rank()
    for step in range(first_step + 1, STEPS + 1):
        batch = fetch_batch(config["hang"] and (rank, step, first_step) == (1, 25, 0))
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            with tempfile.TemporaryDirectory() as folder:
                torch.save((model.module.state_dict(), step), f"{folder}/state.pt")
                saved = Checkpoint.from_directory(folder) if rank == 0 else None
                ray.train.report({"step": step, "first_step": first_step}, saved)


def main() -> None:
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=200_000_000)
    result = TorchTrainer(
        train,
        train_loop_config={"hang": "--hang" in sys.argv},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(
            storage_path=os.getcwd(), failure_config=FailureConfig(max_failures=1)
        ),
    ).fit()
    print(f"reached step {result.metrics['step']}, from step {result.metrics['first_step']}")


if __name__ == "__main__":
    main()
