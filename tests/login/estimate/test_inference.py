"""The GPUs that a job asks for which only runs a model."""

import json

import pytest

import jobctl

SITE = "resources: {gpu_type: a100-80}"


@pytest.fixture
def plan_for(project, models):
    """The plan for a model of that name, of which there is only the config."""

    def plan(name, *overrides, profile=SITE):
        project.write("model/config.json", json.dumps(models[name]))
        cluster = str(project.write("site.yaml", profile))
        return jobctl.plan("exp.yaml", overrides, cluster=cluster, check=False)[0]

    return plan


@pytest.mark.parametrize(
    ("name", "overrides", "gpus"),
    [
        ("llama-2-7b", [], 1),
        ("llama-2-70b", [], 3),
        ("llama-2-70b", ["task=dpo"], 5),
        ("llama-2-70b", ["model.lora={}", "model.quantization=4bit"], 1),
        ("llama-2-70b", ["evaluation.resources.gpu_type=h200"], 2),
        ("llama-2-70b", ["evaluation.resources.gpus=8"], 8),
    ],
)
def test_an_evaluation_asks_for_the_gpus_that_hold_the_model(project, plan_for, name, overrides, gpus):
    project.sft("./model")
    assert plan_for(name, *overrides).experiment["evaluation"]["resources"]["gpus_per_node"] == gpus


def test_an_evaluation_asks_for_one_node_at_most_and_says_so(project, plan_for):
    project.sft("./model")
    plan = plan_for("llama-2-70b", profile="resources: {gpu_type: v100-16, gpus_per_node: 4}")
    assert plan.experiment["evaluation"]["resources"]["gpus_per_node"] == 4
    assert any("they may not fit" in note for note in plan.notes)


def test_generate_asks_for_the_gpus_that_hold_the_model(project, plan_for):
    project.write("prompts.txt", "Hello")
    project.write("exp.yaml", "task: generate\nmodel: {name: ./model}\ndata: {prompts: prompts.txt}")
    assert plan_for("llama-2-70b").experiment["resources"]["gpus_per_node"] == 3
