#!/bin/sh
# Slurm's TaskProlog, which has hangwatch watch every training job of the cluster. In slurm.conf:
#   TaskProlog=/etc/slurm/task-prolog.sh
# Slurm kills a task whose prolog fails, so this one always succeeds.
hangwatch=/opt/hangwatch/bin/hangwatch

if variables=$(timeout 20 "$hangwatch" env 2>/dev/null); then
    # Slurm takes a value as it stands, so the shell's quotes are removed here.
    eval "set -- $(printf '%s\n' "$variables" | sed 's/^export //' | tr '\n' ' ')"
    printf 'export %s\n' "$@"
elif [ "${SLURM_PROCID:-0}" = 0 ]; then
    echo "print hangwatch: this job runs unwatched: $hangwatch env has failed"
fi
exit 0
