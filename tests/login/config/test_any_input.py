import contextlib
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jobctl
from jobctl.core.store import placeholders
from jobctl.login.config import dump
from jobctl.login.config.load import load

reusing_the_project = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
SECTIONS = {
    "": "name task script module args model data training deepspeed resources evaluation recovery env code secrets",
    "data.": "train eval",
    "resources.": "sbatch gpus",
    "training.": "save_steps global_batch_size logging_steps save_total_limit optim",
    "evaluation.": "resources metrics best",
}
KEYS = [prefix + key for prefix, keys in SECTIONS.items() for key in keys.split()]
KEYS += ["cluster", "start_from", "code.root", "model.chat_template"]
words = st.sampled_from(
    [
        "",
        "a",
        "0",
        "-1",
        "name",
        "train",
        "${name}",
        "${data}",
        "zero_optimization",
        "stage",
        "bf16",
        "optimizer",
        "params",
        "type",
        "steps",
    ]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)
awkward = st.text(st.sampled_from("a1e.:-#$ {}'\"\n%\\~é"), max_size=8)


@settings(reusing_the_project, max_examples=400)
@given(st.dictionaries(st.sampled_from(KEYS), values, min_size=1, max_size=2))
def test_any_value_under_any_key_gives_a_plan_or_an_input_error(project, changes):
    project.sft()
    with contextlib.suppress(jobctl.InputError):
        plan = project.plan(*(f"{key}={json.dumps(value)}" for key, value in changes.items()), check=False)
        assert plan.script.startswith("#!/bin/bash\n")


@reusing_the_project
@given(st.lists(awkward, max_size=3), awkward)
def test_the_stored_experiment_reads_back_the_same(project, args, value):
    project.write("main.py", "")
    experiment = placeholders.to_stored({"script": "main.py", "args": args, "env": {"A": value}})
    first = load(project.write("exp.yaml", json.dumps(experiment)))
    again = project.dir / "again.yaml"
    again.write_text(dump.to_yaml(dump.stored_experiment(first.experiment)))
    second = load(again)
    assert second.findings.problems == []
    assert (second.experiment.args, second.experiment.env) == (args, {"A": value})


@given(awkward, awkward)
def test_text_around_a_placeholder_stays_text(before, after):
    stored = placeholders.to_stored(before + placeholders.mark("run.dir") + after)
    assert placeholders.from_stored(stored, {"run.dir": "${X}"}) == before + "${X}" + after
