"""jobctl trains as the libraries alone would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from project import REPOSITORY
from weights import largest_difference

PLAIN = """
    import json, sys
    import datasets, deepspeed, trl
    task, model, data, config, arguments = sys.argv[1:]
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    args = getattr(trl, f"{task}Config")("out", use_cpu=True, bf16=False, deepspeed=config, **json.loads(arguments))
    rows = datasets.Dataset.from_json(data, cache_dir="cache")
    getattr(trl, f"{task}Trainer")(model, args=args, train_dataset=rows).train()
"""
OLDEST = ["transformers==5.17.0", "trl==1.14.0", "datasets==4.8.5", "huggingface-hub<2"]


def losses(checkpoint):
    history = json.loads(Path(checkpoint, "trainer_state.json").read_text())["log_history"]
    return [log["loss"] for log in history if "loss" in log]


@pytest.mark.parametrize(
    ("task", "data", "extra"),
    [
        ("SFT", "data/train.jsonl", {"max_length": 19}),
        pytest.param(
            "SFT",
            "data/train.jsonl",
            {"packing": True, "max_length": 64, "shuffle_dataset": True},
            marks=pytest.mark.full,
        ),
        pytest.param("DPO", "samples/preferences.jsonl", {}, marks=pytest.mark.full),
    ],
)
def test_the_losses_equal_a_plain_scripts_step_for_step(project, train, tiny_model, task, data, extra):
    data = REPOSITORY / "jobs" / data
    arguments = {"learning_rate": 3e-3, "max_steps": 8, "logging_steps": 1, "seed": 7, **extra}
    arguments |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    project.sft(
        tiny_model, f"task: {task.lower()}\ndata: {{train: {data}, eval: null}}\ntraining: {json.dumps(arguments)}"
    )
    details = train("deepspeed=zero2", "resources.gpus=2", "training.regroup=false")

    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    plain = [project.write("plain.py", PLAIN), task, tiny_model, data, REPOSITORY / "deepspeed_configs/zero2.json"]
    subprocess.run([*launcher, *plain, json.dumps(arguments)], check=True, timeout=300)
    assert losses(details.latest.path) == losses("out/checkpoint-8")
    assert len(set(losses(details.latest.path))) == 8
    assert largest_difference(details.model, "out/checkpoint-8") == 0


@pytest.mark.full
def test_sft_trains_evaluates_and_resumes_on_the_oldest_libraries(project, train, tiny_model, tmp_path):
    import jobctl

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "old"], check=True)
    (site,) = (tmp_path / "old").glob("lib/*/site-packages")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, *OLDEST], check=True
    )
    (site / "rest.pth").write_text(os.path.dirname(os.path.dirname(pytest.__file__)))  # torch and the others
    project.write("old.yaml", f"device: cpu\npython: {tmp_path}/old/bin/python")
    settings = """
        cluster: old.yaml
        model: {lora: {r: 4}}
        training: {learning_rate: 1e-2, max_steps: 12, save_steps: 6}
        evaluation: {metrics: [loss, f1], slurm_eval: false, generation: {max_new_tokens: 4}}
        deepspeed: zero2
    """
    project.sft(tiny_model, settings)
    first = train()
    assert [first.packages[name] for name in ("transformers", "trl", "datasets")] == ["5.17.0", "1.14.0", "4.8.5"]
    assert first.evaluations[1].metrics["loss"] < first.evaluations[0].metrics["loss"]
    assert "boat?⟦ The boat is yellow.<eos>⟧" in project.output(first)
    assert (
        project.finish(jobctl.resume(first.id, from_step=6)[0]).evaluations[1].metrics == first.evaluations[1].metrics
    )
