"""`why` on what the real SLURM prints and records."""

import os
import subprocess

import pytest

import jobctl

REFUSALS = {
    "--partition=nowhere": "partition does not exist",
    "--gres=fpga:1": "does not know the GPUs",
    "--gres=gpu:64": "no nodes with",
    "--mem=9T": "more memory",
    "--qos=nothing": "QOS does not exist",
    "--account=nobody": "account is missing or wrong",
    "--time=soon": "time limit",
    "--constraint=nothing": "Invalid feature",
    "--dependency=sometime:1": "--dependency",
    "--array=0-99999999": "array",
    "--no-such-option": "unrecognized option",
}
HOG = """
    import os, time
    if os.environ["JOBCTL_ATTEMPT"] == "1":
        held = b"x" * {megabytes} * 2**20
        time.sleep(3)
        os.kill(os.getpid(), 9)
"""


def test_sbatchs_refusals(slurm, tmp_path):
    log = tmp_path / "refusal.log"
    for option, words in REFUSALS.items():
        env = os.environ | {"SLURM_CONF": str(slurm.conf)}
        log.write_bytes(subprocess.run(["sbatch", option, "--wrap=true"], env=env, capture_output=True).stderr)
        found = jobctl.why(log)
        assert found.cause == "slurm_refused", option
        assert words in found.summary, log.read_text()


@pytest.mark.parametrize(
    ("megabytes", "causes"), [(300, ["host_oom"]), pytest.param(1, ["unknown", None], marks=pytest.mark.full)]
)
def test_signal_9_is_host_oom_only_if_the_memory_was_full(slurm, project, megabytes, causes):
    """The test cluster enforces no limit, so the rank kills itself as the kernel would."""
    project.script(HOG.format(megabytes=megabytes), "resources: {memory: 300M, srun: {acctg-freq: task=1}}")
    details = project.finish(project.submit(), "completed" if None in causes else "failed")
    assert [attempt.cause for attempt in details.attempts] == causes
    assert "resources.memory" in jobctl.why(details.id).advice


@pytest.mark.full
def test_a_batch_script_that_fills_its_memory_outside_any_step(slurm, project):
    project.write("hog.py", "import os, time\nheld = b'x' * 300 * 2**20\ntime.sleep(3)\nos.kill(os.getpid(), 9)")
    project.write("job.sbatch", "#!/bin/bash\n#SBATCH --mem=300M --acctg-freq=task=1 --time=10\npython3 hog.py\n")
    details = project.finish(jobctl.submit(project.dir / "job.sbatch")[0], "failed")
    assert [attempt.cause for attempt in details.attempts] == ["host_oom"]
    assert ".batch had used" in jobctl.why(details.id).evidence[-1]
