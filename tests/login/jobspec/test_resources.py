import re

import pytest

SITE = """
    resources: {partition: gpu, account: lab@a100, constraint: gpu, gpus_per_node: 4, time: 2h}
    gpu_request: gpus-per-node
    gpu_types:
      h100: {resources: {account: lab@h100}, setup: [module load arch/h100]}
    setup: [module load cuda]
"""


def directives(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.M))


def test_resources_become_directives(project):
    resources = "{nodes: 2, gpus_per_node: 8, gpu_type: a100, time: 1d2h, cpus_per_gpu: 6, memory: 1.5 TB"
    project.script("", f"resources: {resources}, exclude: [a, b], sbatch: {{exclusive: true, mail_type: END}}}}")
    script = project.plan().script
    assert directives(script) == {
        "nodes": "2",
        "ntasks-per-node": "8",
        "gres": "gpu:a100:8",
        "cpus-per-task": "6",
        "time": "1-02:00:00",
        "mem": "1536G",
        "exclude": "a,b",
        "exclusive": "",
        "mail-type": "END",
        "requeue": "",
        "open-mode": "append",
        "export": "ALL",
    }
    assert re.search(r"srun --nodes=2 --ntasks=16 .*--cpus-per-task=6", script)


@pytest.mark.parametrize(("gpus", "nodes", "each"), [(8, "2", "4"), (2, "1", "2"), (0, "1", None)])
def test_a_gpu_count_takes_the_nodes_shape_from_the_profile(project, gpus, nodes, each):
    project.script("", f"resources: {{gpus: {gpus}}}")
    found = directives(project.plan(cluster=str(project.write("site.yaml", SITE))).script)
    assert (found["nodes"], found.get("gpus-per-node"), "gres" in found) == (nodes, each, False)


def test_an_evaluation_inherits_only_account_partition_qos_and_gpu_type(project):
    project.sft(settings="resources: {nodes: 4, gpu_type: h100, qos: high, memory: 400G, sbatch: {exclusive: true}}")
    plan = project.plan(cluster=str(project.write("site.yaml", SITE)))
    found = directives(plan.eval_script)
    assert (found["account"], found["qos"], found["constraint"]) == ("lab@h100", "high", "gpu")
    assert (found["nodes"], found["gpus-per-node"], found["time"]) == ("1", "h100:1", "01:00:00")
    assert not {"mem", "exclusive"} & found.keys()
    assert "module load cuda\nmodule load arch/h100\n" in plan.eval_script


def test_a_profile_can_name_its_own_template(project):
    project.script("", "cluster: site.yaml")
    project.write("site.yaml", "template: own.j2")
    project.write("own.j2", "#!/bin/bash\necho ${#PATH} {{ kind }}\nexec {{ supervisor }}\n")
    assert project.plan().script.startswith("#!/bin/bash\necho ${#PATH} training\nexec ")
    project.write("own.j2", "#!/bin/bash\n")
    assert "never starts the supervisor" in project.problems()[0]
