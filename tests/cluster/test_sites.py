"""Environments, containers and site rules. Apptainer, Pyxis, module and conda are wrapped commands here."""

import json
import subprocess
import sys

import pytest
from project import until

import jobctl

REPORT = """
import json, os, sys
if os.environ["RANK"] == "0":
    print(json.dumps({"prefix": sys.prefix, **os.environ}))
"""


def seen_by_rank(project, profile, settings=""):
    project.write("site.yaml", f"device: cpu\n{profile}")
    project.script(REPORT, settings)
    run = project.submit(cluster="site.yaml")
    project.finish(run)
    return json.loads(project.output(run))


@pytest.mark.parametrize("key", ["venv: .venv", "uv: .", "conda: my env"])
def test_modules_load_first_and_the_python_environment_last(project, slurm, monkeypatch, key):
    folder = project.dir / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    monkeypatch.setenv("BASH_FUNC_module%%", '() { export LOADED="$*"; }')
    monkeypatch.delenv("CONDA_EXE", raising=False)
    project.wrap(monkeypatch, "conda", f'[[ $3 == "my env" ]] && echo "export PATH={folder}/bin:\\$PATH"')
    profile = (
        f"{key}\nmodules: [cuda/12.4]\ngpu_types: {{a100: {{modules: [arch/a100]}}}}\nsetup: [export THEN=$LOADED]"
    )
    seen = seen_by_rank(project, profile, "resources: {gpu_type: a100}")
    assert (seen["prefix"], seen["THEN"]) == (str(folder), "load arch/a100 cuda/12.4")


def test_caches_go_on_the_nodes_disk_and_the_ranks_meet_on_the_fast_network(project, slurm, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    profile = f"local_dir: {tmp_path}/disk/${{SLURM_JOB_ID}}\nhost_suffix: i\ninterface: ib0"
    seen = seen_by_rank(project, profile, "resources: {nodes: 2}")
    for name in ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "HF_DATASETS_CACHE"):
        assert seen[name].startswith(f"{tmp_path}/disk/{seen['SLURM_JOB_ID']}/")
    assert (seen["MASTER_ADDR"], seen["NCCL_SOCKET_IFNAME"]) == (seen["SLURMD_NODENAME"] + "i", "ib0")


def test_apptainer_starts_each_rank_and_the_supervisor_stays_outside(project, slurm, monkeypatch):
    image = project.write("image.sif", "")
    stand_in = f"""
        while [[ $1 != {image} ]]; do options+="$1 "; shift; done; shift
        JOBCTL_OPTIONS=$options MINE=$APPTAINERENV_MINE exec "$@"
    """
    project.wrap(monkeypatch, "apptainer", stand_in)
    seen = seen_by_rank(
        project,
        "container: {image: image.sif, mounts: ['/usr:/data:ro'], options: [--writable-tmpfs]}",
        "env: {MINE: $(date)}",
    )
    options = seen["JOBCTL_OPTIONS"].split()
    assert options[:2] == ["exec", "--no-eval"]
    assert {
        f"--bind={project.home}:{project.home}",
        f"--bind={project.dir}:{project.dir}",
        "--bind=/usr:/data:ro",
        "--writable-tmpfs",
    } <= set(options)
    assert (seen["MINE"], seen["APPTAINERENV_PYTHONNOUSERSITE"]) == ("$(date)", "1")
    project.sft(settings="training: {learning_rte: 1}")
    assert "did you mean learning_rate?" in project.problems(cluster="site.yaml")[0]


def test_pyxis_gets_its_options_from_srun(project, slurm, monkeypatch):
    stand_in = """
        for each; do [[ $each == --container* ]] && OPTIONS+="$each " || rest+=("$each"); done
        OPTIONS=$OPTIONS exec $real "${rest[@]}"
    """
    project.wrap(monkeypatch, "srun", stand_in)
    seen = seen_by_rank(
        project, "container: {runtime: pyxis, image: 'nvcr.io#nvidia/pytorch:25.01-py3'}", "env: {MINE: 1}"
    )
    options = dict(each.split("=", 1) for each in seen["OPTIONS"].split())
    assert options["--container-image"] == "nvcr.io#nvidia/pytorch:25.01-py3"
    assert f"{project.home}:{project.home}" in options["--container-mounts"].split(",")
    assert options["--container-env"] == "PYTHONNOUSERSITE,MINE"


EVALUATED = """
import json, os, pathlib, jobctl
if "JOBCTL_EVAL_STEP" not in os.environ:
    session = jobctl.join()
    for step in (1, 2, 3):
        session.should_save(step)
        with session.checkpoint(step) as folder:
            (folder / "weights").write_text(str(step))
"""


def test_where_jobs_may_not_submit_every_checkpoint_is_evaluated_with_nobody_watching(project, slurm, monkeypatch):
    project.write("site.yaml", "device: cpu\nsubmit_from_job: false")
    project.wrap(
        monkeypatch,
        "sbatch",
        f'[[ $(ps -o args= $PPID) != *supervise* ]] || {{ touch {project.dir}/from-job; exit 1; }}; exec $real "$@"',
    )
    project.script(EVALUATED, """evaluation: {commands: {size: 'echo "{\\"n\\": 1}"'}}""")
    run = project.submit(cluster="site.yaml")
    until(lambda: run.id not in slurm("squeue", "-h", "-o", "%j"))
    done = jobctl.show(run.id)
    assert [(evaluation.step, evaluation.state) for evaluation in done.evaluations] == [
        (step, "completed") for step in (1, 2, 3)
    ]
    assert done.settled
    assert [allocation["kind"] for allocation in done.allocations] == ["train", "eval"]
    assert not (project.dir / "from-job").exists()


@pytest.mark.full
def test_time_min_starts_in_a_gap_and_the_next_job_asks_for_the_whole_time_again(project, slurm):
    project.countdown("args: {steps: 3000, step-seconds: 0.1}\nresources: {time: 2h, time_min: 1m}")
    slurm(
        "scontrol",
        "create",
        "reservation",
        "ReservationName=gap",
        "StartTime=now+150",
        "duration=1",
        "nodes=ALL",
        "users=nobody",
        "flags=ignore_jobs",
    )
    try:
        run = project.submit()
        until(lambda: jobctl.show(run.id).attempts)
        # The next job must be seen waiting, since backfill cuts its limit when it starts it.
        slurm("scontrol", "update", "ReservationName=gap", "StartTime=now", "duration=10")
        until(lambda: jobctl.show(run.id).job_id not in (None, run.job_id), 240)
        waiting = jobctl.show(run.id).job_id
        assert [slurm.field(waiting, name) for name in ("State", "TimeLimit")] == ["PENDING", "2:00:00"]
    finally:
        slurm("scontrol", "delete", "ReservationName=gap")
    until(lambda: len(jobctl.show(run.id).attempts) == 2)
    first, second = jobctl.show(run.id).attempts
    assert (first.cause, second.job_id) == ("time_limit", waiting)
    assert second.resumed_from_step > 0
