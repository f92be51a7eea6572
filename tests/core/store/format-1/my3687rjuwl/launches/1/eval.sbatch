#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:a100:1
#SBATCH --time=00:20:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --export=ALL

# Evaluation job of "exp", written by jobctl.
# sbatch also gets the job's name and log, and two arguments: the run's folder and the job's key.

# The supervisor starts one rank per GPU, as
#   srun --nodes=1 --ntasks=1 --ntasks-per-node=1 --kill-on-bad-exit=1 --export=ALL --gres=gpu:1
# with these variables from spec.json: GLOO_SOCKET_IFNAME
exec /checkout/.venv/bin/python3 -I -S /records/snapshots/jobctl-9f353b89e4fb69edf6be.zip supervise "$@"
