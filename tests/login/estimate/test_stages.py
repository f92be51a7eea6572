"""The stages of a pipeline whose model or data an earlier stage has yet to write."""

import json

import pytest

import jobctl

PIPELINE = """
resources: {gpus: 1, gpu_type: a100-80}
stages:
  first:
    model: {name: ./model, lora: {r: 8}}
    data: {train: rows.jsonl}
  answer:
    task: generate
    model: {name: "run:first@latest"}
    data: {prompts: prompts.jsonl}
    generation: {max_new_tokens: 400}
  filter:
    script: filter.py
    data: {train: "${stages.answer.output}"}
  by_path:
    model: {name: "${stages.first.model}", lora: {r: 8}}
    data: {train: rows.jsonl}
  on_answers:
    model: {name: "run:by_path@latest", lora: {r: 8}}
    data: {train: "${stages.answer.output}"}
    training: {global_batch_size: 8, num_train_epochs: 1}
  on_filtered:
    model: {name: ./model, lora: {r: 8}}
    data: {train: "${stages.filter.dir}/kept.jsonl"}
    training: {global_batch_size: 8, num_train_epochs: 1}
"""


@pytest.fixture
def estimates(project, models):
    project.write("model/config.json", json.dumps(models["llama-2-7b"]))
    project.write("model/model.safetensors", "")
    project.write("rows.jsonl", '{"prompt": "Why?", "completion": "Because."}\n' * 100)
    project.write("prompts.jsonl", '{"prompt": "Why?"}\n' * 200)
    project.write("filter.py", "")
    project.write("exp.yaml", PIPELINE)
    plans = jobctl.plan("exp.yaml", check=False)
    return {plan.experiment["name"].removeprefix("exp-"): plan.estimate for plan in plans}


def test_stage_that_names_an_earlier_model_by_its_path_is_estimated_like_it(estimates):
    assert estimates["by_path"]["gpu_hours"] == estimates["first"]["gpu_hours"]
    assert estimates["on_answers"]["parameters"] == estimates["first"]["parameters"]


@pytest.mark.parametrize("stage", ["on_answers", "on_filtered"])
def test_data_to_come_is_judged_by_what_its_writer_reads_with_a_wide_range(estimates, stage):
    estimate = estimates[stage]
    assert estimate["steps"] == 200 / 8
    assert "200 rows of about 30" in " ".join(estimate["assumptions"])
    assert estimate["gpu_hours"]["high"] / estimate["gpu_hours"]["low"] > 20
    assert estimate["disk_gib"] is None
