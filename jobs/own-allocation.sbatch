#!/bin/bash
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10
#SBATCH --requeue
#SBATCH --open-mode=append

# Your own script around `jobctl run`. From the repository's root, with jobctl on PATH:
#   sbatch jobs/own-allocation.sbatch [key=value ...]
# The run is charged for its own steps only. If this job is requeued, the same run goes on.

echo "anything of yours can come first"

# No srun here: jobctl starts the ranks.
jobctl run jobs/demo.yaml "$@"
code=$?

echo "and afterwards the allocation is still yours"
exit $code
