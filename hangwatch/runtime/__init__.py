"""What all of hangwatch's own processes need: settings, the run folder, a clock and logging."""
