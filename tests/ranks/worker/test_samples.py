"""The job trains on what `plan` has shown, and checks the rows that `plan` did not read."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
from data_forms import FORMS, turn
from project import REPOSITORY

QWEN3 = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja"
full = pytest.mark.full


def logged_samples(project, run):
    lines = {}
    for number, line in re.findall(r"^  sample (\d+) \| (.*)$", project.output(run), re.M):
        lines.setdefault(number, []).append(line)
    return list(lines.values())


def records_of(*names):
    return "\n".join(json.dumps(FORMS[name].record) for name in names)


@pytest.mark.parametrize(
    ("settings", "records"),
    [
        pytest.param(
            "data: {holdout: 1}\nevaluation: {slurm_eval: false}",
            records_of("sharegpt", "sharegpt with tools", "openai weights", "openai tools", "openai system column"),
            id="chats",
        ),
        pytest.param("training: {max_length: 95}", records_of("alpaca", "dolly", "alpaca with history"), marks=full),
        pytest.param("model: {chat_template: null}", records_of("alpaca", "question"), marks=full),
        pytest.param("training: {assistant_only_loss: true}", records_of("openai weights", "openai tools"), marks=full),
        pytest.param("task: dpo", records_of("sharegpt preference", "preference with a text prompt"), marks=full),
        pytest.param(
            "task: grpo\nrewards: [exact_match]\n"
            "training: {num_generations: 2, per_device_train_batch_size: 2, max_completion_length: 2}",
            records_of("question", "sharegpt"),
            marks=full,
        ),
        pytest.param(
            f"task: seq2seq\nmodel: {{name: {REPOSITORY}/jobs/samples/t5.json, tokenizer_path: MODEL}}",
            records_of("alpaca", "sharegpt"),
            marks=full,
        ),
        pytest.param("task: classification", '{"text": "A", "label": 1}\n{"text": "B", "label": 2}', marks=full),
    ],
    ids=lambda value: value[:20],
)
def test_plans_samples_equal_the_jobs(project, train, tiny_model, settings, records):
    model = f"{{name: {tiny_model}, chat_template: {QWEN3}}}"
    project.write("base.yaml", f"model: {model}\ndata: {{train: rows.jsonl}}\ntraining: {{max_steps: 1}}")
    project.write("exp.yaml", "extends: base.yaml\n" + settings.replace("MODEL", str(tiny_model)))
    project.write("rows.jsonl", records)
    planned = project.plan(local=True).samples
    assert len(planned) >= 2
    assert logged_samples(project, train()) == [sample.splitlines() for sample in planned]


@full
def test_text_that_begins_with_bos_has_it_once(project, train, tiny_model):
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(tiny_model, project.dir / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<pad> $A", special_tokens=[("<pad>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": "<pad>", "pad_token": "<eos>"}))
    project.write("rows.txt", "<pad>With it.\nWithout it.")
    project.write("exp.yaml", "model: {name: ./model}\ndata: {train: rows.txt}\ntraining: {max_steps: 1}")
    wanted = ["⟦<pad>With it.<eos>⟧", "⟦<pad>Without it.<eos>⟧"]
    assert project.plan(local=True).samples == wanted
    assert logged_samples(project, train()) == [[text] for text in wanted]


@full
@pytest.mark.parametrize("streaming", ["false", "true"])
def test_the_job_refuses_a_dropped_turn_deep_in_a_large_file(project, train, tiny_model, streaming):
    plain = json.dumps({"messages": [turn("user", "Well?"), turn("assistant", "Yes.")], "notes": "x" * 10_000})
    project.write("large.jsonl", f"{plain}\n" * 1001 + records_of("openai tools"))
    model = f"{{name: {tiny_model}, chat_template: {QWEN3.with_stem('smollm2')}}}"
    project.write("exp.yaml", f"model: {model}\ndata: {{train: large.jsonl}}\ntraining: {{max_steps: 1}}")
    details = train(f"data.streaming={streaming}", state="failed")
    assert details.cause == "bad_data"
    assert "large.jsonl:1002: the chat template ignores the tool call" in details.reason
