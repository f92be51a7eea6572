"""What is refused, translated or noted before a built-in task is queued."""

import os
import subprocess
import sys

import pytest
from project import REPOSITORY

GRPO = "task: grpo\nrewards: "


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("task: dpoo", "did you mean dpo?"),
        ("task: grpo", "needs rewards"),
        (GRPO + "exact_mach", "did you mean exact_match?"),
        (GRPO + "length", "needs target"),
        (GRPO + "[{name: length, targett: 3}]", "did you mean target?"),
        (GRPO + "own.py:scor", "did you mean score?"),
        (GRPO + "gone.py:score", "gone.py does not exist"),
        (GRPO + "no_such_package.mod:score", "there is no module"),
        (GRPO + "own:score\ntraining: {global_batch_size: 12}", "groups of 8"),
        ("evaluation: {metrics: [rougel]}", "did you mean rougeL?"),
        ("evaluation: {metrics: [reward_accuracy]}", "task: sft has no metric"),
        ("evaluation: {metrics: [reward]}", "needs reward functions"),
        ("evaluation: {metrics: [own.py:score], best: scorre}", "did you mean score?"),
        ("evaluation: {lm_eval: hellaswog}", "did you mean hellaswag?"),
        ("evaluation: {commands: {a: b}, slurm_eval: false}", "a job of their own"),
        ("data: {eval: null}\nevaluation: {early_stopping: 2}", "no data to evaluate on"),
        ("data: {preprocess: 'claen(prompt)'}", "did you mean clean?"),
        ("data: {preprocess: 'clean(prompt'}", "never closed"),
        ("data: {eval: null, preprocess: 'clean(promt)'}", "train.jsonl:1: this record has no column promt"),
        ("data: {eval_preprocess: 'join(prompt)'}\nevaluation: {metrics: [bleu]}", "bleu needs a prompt"),
        ("data: {streaming: true}", "a stream has no end"),
        ("data: {train: [{name: data/train.jsonl, weight: 2}, data/valid.jsonl]}", "give each a weight"),
        ("task: dpo\ndata: {eval: null}", "reads prompt and chosen and rejected"),
        ("task: classification\ndata: {columns: {text: prompt, label: prompt}}", "valid.jsonl:1: the label"),
        ("model: {quantization: 4bit}", "for QLoRA"),
        ("model: {quantization: 4bit, lora: {}}\ndeepspeed: zero3", "not sharded"),
        ("model: {unsloth: true}", "jobctl[unsloth]"),
        ("training: {use_liger_kernel: true}", "jobctl[liger]"),
        ("training: {use_liger_kernel: true}\nresources: {gpus: 0}", "needs an NVIDIA GPU"),
        ("training: {optim: adamw_toch}", "did you mean adamw_torch?"),
        ("model: {name: 'run:nowhere@best'}", "there is no run 'nowhere'"),
        ("accelerate: {distributed_type: FSDP}\ndeepspeed: zero2", "both set"),
        ("launcher: torchrun", "does not use launcher"),
    ],
)
def test_a_mistake_is_one_problem_with_a_remedy(project, settings, words):
    project.sft(settings=settings)
    project.write("own.py", "import torch\ndef score(completions): ...")
    (problem,) = project.problems()
    assert words in problem


def test_older_argument_names_are_translated_with_a_note(project):
    older = "evaluation_strategy: steps, evaluation_steps: 7, warmup_ratio: 0.1, max_seq_length: 64"
    project.sft(settings=f"training: {{{older}, warmup_steps: 0, overwrite_output_dir: true}}")
    plan = project.plan()
    assert {"eval_strategy": "steps", "eval_steps": 7, "warmup_steps": 0.1, "max_length": 64}.items() < plan.experiment[
        "training"
    ].items()
    assert len([note for note in plan.notes if note.startswith("training.")]) == 5


def test_a_text_metric_turns_generation_on(project):
    project.sft(settings="task: seq2seq\nevaluation: {metrics: rouge}")
    experiment = project.plan().experiment
    assert experiment["training"]["predict_with_generate"] is True
    assert experiment["evaluation"]["metrics"] == ["rouge1", "rouge2", "rougeL"]


def test_an_accelerate_config_for_deepspeed_becomes_its_config(project):
    config = "{zero_stage: 3, offload_optimizer_device: cpu, gradient_accumulation_steps: 4}"
    project.write("acc.yaml", f"distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config: {config}")
    project.sft(settings="deepspeed: acc.yaml")
    found = project.plan().deepspeed
    assert found["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    assert (found["zero_optimization"]["stage"], found["gradient_accumulation_steps"], found["bf16"]["enabled"]) == (
        3,
        4,
        True,
    )


def test_list_shows_what_is_built_in_installed_and_offered_by_packages(project, monkeypatch):
    from transformers.trainer_utils import SchedulerType
    from transformers.training_args import OptimizerNames

    project.write("site/lab-1.dist-info/METADATA", "Name: lab\nVersion: 1")
    points = "[jobctl.rewards]\nkind = lab:kind\n[jobctl.presets]\nmine = lab:config\n[jobctl.tasks]\ngreet = lab:greet"
    project.write("site/lab-1.dist-info/entry_points.txt", points)
    project.write(
        "site/lab.py", "def config(): return {'zero_optimization': {'stage': 1}}\ndef greet(to): print('hello', to)"
    )
    monkeypatch.setenv("PYTHONPATH", str(project.dir / "site"))
    found = {kind: [each["name"] for each in entries] for kind, entries in project.json("list").items()}
    assert found["optimizers"] == [each.value for each in OptimizerNames]
    assert found["schedulers"] == [each.value for each in SchedulerType]
    assert "lab:kind, from lab" in project.cli("list", "rewards").stdout

    project.sft(settings=GRPO + "kind\ndeepspeed: mine")
    assert project.json("plan", "exp.yaml")["runs"][0]["deepspeed"]["zero_optimization"] == {"stage": 1}
    project.write("own.yaml", "task: greet\nargs: {to: all}")
    project.cli("submit", "own.yaml", "--local", "--wait")
    assert "hello all" in project.cli("logs").stdout


def test_the_examples_are_sound_and_planning_them_imports_no_training_library(tiny_model, tmp_path):
    import shutil

    folder = shutil.copytree(REPOSITORY / "jobs", tmp_path / "jobs", ignore=shutil.ignore_patterns("tiny-model"))
    os.symlink(tiny_model, folder / "tiny-model")
    names = ["sft", "dpo", "grpo", "pretrain", "seq2seq", "classification", "iterative_sft", "fsdp", "own_trainer"]
    code = f"import jobctl, sys\nfor name in {names}: jobctl.plan(name + '.yaml')\nprint(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).split()
    assert not {"torch", "transformers", "datasets", "pyarrow"} & set(modules)
