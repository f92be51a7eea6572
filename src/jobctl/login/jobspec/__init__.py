"""Experiment → JobSpec → batch scripts and DeepSpeed config. Nothing here touches a file or SLURM."""
