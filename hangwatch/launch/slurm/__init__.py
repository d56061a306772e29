"""The commands `hangwatch sbatch` and `hangwatch srun`. The rest of Slurm is in `schedulers/`."""
