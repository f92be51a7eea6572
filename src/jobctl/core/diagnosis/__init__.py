"""From a log, or from SLURM's reason for a wait, to a cause and what to do about it."""
