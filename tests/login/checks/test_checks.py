import dataclasses
import importlib
import sys

import pytest

from jobctl.core.catalog import TRAINING_TASKS
from jobctl.login.checks import trainer_source
from jobctl.login.checks.job_python import JobPython


@pytest.mark.parametrize("task", TRAINING_TASKS.values(), ids=TRAINING_TASKS)
def test_the_arguments_read_from_source_are_those_of_the_real_class(task):
    real = getattr(importlib.import_module(task.config_module), task.config_class)
    found = trainer_source.signature(task, JobPython(sys.executable, None))
    assert set(found.annotations) == {field.name for field in dataclasses.fields(real) if field.init}


def test_a_check_that_cannot_be_made_is_a_note_and_no_check_skips_it(project):
    project.sft(settings="training: {learning_rte: 1}")
    project.write("site.yaml", "python: /only/on/the/nodes/python")
    assert "were not checked" in project.plan(cluster="site.yaml").notes[0]
    assert project.plan(check=False).notes == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "a",}', "not JSON"),
        (b'{"txt": "a"}', "no column to train on among txt"),
        (b'{"text": null}', "text cannot be null"),
        (b'{"prompt": "a", "completion": "b"}', "same form"),
        (b'{"messages": [{"role": "user", "contents": "a"}]}', "did you mean content?"),
        (b'{"text": "\xe9"}', "save the file as UTF-8"),
        (b"[1]", "a JSON array"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(project, line, words):
    project.sft()
    (project.dir / "data/train.jsonl").write_bytes(b'\xef\xbb\xbf{"text": "fine", "id": 1}\r\n\r\n' + line)
    (problem,) = project.problems()
    assert problem.startswith("data/train.jsonl:3: ")
    assert words in problem


def test_conversations_need_a_chat_template(project, tiny_model):
    project.sft(tiny_model)
    project.write("data/train.jsonl", '{"messages": [{"role": "user", "content": "a"}]}')
    assert "no chat template" in project.problems()[0]


def test_the_files_of_one_set_must_share_a_form(project):
    project.sft(settings="data: {train: data}")
    project.write("data/valid.jsonl", '{"text": "a"}')
    (problem,) = project.problems()
    assert problem.startswith("data/valid.jsonl: its records have another form than those of data/train.jsonl")
