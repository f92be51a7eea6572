"""Code for the ranks, one process to a GPU. It never calls SLURM."""
