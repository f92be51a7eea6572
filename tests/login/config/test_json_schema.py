import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from project import REPOSITORY

import jobctl
from jobctl.login.config import document, json_schema
from jobctl.login.config.findings import Findings
from jobctl.login.config.validation import Section, validate

VALIDATORS = {file: jsonschema.Draft7Validator(jobctl.schema(file)) for file in json_schema.FILES}


def parsed(text):
    return document.parse(text, document.Origin("test", Path()), [], numbered=False)


def errors(file, text):
    """As an editor reads it, by YAML 1.2."""
    return [error.message for error in VALIDATORS[file].iter_errors(parsed(text).as_data())]


def loader_takes(file, text):
    findings = Findings(parsed(text), [], [])
    validate(json_schema.FILES[file], findings.root, (), findings)
    return not findings.problems


def keys_of(section, above=()):
    for name, field in section.model_fields.items():
        path = (*above, name.rstrip("_"))
        yield path
        if Section in getattr(field.annotation, "__mro__", ()):
            yield from keys_of(field.annotation, path)


@pytest.mark.parametrize("file", json_schema.FILES)
def test_the_published_schema_is_current(project, file):
    jsonschema.Draft7Validator.check_schema(jobctl.schema(file))
    published = (REPOSITORY / f"schemas/{file}.json").read_text()
    assert project.cli("schema", file).stdout == published, f"run: jobctl schema {file} > schemas/{file}.json"


@pytest.mark.parametrize(("file", "pattern"), [("experiment", "*.yaml"), ("profile", "clusters/*.yaml")])
def test_every_example_is_valid(file, pattern):
    found = {path.name: errors(file, path.read_text()) for path in (REPOSITORY / "jobs").glob(pattern)}
    assert len(found) > 3 and not any(found.values()), found


@pytest.mark.parametrize(
    "text",
    [
        "extends: [a.yaml, b.yaml]",
        "resources: {nodes: '${env:NODES,2}', time: '${env:LIMIT}', gpus: null, account: 007}",
        "resources: ${evaluation.resources}",
        "model: {dtype: '${env:DTYPE}', trust_remote_code: '${env:TRUST}'}",
        "data: {holdout: '${env:SHARE}', eval: {web: [a.jsonl, {name: lab/b, split: test}]}}",
        "evaluation:\nmodel:\ndeepspeed:",
        "task: mine.py:train",
    ],
)
def test_what_only_the_loader_can_fill_in_is_valid(text):
    assert not errors("experiment", text)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("experiment", "trainig: {}"),
        ("experiment", "learning_rate: 1e-5"),
        ("experiment", "model: org/name"),
        ("experiment", "model: {dtype: bf16}"),
        ("experiment", "model: {quantization: 3bit}"),
        ("experiment", "model: {trust_remote_code: maybe}"),
        ("experiment", "training: [1]"),
        ("experiment", "data: {train: [{name: a, fraction: 1.5}]}"),
        ("experiment", "data: {train: {name: a, spilt: train}}"),
        ("experiment", "resources: {node: 2}"),
        ("experiment", "resources: {nodes: 0}"),
        ("experiment", "resources: {nodes: two}"),
        ("experiment", "resources: {gpus: 1.5}"),
        ("experiment", "resources: {time: 2 weeks}"),
        ("experiment", "resources: {memory: lots}"),
        ("experiment", "recovery: {hang_timeout: soon}"),
        ("experiment", "evaluation: {resources: {partition: a b}}"),
        ("experiment", "env: {NOT-A-NAME: 1}"),
        ("experiment", "backend: slurm"),
        ("profile", "partition: gpu"),
        ("profile", "gpu_request: gpus"),
        ("profile", "gpu_types: {h100: {account: lab}}"),
        ("profile", "setup: {module: cuda}"),
    ],
)
def test_a_mistake_is_invalid_for_the_editor_as_for_the_loader(file, text):
    assert errors(file, text) and not loader_takes(file, text)


WORDS = "null 0 1 -1 007 0x10 0.5 1e-3 1.5 True OFF off yes never a é.b a.py:f m:f 4bit zero3 64G 1.5TiB 90s 1h30m"
SCALARS = st.sampled_from([*WORDS.split(), "12:00:00", "2-00:00", "'2 days'", "'3'", "''", "'a b'"])
NAMES = st.sampled_from(["name", "split", "tasks", "patience", "image", "pad_token", "mail-type", "A"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(NAMES, inner).map(lambda pair: "{{{}: {}}}".format(*pair))
    ),
    max_leaves=3,
)


@settings(max_examples=40)
@given(VALUES)
def test_the_schema_takes_whatever_the_loader_takes(value):
    for file, kind in json_schema.FILES.items():
        for path in keys_of(kind):
            text = "".join(f"{{{key}: " for key in path) + value + "}" * len(path)
            assert not (loader_takes(file, text) and errors(file, text)), text


@pytest.mark.parametrize("file", json_schema.FILES)
def test_every_key_has_a_description(file):
    schema = jobctl.schema(file)
    for section in (schema, *schema["definitions"].values()):
        assert section["properties"]
        assert [name for name, key in section["properties"].items() if not key.get("description")] == []


def test_the_installed_trainers_arguments_are_offered_on_request(project):
    offered = json.loads(project.cli("schema", "--trainer").stdout)["properties"]["training"]["properties"]
    assert {"global_batch_size", "packing", "num_generations", "max_target_length"} <= offered.keys()
    assert "cosine" in offered["lr_scheduler_type"]["examples"]
