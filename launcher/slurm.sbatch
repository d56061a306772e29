#!/bin/bash
# Runs one torchrun on each node of a Slurm job. This is an ordinary batch script. To have the job
# watched, submit it through hangwatch:
#   hangwatch --on-hang requeue sbatch --gpus-per-node 8 slurm.sbatch train.py [ARGS...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

head=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-endpoint "$head:${MASTER_PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" "$@"
