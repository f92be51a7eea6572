"""SLURM and the local machine. No other code calls SLURM. backend.py is the interface that they share."""
