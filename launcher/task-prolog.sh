#!/bin/sh
# Slurm's TaskProlog, which has hangwatch watch every training job of the cluster. In slurm.conf:
#   TaskProlog=/etc/slurm/task-prolog.sh
# Slurm kills a task whose prolog fails, so this one always succeeds. It needs Slurm 22.05 or later,
# since some earlier releases cut a long PYTHONPATH short.
hangwatch=/opt/hangwatch/bin/hangwatch

[ "$HANGWATCH_DISABLE" = 1 ] && exit 0
case :$PYTHONPATH: in
*:"$_HANGWATCH_SITE":* | *:"$_HANGWATCH_SITE/.":*) # The task has inherited the variables.
    [ -d "$_HANGWATCH_SITE" ] && [ -x "$_HANGWATCH_INTERPRETER" ] && exit 0 ;;
esac

# The job's own variables must not break hangwatch, or this script.
own_path=$PYTHONPATH
PATH=/usr/bin:/bin
unset PYTHONPATH PYTHONHOME LD_LIBRARY_PATH
if variables=$(timeout 20 "$hangwatch" env 2>/dev/null); then
    eval "$variables" # Slurm takes a value as it stands, so the shell's quotes must go.
    printf 'export %s\n' "_HANGWATCH_INTERPRETER=$_HANGWATCH_INTERPRETER"
    if [ -n "$PYTHONPATH" ]; then # A job with the prefix gets none, and keeps its own agent.
        [ -n "$own_path" ] && PYTHONPATH=$_HANGWATCH_SITE:$own_path
        printf 'export %s\n' "PYTHONPATH=$PYTHONPATH" "_HANGWATCH_SITE=$_HANGWATCH_SITE"
    fi
elif [ -z "$SLURM_STEP_ID" ]; then
    # A prolog can only write to stdout. That is a batch script's log, but may be a task's data.
    echo "print hangwatch: this job runs unwatched: $hangwatch env has failed"
fi
exit 0
