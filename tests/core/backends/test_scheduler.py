import pytest

from jobctl.core.backends import commands, control, queries


@pytest.mark.parametrize(
    ("tres", "gpus"),
    [
        ("cpu=8,gres/gpu:a100=4,gres/gpu=4,mem=1G", 4),
        ("gres/gpu:a100=2,gres/gpu:h100=1", 3),
        ("gres/gpumem=80G,gres/gpuutil=90", 0),
        ("", 0),
    ],
)
def test_gpus_are_counted_once(tres, gpus):
    assert queries.gpus_in(tres) == gpus


def test_a_new_job_inherits_neither_this_job_nor_what_would_beat_its_directives(monkeypatch):
    dropped = ["SLURM_MEM_PER_NODE", "CUDA_VISIBLE_DEVICES", "RANK", "SBATCH_TIMELIMIT", "SBATCH_GPUS_PER_NODE"]
    for name in [*dropped, "SBATCH_ACCOUNT"]:
        monkeypatch.setenv(name, "1")
    env = commands.submission_environment(["time", "gres"], {"HF_TOKEN": "x"})
    assert not env.keys() & dropped
    assert {"SLURM_CONF", "SBATCH_ACCOUNT", "HF_TOKEN"} <= env.keys()


@pytest.mark.parametrize(
    ("version", "itself"),
    [("slurm-wlm 22.05.8", False), ("slurm 23.11.1", False), ("slurm 24.05.0", True), ("slurm 26.05.3", True)],
)
def test_slurm_requeues_preempted_jobs_itself_from_24_05(project, monkeypatch, version, itself):
    project.wrap(monkeypatch, "scontrol", f"echo {version}")
    assert control.counts_preemptions() is itself
