#!/bin/sh
# Runs DeepSpeed with hangwatch on the nodes of a hostfile. Run it once, on any of those nodes:
#   HOSTFILE=hosts deepspeed.sh [DEEPSPEED OPTIONS] train.py [ARGS...]
# hangwatch must be installed at the same path on every node.
# A hung job is ended. If you only want a report, remove --on-hang kill.
exec hangwatch --on-hang kill deepspeed --hostfile "${HOSTFILE:-/job/hostfile}" "$@"
