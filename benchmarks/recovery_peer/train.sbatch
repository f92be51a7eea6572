#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --requeue
#SBATCH --open-mode=append

# A careful hand-written script: it ends its step before the limit, requeues itself after any
# interruption, and gives up after ten. Arguments: the Python, then train.py and its own.

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
ends_at=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)

timeout $((ends_at - $(date +%s) - 5)) srun --kill-on-bad-exit=1 "$@"

[ -f out/done ] && exit 0
[ "${SLURM_RESTART_COUNT:-0}" -lt 10 ] && scontrol requeue Incomplete "$SLURM_JOB_ID"
exit 1
