"""The history across jobs: where its records are kept, how they are read, and what they show."""
