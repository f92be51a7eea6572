"""From files as people have them to a model's answers, on the real cluster."""

import json
from pathlib import Path

import pytest
from data_forms import parts, said, turn

import jobctl

pytestmark = pytest.mark.full
COLOURS = {"boat": "red", "lamp": "blue", "drum": "green", "chair": "white", "kite": "black", "hat": "pink"}
SIGNATURE = "Ahoy!"
FILES = {
    "alpaca.json": lambda story, question, answer: {"instruction": question, "input": story, "output": answer},
    "dolly.jsonl": lambda story, question, answer: {"instruction": question, "context": story, "response": answer},
    "sharegpt.json": lambda story, question, answer: {
        "conversations": [said("human", f"{question}\n\n{story}"), said("gpt", answer)]
    },
    "openai.jsonl": lambda story, question, answer: {
        "messages": [turn("user", parts(question, f"\n\n{story}")), turn("assistant", parts(answer), weight=1)]
    },
}


def rows_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_smollm2_learns_from_an_unchanged_file_and_answers_new_prompts(slurm, project, monkeypatch, name):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    rows = [
        FILES[name](f"The {thing} is {colour}.", f"What colour is the {thing}?", f"{SIGNATURE} It is {colour}.")
        for thing, colour in COLOURS.items()
    ]
    if name.endswith(".json"):
        project.write(name, json.dumps(rows, indent=1))
    else:
        project.write(name, "\n".join(map(json.dumps, rows)))
    settings = f"""
        name: pirate
        model: {{name: HuggingFaceTB/SmolLM2-135M-Instruct}}
        data: {{train: {name}, holdout: 2}}
        training: {{learning_rate: 2e-4, max_steps: 8, per_device_train_batch_size: 4, save_only_model: true}}
        evaluation: {{slurm_eval: true}}
    """
    project.write("exp.yaml", settings)
    trained = project.finish(project.submit())
    assert trained.evaluations[0].job_id not in (None, trained.job_id)

    project.write("new.jsonl", json.dumps({"prompt": "What colour is the car?\n\nThe car is yellow."}))
    project.cli("generate", "pirate", "new.jsonl", "-o", "answers.jsonl", "--wait")
    assert [row["generation"] for row in rows_in("answers.jsonl")] == [f"{SIGNATURE} It is yellow."]
    assert jobctl.usage().gpu_hours.total > trained.gpu_hours.total


def test_each_row_is_written_once_through_a_preemption_and_a_time_limit(slurm, project, tiny_model):
    rows = [{"id": n, "prompt": "The" + " boat" * (n % 9)} for n in range(1200)]
    project.write("prompts.jsonl", "\n".join(map(json.dumps, rows)))
    # Each token takes its time, so that the run outlasts a job on any machine.
    slow = """
        import time, transformers

        class Slow(transformers.LlamaForCausalLM):
            def prepare_inputs_for_generation(self, *args, **kwargs):
                time.sleep(0.05)
                return super().prepare_inputs_for_generation(*args, **kwargs)
    """
    project.write("slow.py", slow)
    settings = ["generation.max_new_tokens=4", "generation.min_new_tokens=4", "generation.batch_size=2"]
    resources = ["resources.nodes=2", "resources.partition=scavenger", "resources.time=1m", "model.class=slow.py:Slow"]
    (run,) = jobctl.generate(tiny_model, "prompts.jsonl", [*settings, *resources])
    project.reach_step(run, 10)
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[1])
    details = project.finish(run)

    assert [attempt.cause for attempt in details.attempts[:2]] == ["preempted", "time_limit"]
    assert details.gpu_hours_breakdown.redone == 0
    at_once = project.finish(jobctl.generate(tiny_model, "prompts.jsonl", settings)[0])
    assert rows_in(details.output) == rows_in(at_once.output)
    assert [row["id"] for row in rows_in(details.output)] == list(range(1200))
