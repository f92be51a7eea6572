"""The built-in tasks: one process per GPU. It never calls SLURM."""
