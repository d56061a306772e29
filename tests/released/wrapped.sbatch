#!/bin/bash
#SBATCH --job-name="job.sbatch"
#SBATCH --nodes=1
#SBATCH --time=01:00:00
if /venv/bin/python3 -c 'import sys; sys.path[0] = sys.argv.pop(1); import hangwatch.launch.slurm.supervisor as m' /venv/lib/python3.11/site-packages 2>/dev/null; then exec /venv/bin/python3 -c 'import sys; sys.path[0] = sys.argv.pop(1); import hangwatch.launch.slurm.supervisor as m; m.main()' /venv/lib/python3.11/site-packages "$0" "$@"; fi
echo "hangwatch: this job runs unwatched: cannot run" /venv/bin/python3 "on this node" >&2
script=$(mktemp) && tail -c 93 "$0" >"$script" || exit
trap 'rm -f "$script"' EXIT
/bin/bash "$script" "$@"
exit
# hangwatch 1 WzkzLHsib3V0IjpudWxsLCJ0aW1lb3V0Ijp7ImRlZmF1bHQiOjIuMCwic3RhcnR1cCI6MTIwLjB9LCJvbl9oYW5nIjoia2lsbCIsIm1heF9yZXN0YXJ0cyI6Mywibm90aWZ5X2NvbW1hbmQiOm51bGwsIm5vdGlmeV91cmwiOm51bGwsImNvb3JkaW5hdG9yIjpudWxsLCJzaGVsbF9ob29rcyI6ImF1dG8iLCJjb2xsZWN0aXZlcyI6ImF1dG8iLCJxdWlldCI6ZmFsc2UsIm1ldHJpY3MiOm51bGx9XQ==
#!/bin/bash
#SBATCH --nodes=1
#SBATCH --time=01:00:00
echo "started with $1"
python train.py
