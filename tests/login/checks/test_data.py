"""What `plan` and `submit` say of the data, as the model will see it."""

import json
import shutil

import pytest
from data_forms import ANSWER, FORMS, QUESTION, turn

import jobctl

CHATML = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
CHATML += "{{ '<assistant>' if add_generation_prompt }}"


@pytest.fixture
def rows(project, tiny_model):
    """Writes the training rows of an experiment whose model has a small chat template."""
    project.write("chat.jinja", CHATML)
    model = f"{{name: {tiny_model}, chat_template: chat.jinja}}"
    project.write("exp.yaml", f"model: {model}\ndata: {{train: rows.jsonl}}\nbackend: local")
    return lambda *records: project.write("rows.jsonl", "\n".join(map(json.dumps, records)))


def test_a_conversation_of_a_new_shape_is_checked_however_deep_it_lies(project, rows):
    rows(*[FORMS["sharegpt"].record] * 3000, FORMS["sharegpt with tools"].record)
    (problem,) = project.problems()
    assert problem.startswith("rows.jsonl:3001: the chat template ignores the tool call of turn 2")


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('No.') }}", "refuses this conversation (user, assistant): No."),
        ("{{ messages[0].content }}", "drops the text of turn 2 (assistant)"),
        ("{% for m in messages %}{{ m.content[:20] }}{% endfor %}", "drops the text of turn 1 (user)"),
        ("{{ ''.__class__.__mro__ }}", "refuses this conversation"),
    ],
)
def test_a_template_that_raises_or_loses_text_is_refused(project, rows, template, words):
    rows(FORMS["sharegpt"].record)
    project.write("chat.jinja", template)
    (problem,) = project.problems()
    assert problem.startswith("rows.jsonl:1: ") and words in problem


def test_a_role_that_the_template_does_not_name_is_refused(project, rows):
    rows({"messages": [turn("user", QUESTION), turn("asistant", ANSWER)]})
    assert "the role asistant" in project.problems()[0]
    project.write("chat.jinja", "{# 'asistant' #}" + CHATML)
    assert project.plan().samples == [f"⟦<user>{QUESTION}<eos><asistant>{ANSWER}<eos>⟧"]


def test_evaluation_data_and_a_large_json_array_are_checked_too(project, rows):
    rows(FORMS["alpaca"].record)
    project.write("tools.jsonl", json.dumps(FORMS["openai tools"].record))
    assert project.problems("data.eval=tools.jsonl")[0].startswith("tools.jsonl:1: the chat template ignores")
    large = [FORMS["openai tools"].record, *[{"messages": [turn("user", "a" * 10_000)]}] * 1001]
    project.write("large.json", json.dumps(large))
    assert project.problems("data.train=large.json")[0].startswith("large.json:1: the chat template ignores")


def test_a_mapping_that_leaves_out_a_filled_column_is_pointed_out(project, rows):
    rows(FORMS["alpaca"].record | {"input": ""}, FORMS["alpaca"].record)
    (note,) = project.plan("data.columns={prompt: instruction, completion: output}").notes
    assert note.startswith("rows.jsonl:2 has input, which your mapping leaves out")
    assert project.plan("data.preprocess={prompt: 'join(instruction, input)', completion: strip(output)}").notes == []
    assert project.plan().notes == []


def test_text_beside_an_instruction_is_trained_on_with_a_note_whose_remedy_works(project, rows):
    rows(FORMS["question"].record | {"text": "All of it."})
    plan = project.plan()
    assert plan.samples == ["⟦All of it.<eos>⟧"]
    mapping = plan.notes[0].partition("set data.columns: ")[2]
    assert project.plan(f"data.columns={mapping}").samples == [f"<user>{QUESTION}<eos><assistant>⟦{ANSWER}<eos>⟧"]


def test_plan_counts_tokens_as_transformers_does_and_says_what_max_length_cuts(project, rows, tiny_model):
    from transformers import AutoTokenizer

    records = [{"prompt": "boat " * count, "completion": "red " * count} for count in (2, 3, 10, 40)]
    rows(*records)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    lengths = [len(tokenizer(each["prompt"] + each["completion"]).input_ids) + 1 for each in records]
    plan = project.plan("training.max_length=20")
    counts = {"rows": 4, "counted_rows": 4, "mean": sum(lengths) / 4, "longest": lengths[-1]}
    assert plan.tokens == counts | {"max_length": 20, "cut_rows": 2, "lost_rows": 1}
    assert plan.notes[0].startswith("max_length 20 would cut 2 of 4 rows, and 1 would be left out")
    assert len(plan.samples) == 3
    assert len(project.plan("training.max_length=20", "data.long_rows=drop").samples) == 2
    assert "none of the 4 rows has a token to learn from" in project.problems("training.max_length=1")[0]


def test_without_tokenizer_json_the_text_is_still_shown_and_checked(project, rows, tiny_model):
    rows(FORMS["openai weights"].record)
    whole = project.plan()
    shutil.copytree(tiny_model, "other", ignore=shutil.ignore_patterns("tokenizer.json"))
    plan = project.plan("model.name=./other")
    assert (plan.samples, plan.tokens) == (whole.samples, None)
    assert plan.no_tokens == "the tokenizer's folder has no tokenizer.json"


def test_a_hub_models_template_is_read_from_its_small_files(project, rows, tiny_model, hub):
    named = [{"name": "default", "template": CHATML}]
    config = json.dumps({"chat_template": named, "eos_token": {"content": "</s>"}})
    hub.add("lab/chat", {"config.json": (tiny_model / "config.json").read_bytes(), "tokenizer_config.json": config})
    rows(FORMS["question"].record)
    assert project.plan("model={name: lab/chat}").samples == [f"<user>{QUESTION}</s><assistant>⟦{ANSWER}</s>⟧"]
    assert not [path for path in hub.requests if path.endswith("/tokenizer.json")]


def test_the_check_is_cached_in_private_until_the_data_or_the_template_changes(project, rows, monkeypatch):
    project.home.mkdir()
    rows(FORMS["question"].record)
    first = project.plan("training.max_length=25")
    with monkeypatch.context() as patched:
        patched.delattr("jobctl.login.checks.data.RecordCheck")
        again = project.plan("training.max_length=25", "training.learning_rate=1e-4")
    assert (again.samples, again.tokens, again.notes) == (first.samples, first.tokens, first.notes) != ([], None, [])
    (folder,) = (project.home / "cache").glob("data-*")
    assert folder.stat().st_mode & 0o077 == 0
    rows({"question": QUESTION, "answer": "It is tan."})
    assert "tan" in project.plan().samples[0]
    project.write("chat.jinja", "{{ messages[0].content }}")
    assert "drops the text" in project.problems()[0]


def test_labels_that_differ_in_case_are_refused_unless_they_are_listed(project, rows):
    rows(*({"text": "a", "label": label} for label in ("good", "bad", "Good")))
    (problem,) = project.problems("task=classification")
    assert problem.startswith("rows.jsonl:3: the label 'Good' would be another class than 'good' of rows.jsonl:1")
    assert project.plan("task=classification", "data.labels=[good, bad, Good]").samples[2] == "a → ⟦Good⟧"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.config.atention_dropout=0", "did you mean attention_dropout?"),
        ("model.config.attention_dropout=ten", "cannot be 'ten'"),
        ("training.assistant_only_loss=true", "marks the assistant's text"),
        ("generation.max_new_tokens=3", "task: sft does not use generation"),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(project, rows, override, words):
    rows(FORMS["sharegpt"].record)
    (problem,) = project.problems(override)
    assert words in problem


def test_plan_fits_a_screen_and_ends_with_its_warnings(project, rows):
    import subprocess
    import sys

    rows(*[FORMS["alpaca"].record | {"input": "boat " * 50}] * 30, FORMS["alpaca"].record | {"input": "boat " * 2000})
    command = [sys.executable, "-m", "jobctl", "plan", "exp.yaml", "deepspeed=zero2", "backend=sbatch"]
    lines = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).splitlines()
    assert sum(len(line) // 80 + 1 for line in lines) <= 24
    assert "note: max_length 1024 would cut 1 of 31 rows" in "\n".join(lines[-2:]) and lines[-1].startswith("note: ")
    assert "#SBATCH" not in "".join(lines) and f"⟦{ANSWER}<eos>⟧" in "".join(lines)
    full = project.cli(*command[3:], "--full").stdout
    assert "#SBATCH" in full and "zero_optimization" in full
    (planned,) = project.json(*command[3:])["runs"]
    assert planned["samples"] == jobctl.plan("exp.yaml")[0].samples and "#SBATCH" in planned["script"]
