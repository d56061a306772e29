"""Runs train.py on several ranks that are forked from one process, after it has imported torch.

Importing torch is most of what a small job costs, and torchrun pays for it once itself and again
in every rank. Usage: python fork_ranks.py RANKS [MODULE...], with further modules to import first.
"""

import importlib
import os
import runpy
import socket
import sys

import torch.multiprocessing


def run_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    runpy.run_path(os.path.abspath("train.py"), run_name="__main__")


if __name__ == "__main__":
    size, *modules = sys.argv[1:]
    for module in modules:
        importlib.import_module(module)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.multiprocessing.start_processes(run_rank, nprocs=int(size), start_method="fork")
