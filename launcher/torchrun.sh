#!/bin/sh
# Runs torchrun with hangwatch, on one node or on several. Run the same command on every node:
#   NNODES=2 MASTER_ADDR=node1 torchrun.sh train.py [ARGS...]
# NPROC_PER_NODE is the number of ranks on each node. The default is one for each GPU.
# A hung job is ended. If you only want a report, remove --on-hang kill.
exec hangwatch --on-hang kill \
    torchrun --nnodes "${NNODES:-1}" --nproc-per-node "${NPROC_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-endpoint "${MASTER_ADDR:-localhost}:${MASTER_PORT:-29400}" "$@"
