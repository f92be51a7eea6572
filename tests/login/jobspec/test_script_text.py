"""What is read from the text of a user's batch script."""

import pytest

from jobctl.login.jobspec.script_text import may_kill_own_step, tools_allowed_to_fail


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


@pytest.mark.parametrize(
    ("lines", "allowed"),
    [
        ("srun rm /tmp/old || true", ["rm"]),
        ("if ! srun -N2 \\\n  /usr/bin/rsync -a data /tmp; then\n  srun cp -r data /tmp\nfi", ["rsync"]),
        ("srun -N1 ray start --head --block &", ["ray"]),
        ("srun -N1 ray start --head --block &\nsrun ray job submit -- python train.py | tee log", []),
        ("srun tar xf data.tar | tee log", []),
        ("srun tar xf data.tar | tee log || exit 1", []),
        ("srun cp -r data /tmp &\nwait", []),
        ("srun cp notes /tmp || true\nsrun cp -r data /tmp | tee log", []),
        ("srun cp -r data /tmp &  # or: || true", []),
    ],
)
def test_a_tool_may_fail_only_if_each_use_expects_it(lines, allowed):
    assert tools_allowed_to_fail(f"{lines}\n") == allowed
