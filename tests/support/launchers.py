"""Commands and training scripts for the launchers that several tiers use."""

ZERO = """\
import os, time, torch, deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # no build on the CPU
if "RANK" not in os.environ:  # --launcher slurm leaves this to the script
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE="2", LOCAL_RANK="0")
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
def train(stage, hang):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW([{"params": [p]} for p in model.parameters()])
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for index in range(8):
        if index == 6 and engine.global_rank == 1:
            while hang(): time.sleep(0.2)  # here
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()
"""


FROM_MPI = """\
import os
os.environ.update(RANK=os.environ["OMPI_COMM_WORLD_RANK"], WORLD_SIZE="2", HANG="1")
"""
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]


def static(index, address="alpha", nodes=2, ranks=1):
    """Return the torchrun command for node `index` of a job with a static rendezvous."""
    return [
        *("torchrun", f"--nnodes={nodes}", f"--node-rank={index}", f"--nproc-per-node={ranks}"),
        *(f"--master-addr={address}", "train.py"),
    ]
