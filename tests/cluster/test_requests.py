"""What a job is given, by SLURM's own account. The test cluster has no cgroups, so it would run on far less."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from project import until

import jobctl
from jobctl.core.store import bad_nodes
from jobctl.core.store.run import Run

SHOW = "import json, os\nprint(json.dumps(dict(os.environ)))"
HELD = "resources.sbatch.hold=true"


def run_and_see(project, *overrides, **options):
    run = project.finish(project.submit(*overrides, **options))
    tres = dict(each.split("=") for each in run.allocations[-1]["tres"].split(","))
    return tres, json.loads(project.output(run).splitlines()[-1])


@pytest.mark.parametrize(
    ("overrides", "cpus", "memory", "cpus_of_a_task"),
    [
        ([], "16", "125G", "8"),
        (["resources.cpus_per_gpu=2", "resources.memory=4G"], "4", "4G", "2"),
        (["resources.partition=defcpu"], "16", "125G", "8"),
        (["resources.partition=whole"], "32", "62.50G", "16"),
        (["resources.partition=whole", "launcher=torchrun"], "32", "62.50G", "32"),
        (["launcher=torchrun"], "16", "125G", "16"),
    ],
    ids=str,
)
def test_a_job_gets_its_gpus_share_of_the_node_and_its_step_all_of_that(
    slurm, project, overrides, cpus, memory, cpus_of_a_task
):
    project.script(SHOW, "resources: {gpus_per_node: 2}")
    tres, seen = run_and_see(project, *overrides)
    in_mb = {"125G": "128000M", "62.50G": "64000M", "4G": "4096M"}
    assert tres["cpu"] == cpus
    assert in_mb.get(tres["mem"], tres["mem"]) == in_mb[memory]
    assert seen["SLURM_CPUS_PER_TASK"] == cpus_of_a_task


def test_more_gpus_for_a_run_on_one_node_fill_nodes_as_in_a_new_submission(slurm, project):
    project.write("site.yaml", "device: cpu\nresources: {gpus_per_node: 4}")
    project.script("pass", "resources: {gpus: 1}")
    run = project.finish(project.submit(cluster="site.yaml"))
    for overrides, size in [
        (["resources.gpus=4"], (1, 4)),
        (["resources.gpus=8"], (2, 4)),
        (["resources.gpus=4", "resources.gpus_per_node=2"], (2, 2)),
    ]:
        (plan,) = jobctl.rerun(run.id, overrides, dry_run=True)
        assert (plan.experiment["resources"]["nodes"], plan.experiment["resources"]["gpus_per_node"]) == size


def test_a_second_gres_is_asked_for_beside_the_gpus(slurm, project):
    project.script(SHOW, "resources: {sbatch: {gres: 'nvme:100'}}")
    assert "--gres=gpu:1,nvme:100" in project.plan().script
    assert run_and_see(project)[0]["gres/gpu"] == "1"


def test_a_budget_counts_the_gpus_of_a_whole_node(slurm, project):
    project.countdown(
        "args: {steps: 9999, step-seconds: 0.1}\nresources: {partition: whole}\nbudget: {gpu_hours: 0.009}"
    )
    details = project.finish(project.submit(), "stopped")
    assert details.allocations[0]["gpus"] == 4
    assert details.gpu_hours.total < 2 * 0.009


def test_a_service_takes_some_gpus_of_the_training_node(slurm, project):
    command = "echo GPUS=$CUDA_VISIBLE_DEVICES; python -m http.server --bind 127.0.0.1 {port}"
    project.script(SHOW, f"services: {{s: {{command: '{command}', gpus: 2, health: port}}}}")
    tres, seen = run_and_see(project)
    assert (tres["node"], tres["gres/gpu"], seen["LOCAL_RANK"]) == ("1", "3", "0")
    served = Path(jobctl.show().dir, "attempts/1/service-s.log").read_text().splitlines()[0]
    assert served == "GPUS=" + seen["CUDA_VISIBLE_DEVICES"].partition(",")[2]


def test_the_profile_names_the_supervisors_python(slurm, project):
    python = project.write("python-of-the-nodes", '#!/bin/sh\necho "by the other Python"\nexec python3 "$@"')
    python.chmod(0o755)
    project.write("site.yaml", f"supervisor_python: {python}")
    project.script("")
    assert "by the other Python" in project.output(project.finish(project.submit(cluster="site.yaml")), job=True)


def test_a_container_with_a_clean_environment_gets_what_a_rank_needs(slurm, project, monkeypatch, tmp_path):
    image = project.write("image.sif", "")
    stand_in = f"""
        while [[ $1 != {image} ]]; do [[ $1 == --bind=*disk* ]] && bound=$1; shift; done; shift
        test -d "${{bound##*:}}" || exit 9
        for name in ${{!APPTAINERENV_@}}; do kept+=("${{name#APPTAINERENV_}}=${{!name}}"); done
        exec env -i PATH="$PATH" "${{kept[@]}}" "$@"
    """
    project.wrap(monkeypatch, "apptainer", stand_in)
    monkeypatch.setenv("MY_API_KEY", "for-the-rank")
    project.write("site.yaml", f"container: {{image: image.sif, options: [--cleanenv]}}\nlocal_dir: {tmp_path}/disk")
    project.script(SHOW, "resources: {nodes: 2}\nsecrets: [MY_API_KEY]")
    seen = run_and_see(project, cluster="site.yaml")[1]
    assert (seen["WORLD_SIZE"], seen["MY_API_KEY"]) == ("2", "for-the-rank")
    assert "COLUMNS" not in seen


def test_temporary_files_and_caches_stay_out_of_a_folder_in_memory(slurm, project, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):  # which torch sets, in an earlier test
        monkeypatch.delenv(name, raising=False)
    project.script(SHOW)
    seen = run_and_see(project)[1]
    assert all(seen[name].startswith("/var/tmp/") for name in ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"))


def test_jobctl_run_lets_each_rank_see_all_gpus_after_gpus_per_task(slurm, project):
    project.script(SHOW)
    line = "jobctl run exp.yaml"
    slurm("sbatch", "--wait", "--ntasks=2", "--nodes=1", "--gpus-per-task=1", "-o", "/dev/null", "--wrap", line)
    assert json.loads(project.output(jobctl.show()))["CUDA_VISIBLE_DEVICES"].count(",") == 1


def test_a_refused_cpu_binding_fails_once_and_blames_no_node(slurm, project, monkeypatch):
    error_line = "srun: error: Task launch for StepId=1.0 failed on node gpu01: Unable to satisfy cpu bind request"
    project.wrap(monkeypatch, "srun", f"echo '{error_line}' >&2; exit 1")
    project.script("")
    details = project.finish(project.submit(), "failed")
    assert ([attempt.cause for attempt in details.attempts], details.excluded_nodes) == (["config_mismatch"], [])


@pytest.mark.parametrize(
    "error_line",
    [
        "srun: error: Unable to create step for job 1: Socket timed out on send/recv operation",
        "srun: error: Unable to confirm allocation for job 1: Connection reset by peer",
        "srun: error: Unable to confirm allocation for job 1: Zero Bytes were transmitted or received",
    ],
)
def test_an_srun_that_the_controller_does_not_answer_is_tried_again(slurm, project, monkeypatch, tmp_path, error_line):
    project.wrap(
        monkeypatch,
        "srun",
        f"mkdir {tmp_path}/once 2>/dev/null && {{ echo '{error_line}' >&2; exit 1; }}\nexec $real \"$@\"",
    )
    project.script("")
    assert [attempt.cause for attempt in project.finish(project.submit()).attempts] == ["network", None]


def test_a_node_is_not_excluded_if_the_job_could_then_not_start_or_once_a_day_has_passed(slurm, project):
    project.script("")
    first = Run.open(Path(project.submit(HELD).dir))
    bad_nodes.record(first, "gpu01", "node_failure")

    def excluded(*overrides):
        job = slurm("scontrol", "show", "job", project.submit(HELD, *overrides).job_id)
        return re.search(r"ExcNodeList=(\S*)", job)[1].replace("(null)", "")

    assert excluded("resources.constraint=fast") == "gpu01"
    assert excluded("resources.constraint=fast", "resources.nodes=2") == ""
    for path in project.home.rglob("gpu01.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"at": 0}))
    assert (excluded(), bad_nodes.to_avoid(first)) == ("", [])


@pytest.fixture
def other_cluster(slurm):
    """The environment of a second cluster. It has no node that works, and shares the accounts with the test cluster."""
    slurm.script("second")
    return os.environ | {"SLURM_CONF": str(slurm.dir / "other.conf")}


def test_from_another_cluster_a_queued_run_is_seen_as_queued(slurm, project, other_cluster):
    project.script("")
    run = project.submit(HELD)
    assert project.json("show", env=other_cluster)["state"] == "pending"
    assert "is still pending" in project.cli("resume", run.id, env=other_cluster, code=2).stderr
    project.cli("cancel", run.id, env=other_cluster)
    assert slurm.jobs_named(run.id) == []


def test_from_a_cluster_that_cannot_ask_a_run_is_stale_and_is_left_alone(slurm, project, other_cluster, monkeypatch):
    project.script("")
    run = project.submit(HELD)
    project.wrap(
        monkeypatch, "squeue", '[[ $1 == --clusters=* ]] && { echo "no such cluster" >&2; exit 1; }; exec $real "$@"'
    )
    env = other_cluster | {"PATH": os.environ["PATH"]}
    shown = project.json("show", env=env)
    assert (shown["state"], shown["stale"]) == ("pending", True)
    assert "on the cluster sandbox" in project.cli("resume", run.id, env=env, code=1).stderr


@pytest.mark.parametrize("named_by", ["SLURM_CLUSTERS", "the profile"])
def test_a_run_that_is_sent_to_another_cluster_is_followed_and_charged_there(slurm, project, other_cluster, named_by):
    if named_by == "the profile":
        project.write("site.yaml", "device: cpu\nclusters: sandbox")
        env = other_cluster
    else:
        project.write("site.yaml", "device: cpu\n")
        env = other_cluster | {"SLURM_CLUSTERS": "sandbox"}
    project.script("", "cluster: site.yaml\nresources: {account: root}")
    held = project.json("submit", "exp.yaml", HELD, env=env)["runs"][0]
    assert slurm.jobs_named(held["id"]) == [held["job_id"]]
    project.cli("cancel", held["id"], env=other_cluster)
    assert slurm.jobs_named(held["id"]) == []
    project.cli("submit", "exp.yaml", "--wait", env=env)
    until(lambda: project.json("show", env=other_cluster)["allocations"][0]["source"] == "sacct", 30)
    assert subprocess.check_output(["squeue", "-h"], env=other_cluster) == b""
