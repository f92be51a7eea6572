"""A profile can say what real centres ask for. The scripts are read here; none has run at a centre."""

import re
import shlex

import pytest
from project import REPOSITORY

from jobctl.login.config.load import load_profile

UNSHIPPED = {
    "leonardo": """
        resources: {partition: boost_usr_prod, account: grant, gpus_per_node: 4, cpus_per_gpu: 8}
        gpu_types: {a100: {like: a100-80, memory_gib: 64}}
        offline: true
    """,
    "juwels-booster": """
        resources: {partition: booster, account: grant, gpus_per_node: 4}
        host_suffix: i
        interface: ib0
        whole_nodes: true
    """,
    "narval": """
        resources: {account: def-grant, gpu_type: a100, gpus_per_node: 4}
        gpu_request: gpus-per-node
        shortest_job: 1h
        poll_interval: 2m
        local_dir: $SLURM_TMPDIR
    """,
}


@pytest.fixture
def at(project, monkeypatch):
    """Plans eight GPUs at a centre, and gives the plan and the options of its two scripts."""
    monkeypatch.delenv("JOBCTL_HOME")
    for name in ("HOME", "WORK", "SCRATCH"):
        monkeypatch.setenv(name, str(project.dir.parent / name.lower()))
    monkeypatch.setenv("IDRPROJ", "abc")
    project.sft(settings="resources: {gpus: 8, time: 2h, memory: 200G}")

    def plan(centre, *overrides):
        shipped = REPOSITORY / f"jobs/clusters/{centre}.yaml"
        path = project.write(f"{centre}.yaml", UNSHIPPED[centre]) if centre in UNSHIPPED else shipped
        made = project.plan(*overrides, cluster=str(path), check=False)
        return made, options_of(made.script), options_of(made.eval_script or "")

    return plan


def options_of(script):
    words = (shlex.split(line)[0] for line in re.findall(r"^#SBATCH --(.*)", script, re.M))
    return {name: value for name, _, value in (word.partition("=") for word in words)}


def test_perlmutter_gets_the_gpu_constraint_and_evaluates_on_a_shared_node(at):
    _, train, evaluation = at("perlmutter")
    assert train.items() >= {"constraint": "gpu", "qos": "regular", "nodes": "2", "gpus-per-node": "4"}.items()
    assert evaluation.items() >= {"constraint": "gpu", "qos": "shared", "gpus-per-node": "1"}.items()


@pytest.mark.parametrize(
    ("kind", "nodes", "constraint", "qos", "modules"),
    [
        ("v100", "2", "v100-32g", "qos_gpu-t3", []),
        ("a100", "1", "a100", "qos_gpu_a100-t3", ["arch/a100"]),
        ("h100", "2", "h100", "qos_gpu_h100-t3", ["arch/h100"]),
    ],
)
def test_at_jean_zay_the_account_constraint_qos_and_module_follow_the_gpu_type(
    at, kind, nodes, constraint, qos, modules
):
    plan, train, evaluation = at("jean-zay", f"resources.gpu_type={kind}")
    for options in (train, evaluation):
        assert options.items() >= {"account": f"abc@{kind}", "constraint": constraint, "qos": qos}.items()
    assert train["nodes"] == nodes and "mem" not in train
    assert re.findall(r"^module load (.*)", plan.script, re.M) == modules
    assert "/work/jobctl/" in plan.script


def test_trillium_gets_no_memory_request_no_job_from_a_job_and_nothing_in_the_home_folder(at, project):
    plan, train, _ = at("trillium", "resources.time=5m")
    assert train.items() >= {"gpus-per-node": "4", "time": "00:15:00"}.items()
    assert not train.keys() & {"mem", "partition", "gres"}
    assert plan.eval_script is None
    assert "/scratch/jobctl/" in plan.script and str(project.dir.parent / "home") not in plan.script


def test_leonardo_gets_an_untyped_gres_and_stays_offline(at, project):
    plan, train, _ = at("leonardo")
    assert train.items() >= {"gres": "gpu:4", "nodes": "2"}.items()
    assert "HF_HUB_OFFLINE" in plan.script
    assert load_profile("leonardo.yaml", project.dir).gpu_types["a100"].memory_gib == 64


def test_juwels_booster_names_the_fast_network(at, project):
    plan, train, _ = at("juwels-booster")
    assert train.items() >= {"gres": "gpu:4", "partition": "booster"}.items()
    assert "NCCL_SOCKET_IFNAME" in plan.script
    assert load_profile("juwels-booster.yaml", project.dir).host_suffix == "i"


def test_narval_gets_typed_gpus_and_no_job_under_an_hour(at):
    _, train, evaluation = at("narval", "evaluation.resources.time=10m")
    assert train.items() >= {"gpus-per-node": "a100:4", "time": "02:00:00"}.items()
    assert evaluation.items() >= {"gpus-per-node": "a100:1", "time": "01:00:00"}.items()
