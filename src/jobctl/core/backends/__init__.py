"""SLURM and the local machine. No other code calls SLURM."""
