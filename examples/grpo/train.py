"""Trains a tiny GPT-2 with TRL's GRPO to write short answers. Nothing in it knows of hangwatch.

    hangwatch torchrun --standalone --nproc-per-node 2 train.py [--hang]

The model has random weights, so only distilgpt2's tokenizer and settings are downloaded.
"""

import argparse
import os
import socket

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

MODEL = "distilbert/distilgpt2"
RANK = int(os.environ.get("RANK", "0"))


def brevity(completions, **kwargs):
    return [-len(text) / 100 for text in completions]


def judge(completions, trainer_state, **kwargs):
    """Stands for a reward server that stops answering rank 1 in step 6."""
    if RANK == 1 and trainer_state.global_step == 5:
        connection, _server = socket.socketpair()
        connection.recv(1)  # hangs
    return [0.0] * len(completions)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--hang", action="store_true")
    hang = parser.parse_args().hang
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    config = AutoConfig.from_pretrained(MODEL, n_layer=2, n_head=2, n_embd=16)
    settings = GRPOConfig(
        "checkpoints",
        max_steps=10,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=8,
        learning_rate=1e-3,
        save_steps=4,
        use_cpu=True,
        bf16=False,
        ddp_backend="gloo",
        report_to="none",
    )
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_config(config),
        reward_funcs=[brevity, judge] if hang else [brevity],
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": [f"What is {n} + {n}?" for n in range(32)]}),
        processing_class=tokenizer,
    )
    loss = trainer.train().training_loss
    if RANK == 0:
        print(f"final loss {loss!r}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
