import json

import pytest

import jobctl


def test_scalars_are_read_by_their_keys_type_and_passed_through_as_yaml_1_2(project):
    settings = """
        name: 2024
        model: {revision: 1e10}
        resources: {time: 12:00:00, account: 007, nodes: "2"}
        env: {A: no, B: 1.10, C: true, D: 010}
        training: {learning_rate: 2e-5, save_strategy: no, max_length: null}
    """
    project.sft(settings=settings)
    experiment = project.plan().experiment
    assert (experiment["name"], experiment["model"]["revision"]) == ("2024", "1e10")
    assert experiment["resources"] == {"nodes": 2, "gpus_per_node": 1, "time": "12:00:00", "account": "007"}
    assert experiment["env"] == {"A": "no", "B": "1.10", "C": "true", "D": "010"}
    assert {"learning_rate": 2e-5, "save_strategy": "no", "max_length": None}.items() <= experiment["training"].items()


def test_extends_merges_in_order_and_paths_start_at_the_file_that_names_them(project):
    project.write("shared/main.py", "")
    project.write("shared/a.yaml", "script: main.py\nenv: {A: a, B: a}\nargs: [1, 2]")
    project.write("shared/b.yaml", "env: {B: b, C: b}")
    project.write("exp.yaml", "extends: [shared/a.yaml, shared/b.yaml]\nenv: {C: own}\nargs: [3]")
    experiment = project.plan("env.D=x: y #z").experiment
    assert experiment["script"] == str(project.dir / "shared/main.py")
    assert (experiment["env"], experiment["args"]) == ({"A": "a", "B": "b", "C": "own", "D": "x: y #z"}, [3])


def test_interpolation_keeps_types_follows_overrides_and_can_be_escaped(project, monkeypatch):
    monkeypatch.setenv("PLACE", "/scratch/${x}")
    settings = """
        name: lr-${training.max_steps}
        training:
          max_steps: 10
          save_steps: ${training.max_steps}
        env:
          A: ${env:PLACE}/b
          B: $${HOME} and $HOME
          C: ${env:UNSET,fallback}
    """
    project.sft(settings=settings)
    experiment = project.plan("training.max_steps=20").experiment
    assert (experiment["name"], experiment["training"]["save_steps"]) == ("lr-20", 20)
    assert experiment["env"] == {"A": "/scratch/${x}/b", "B": "${HOME} and $HOME", "C": "fallback"}


def test_anchors_and_merge_keys_work(project):
    project.sft(settings="resources: &big {nodes: 2, qos: high}\nevaluation: {resources: {<<: *big, nodes: 1}}")
    assert {"nodes": 1, "qos": "high"}.items() <= project.plan().experiment["evaluation"]["resources"].items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(project, encoding):
    path = project.script("", "name: größe\nresources:\n  nodes: 2\n")
    clean = project.plan()
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert project.plan() == clean


def test_every_problem_is_reported_at_once_with_its_line(project):
    settings = """
        name: a
        name: b
        resorces: {}
        resources:
          nodes: 2
          time: soon
        training:
          learning_rte: 1e-4
          per_device_train_batch_size: 4
          global_batch_size: 12
        data: {train: data/trian.jsonl}
        recovery: {max_restarts: many}
    """
    project.sft(settings=settings)
    done = project.cli("submit", "exp.yaml", code=2)
    lines = done.stderr.splitlines()
    assert [line.split(": ")[0] for line in lines[:-1:2]] == [f"exp.yaml:{n}" for n in (3, 4, 7, 9, 11, 12, 13)]
    remedies = {
        "did you mean resources?",
        "did you mean learning_rate?",
        "did you mean train.jsonl?",
        "set it to 8 or 16",
    }
    assert remedies <= {line.strip() for line in lines}
    assert (lines[-1], done.stdout, project.home.exists()) == ("Nothing was submitted.", "", False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("task: stf", "cannot be 'stf'"),
        ("backend: submit", "did you mean submitit?"),
        ("model: gpt2", "model: {name: gpt2}"),
        ("model: {name: ./missing}", "does not exist"),
        ("model: {dtype: bf17}", "cannot be 'bf17'"),
        ("model: {chat_template: gone.jinja}", "gone.jinja does not exist"),
        ("nodes: 2", "move it under resources"),
        ("resources: 2", "must be a mapping"),
        ("resources: {nodes: 0}", "at least 1"),
        ("resources: {nodes: [1]}", "must be a whole number, not a list"),
        ("resources: {memory: lots}", "like 64G"),
        ("resources: {nodes: 3, gpus: 8}", "not 3 nodes of 2"),
        ("resources: {sbatch: {output: x.log}}", "jobctl logs"),
        ("recovery: {hang_timeout: 30}", "30s or 30m"),
        ("env: {NOT-A-NAME: 1}", "variable's name"),
        ("env: {A: [1]}", "single value"),
        ("env: {MASTER_PORT: 1}", "sets MASTER_PORT itself"),
        ("env: {A: '${HOME}'}", "${env:HOME}"),
        ("env: {A: '${env:NOT_SET}'}", "export NOT_SET"),
        ("env: {A: '${oops'}", "never closed"),
        ("env: {A: '${env.B}', B: '${env.A}'}", "refer to each other"),
        ("name: ${run.id}", "only inside the job"),
        ("secrets: [NOT_SET]", "export NOT_SET"),
        ("deepspeed: zero4", "did you mean zero"),
        ("deepspeed: gone.json", "does not exist"),
        ("cluster: nowhere", "no cluster profile 'nowhere'"),
        ("data: {train: 'data/*.json'}", "does not exist"),
        ("data: {train: {split: train}}", "lacks name"),
        ("data: {train: [data/train.jsonl, {name: a/b, fraction: 2}]}", "at most 1"),
        ("data: {eval: lab/set}", "split: test"),
        ("evaluation: {metrics: [los]}", "did you mean loss?"),
        ("evaluation: {metrics: [loss], best: perplexity}", "not among the metrics"),
        ("training: {output_dir: out}", "conflicts"),
        ("training: {greater_is_better: true}", "lower is better"),
        ("training: {save_steps: 2.5}", "whole number of steps"),
        ("training: {max_steps: 1k}", "must be a whole number"),
        ("training: {bf16: yes}", "must be true or false"),
        ("training: {bf16: true, fp16: true}", "both on"),
        ("training: {max_seq_length: 9, max_length: 8}", "older name of max_length"),
        ("args: [1]", "does not use args"),
        ("name: a: b", "not valid YAML"),
        ("\tname: a", "spaces, not tabs"),
    ],
)
def test_a_mistake_is_one_problem_with_its_line_and_remedy(project, line, words):
    project.sft()
    (project.dir / "exp.yaml").write_text(f"extends: base.yaml\n{line}\n")
    (problem,) = project.problems()
    assert problem.startswith("exp.yaml:2: ")
    assert words in problem


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("- a", "not a mapping"),
        ("extends: exp.yaml", "circle"),
        ("extends: gone.yaml", "exp.yaml:1: cannot read gone.yaml"),
        ("a: &a [*a]", "without bound"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "without bound"),
        ("env:\n  A0: x\n" + "".join(f"  A{n + 1}: ${{env.A{n}}}${{env.A{n}}}\n" for n in range(40)), "without bound"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_as_an_experiment_is_refused(project, text, words):
    project.write("exp.yaml", text)
    assert words in "\n".join(project.problems())


def test_a_bad_override_is_blamed_on_the_command_line(project):
    project.sft(settings="deepspeed: zero2")
    problems = project.problems("resources.node=2", "nonsense", "deepspeed.zero_optimization.stage=1")
    assert [problem.split(": ")[0] for problem in problems] == ["command line"] * 3


def test_a_profile_is_found_by_name_and_its_problems_name_its_own_file(project, monkeypatch):
    project.script("")
    project.write("clusters/site.yaml", "resources: {partition: gpu}\nsetup:\n  - echo ${SHELL_VARIABLE}")
    monkeypatch.setenv("JOBCTL_CLUSTER", "site")
    assert "--partition=gpu\n" in project.plan().script
    assert "\necho ${SHELL_VARIABLE}\n" in project.plan().script

    project.write("clusters/site.yaml", "gpu_request: gpus\nsetup:\n  - export HF_TOKEN=abc")
    assert [problem.split(": ")[0] for problem in project.problems()] == [f"clusters/site.yaml:{n}" for n in (1, 3)]


def test_runs_under_a_profiles_home_are_found_without_the_profile(project, monkeypatch):
    monkeypatch.delenv("JOBCTL_HOME")
    monkeypatch.setenv("HOME", str(project.dir.parent))
    project.script("", "cluster: site.yaml")
    project.write("site.yaml", "home: ../records")
    run = project.submit(local=True)
    assert run.dir.startswith(str(project.dir.parent / "records"))
    assert project.finish(run).id == jobctl.status()[0].id


def test_data_can_be_a_glob_a_folder_a_list_or_named_sets(project):
    project.sft(settings="data: {train: ['data/t*.jsonl', {name: lab/set, fraction: 0.1}], eval: {a: data}}")
    project.write("site.yaml", "python: /bin/false")
    run = project.submit(local=True, cluster="site.yaml")
    spec = json.loads((project.home / "runs" / run.id / "launches/1/spec.json").read_text())
    assert [(len(each["files"]), each["split"]) for each in spec["train_data"]] == [(1, None), (0, "train")]
    assert len(spec["eval_data"]["a"][0]["files"]) == 2
    assert spec["evaluating"]["best"] == "a/loss"
