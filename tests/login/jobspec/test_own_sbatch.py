"""What is read from the text of a user's batch script."""

import pytest

from jobctl.login.jobspec.own_sbatch import may_kill_own_step


@pytest.mark.parametrize(
    "lines",
    [
        "srun vllm serve &",
        "srun -N1 \\\n  vllm serve >serve.log 2>&1 & server=$!",
        "srun bash -c '\n  vllm serve\n' &>serve.log &",
        "(\n  srun vllm serve\n) &",
    ],
)
def test_pkill_may_end_a_step_in_the_background(lines):
    assert may_kill_own_step(f"{lines}\npkill vllm\n")
    assert not may_kill_own_step(f"{lines}\n# pkill vllm\n")


@pytest.mark.parametrize(
    "lines",
    [
        "srun python train.py 2>&1 | tee log",
        "srun python train.py |& tee log && echo done",
        "srun python train.py &>log",
        "nvidia-smi -l 5 &\nsrun python train.py",
        "# srun vllm serve &",
    ],
)
def test_pkill_cannot_end_a_step_in_the_foreground(lines):
    assert not may_kill_own_step(f"{lines}\npkill python\n")
