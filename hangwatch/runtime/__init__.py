"""What every hangwatch process needs: settings, the run folder, a clock, errors and logging."""
