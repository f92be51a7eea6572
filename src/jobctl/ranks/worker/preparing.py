"""The work of a job without GPUs: it prepares a run's data as training would, but loads no model."""

import types
from pathlib import Path
from typing import Any

from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import compat, devices, ranks
from jobctl.ranks.worker.data import tokens
from jobctl.ranks.worker.tasks.base import Task

_TOKENIZED_BEFOREHAND = ("sft", "dpo", "classification", "seq2seq")


def prepare(task: Task) -> None:
    rows = task.first_rows()
    rule = task.spec.evaluating
    if rule and rule.metrics:
        task.store.evaluation_rows()
    if task.spec.task in _TOKENIZED_BEFOREHAND:
        _tokenize(task, rows)
    ranks.wait_for_all()
    devices.tear_down()


def _tokenize(task: Task, rows: Any) -> None:
    obstacle = _why_it_takes_the_model(task, rows)
    if obstacle:
        if task.context.rank == 0:
            print(f"the training job will tokenize the rows, because of {obstacle}")
        return
    task.with_images = False
    task.processor = task.fitting.tokenizer
    if task.trainer_prepares_rows:
        _stand_in_for_trainer(task)
    if not task.encodes_rows:
        return
    examples, _ = tokens.cached(task, rows, training=True, is_ahead=True)
    if len(examples) == 0:
        raise Failure("bad_data", f"none of the {len(rows)} rows has a token to learn from within max_length; raise it")


def _why_it_takes_the_model(task: Task, rows: Any) -> str | None:
    """What changes the tokens in a way that shows only as the model and its trainer are built."""
    template = task.spec.training.get("chat_template_path")
    if "images" in rows.column_names:
        return "their images"
    if task.spec.trainer.get("class"):
        return "trainer.class"
    if task.spec.model["unsloth"]:
        return "model.unsloth"
    if template and not (Path(template).is_file() and template.endswith((".jinja", ".j2"))):
        return "training.chat_template_path, which names a model"
    return None


def _stand_in_for_trainer(task: Task) -> None:
    """Changes the tokenizer as TRL's trainer does when it is built, and keeps TRL's packing within reach.

    If another TRL changes the tokenizer otherwise, training finds nothing under its key, and tokenizes for itself.
    """
    tokenizer = task.tokenizer
    for name in ("eos_token", "pad_token"):
        token = getattr(task.args, name, None)
        if token and token not in tokenizer.get_vocab():
            raise Failure("config_mismatch", f"training.{name} is {token}, which the tokenizer does not have")
        if token:
            setattr(tokenizer, name, token)
    template = getattr(task.args, "chat_template_path", None)
    if template:
        tokenizer.chat_template = Path(template).read_text(encoding="utf-8")
    task.trainer = object.__new__(task.trainer_class)
    task.trainer.prepare_rows = types.MethodType(compat.get(task.trainer_class, "_prepare_dataset"), task.trainer)
