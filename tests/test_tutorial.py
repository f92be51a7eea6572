"""The tutorial, followed to the letter on the test cluster: its files and commands are taken from the page."""

import json
import os
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest
from project import REPOSITORY

import jobctl

PAGE = REPOSITORY / "docs/tutorial.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

# For each command of the page, patterns that must match both the output on the page and the real output.
PROMISES = {
    "head -n 4 helpdesk.csv": [r"^question,answer\nMy job was preempted again\.,Ask the queue team at desk 9\.$"],
    "jobctl init": [r"^wrote clusters/sandbox\.yaml$", r"^wrote first\.yaml$"],
    "export JOBCTL_CLUSTER=sandbox": [],
    "jobctl prefetch helpdesk.yaml": [rf"^model {MODEL} at \w+: /", r"^Submissions now use these commits\.$"],
    "jobctl plan helpdesk.yaml training.learning_rte=1e-4": [
        r"^command line: training\.learning_rte is not an argument of SFTConfig",
        r"^  did you mean learning_rate\?$",
    ],
    "jobctl plan helpdesk.yaml": [
        rf"^helpdesk: sft of {MODEL} on helpdesk\.csv$",
        r"^  resources +1 node with 1 a100 GPU, time 00:30:00",
        r"^  GPU memory .* fits the 80\.0 GiB of a100$",
        r"^  GPU-hours +[\d.]+ \([\d.]+ to [\d.]+\)$",
        r"^  tokens .* in 40 rows; max_length 1024 cuts none$",
        r"^  1 .*My job was preempted again\..*⟦ ?Ask the queue team at desk 9\.<[^>]+>(\\n)?⟧$",
        r"^Nothing was submitted\.",
    ],
    "jobctl submit helpdesk.yaml": [r"^Submitted helpdesk as job \d+: run \w+$"],
    "jobctl status": [
        r"^RUN +NAME +DATE +STATE +JOB +STEP +LOSS +LEFT +GPU-H$",
        r"^\w+ +helpdesk +.{5,6} +(pending|running) ",
    ],
    "jobctl wait helpdesk": [
        r"^helpdesk \(run \w+\): completed$",
        r"^  step +30 of 30$",
        r"^  best +step [123]0: loss [\d.]+, perplexity [\d.]+$",
        r"^  model +/\S+/runs/\w+/model$",
    ],
    "jobctl show helpdesk": [
        r"^  saved +10, 20, 30$",
        r"^STEP +JOB +EVALUATION +loss +perplexity *\n( +[123]0 +\d+ +completed +[\d.]+ +[\d.]+ *(best)?\n){3}",
    ],
    "jobctl generate helpdesk questions.txt resources.gpus=1 -o answers.jsonl --wait": [
        r"^generate-questions \(run \w+\): completed$",
        r"^  rows +4 of 4$",
    ],
    "cat answers.jsonl": [r'\A(\{"text": "[^"]+", "generation": ".*"\}\n){4}\Z'],
    "jobctl usage": [
        r"^RUN +NAME +TRAINING +EVALUATION +GPU-HOURS +WASTED +BILLING$",
        r"^\w+ +helpdesk ",
        r"^\w+ +generate-questions ",
        r"^total ",
    ],
}


class Step(NamedTuple):
    command: str
    output_on_page: str


def steps_on_page():
    steps = []
    for block in re.findall(r"```console\n(.*?)```", PAGE.read_text(), re.S):
        for command_and_output in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, _, output = command_and_output.partition("\n")
            steps.append(Step(command, output))
    return steps


def write_files_of_page(project):
    text = PAGE.read_text()
    for link in re.findall(r"copy \[[^]]+\]\(([^)]+)\)", text):
        shutil.copy(PAGE.parent / link, project.dir)
    for name, content in re.findall(r"Save \w+ as `([^`]+)`:\n\n```\w+\n(.*?)```", text, re.S):
        project.write(name, content)


def broken_promises(command, output):
    return [pattern for pattern in PROMISES[command] if not re.search(pattern, output, re.M)]


def follow_page(monkeypatch):
    """Runs each command, and checks its exit code and its output."""
    monkeypatch.delenv("JOBCTL_CLUSTER")
    monkeypatch.setenv("COLUMNS", "100")
    for command, _ in steps_on_page():
        if command.startswith("export "):
            monkeypatch.setenv(*command.removeprefix("export ").split("="))
            continue
        done = subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        has_the_typing_mistake = "learning_rte" in command
        assert done.returncode == (2 if has_the_typing_mistake else 0), done.stdout
        assert broken_promises(command, done.stdout) == [], done.stdout


def answers(project):
    with open(project.dir / "answers.jsonl") as lines:
        return [json.loads(line) for line in lines]


def test_the_page_shows_what_is_checked_for_each_of_its_commands():
    steps = steps_on_page()
    assert [step.command for step in steps] == list(PROMISES)
    for command, output_on_page in steps:
        assert broken_promises(command, output_on_page) == []


def test_the_tutorial_works_with_a_tiny_model_under_the_real_ones_name(slurm, project, hub, tiny_model, monkeypatch):
    """Its random weights cannot learn the right answers in 30 steps, so only the real model's test checks those."""
    model_files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    hub.add(MODEL, model_files | {"chat_template.jinja": CHAT_TEMPLATE})
    write_files_of_page(project)

    follow_page(monkeypatch)

    run = jobctl.show("helpdesk")
    assert os.path.samefile(f"{run.dir}/best", run.best.path)
    assert len({evaluation.job_id for evaluation in run.evaluations} - {run.job_id}) == 3
    assert run.evaluations[-1].metrics["loss"] < run.evaluations[0].metrics["loss"]
    assert [row["text"] for row in answers(project)] == (project.dir / "questions.txt").read_text().splitlines()


@pytest.mark.full
@pytest.mark.timeout(2400)  # a real model trains on the CPUs, beside other tests
def test_the_tutorial_gives_the_answers_on_the_page_with_the_real_model(slurm, project, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    write_files_of_page(project)

    follow_page(monkeypatch)

    run = jobctl.show("helpdesk")
    assert run.best.step == 10
    assert "the model overfits" in " ".join(run.warnings)
    answers_on_page = dict(steps_on_page())["cat answers.jsonl"].splitlines()
    assert answers(project) == [json.loads(line) for line in answers_on_page]
