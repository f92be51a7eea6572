"""An imported recipe trains as TRL's own script does with that recipe."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from project import REPOSITORY
from weights import largest_difference

import jobctl

RECIPE = """
    model_name_or_path: {model}
    datasets: [{{path: json, data_files: {data}}}]
    learning_rate: 3e-3
    lr_scheduler_type: cosine
    warmup_steps: 2
    max_steps: 6
    logging_steps: 1
    per_device_train_batch_size: 2
    gradient_accumulation_steps: 2
    output_dir: out
    use_cpu: true
    {extra}
"""


def losses(checkpoint):
    history = json.loads(Path(checkpoint, "trainer_state.json").read_text())["log_history"]
    return [each["loss"] for each in history if "loss" in each]


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "data", "extra"),
    [
        ("sft", "data/train.jsonl", "max_length: 19"),
        ("sft", "data/train.jsonl", "use_peft: true"),
        ("dpo", "samples/preferences.jsonl", "beta: 0.3"),
    ],
)
def test_the_losses_equal_those_of_trls_script(project, tiny_model, monkeypatch, task, data, extra):
    monkeypatch.setenv("HF_HOME", str(project.dir.parent / "hf"))
    project.write("recipe.yaml", RECIPE.format(model=tiny_model, data=REPOSITORY / "jobs" / data, extra=extra))
    launch = project.write("launch.yaml", "distributed_type: MULTI_CPU\nnum_processes: 2")
    jobctl.import_recipe("recipe.yaml", accelerate=launch, output="exp.yaml")
    cluster = str(project.write("cpu.yaml", "device: cpu"))
    ours = project.finish(project.submit("training.regroup=false", local=True, cluster=cluster))

    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*launcher, "-m", f"trl.scripts.{task}", "--config", "recipe.yaml"], check=True, timeout=600)
    assert losses(ours.latest.path) == losses("out/checkpoint-6")
    assert len(set(losses(ours.latest.path))) >= 5
    assert largest_difference(ours.model, "out") == 0


@pytest.mark.full
def test_an_open_r1_recipe_trains_on_its_conversations(project, tiny_model):
    recipe = f"""
        model_name_or_path: {tiny_model}
        chat_template: "{{% for turn in messages %}}[{{{{ turn.role }}}}: {{{{ turn.content }}}}]{{% endfor %}}"
        dataset_name: sums
        dataset_prompt_column: problem
        system_prompt: Think.
        reward_funcs: [format, tag_count]
        num_generations: 4
        max_completion_length: 4
        max_steps: 2
    """
    project.write("sums/train.jsonl", '{"problem": "1 + 1", "solution": "2"}\n' * 8)
    jobctl.import_recipe(project.write("recipe.yaml", recipe), output="exp.yaml")
    run = project.finish(project.submit(local=True, cluster=str(project.write("cpu.yaml", "device: cpu"))))
    assert "[system: Think.][user: 1 + 1]" in project.output(run)
