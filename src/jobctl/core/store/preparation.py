"""The job without GPUs that prepares a run's data: the spec as it sees it, and which runs it serves."""

from __future__ import annotations

import json
from dataclasses import replace

from jobctl.core.catalog import ARGUMENTS_THAT_SHAPE_ROWS, ARGUMENTS_THAT_SHAPE_TOKENS
from jobctl.core.store.spec import JobSpec

_SHAPING = (*ARGUMENTS_THAT_SHAPE_TOKENS, *ARGUMENTS_THAT_SHAPE_ROWS, "dataset_num_proc")
_OF_THE_TOKENIZER = ("name", "revision", "tokenizer_path", "chat_template", "special_tokens", "unsloth")


def as_seen_by_its_job(spec: JobSpec) -> JobSpec:
    """Without all that only training needs, since the trainer's config refuses much of that where it sees no GPU."""
    assert spec.prepare is not None
    training = {name: value for name, value in spec.training.items() if name in (*_SHAPING, "hub_token")}
    return replace(spec, train=spec.prepare, training=training, deepspeed=None, accelerate=None, device="cpu")


def data_of(spec: JobSpec) -> str:
    """The same for the runs of a sweep that one such job can serve. It only saves jobs: the shelf has the last word."""
    arguments = {name: spec.training.get(name) for name in _SHAPING}
    if not arguments["shuffle_dataset"]:
        del arguments["seed"]
    tokenizer = [spec.model.get(name) for name in _OF_THE_TOKENIZER]
    own_code = None
    if spec.runs_own_code:
        own_code = [spec.code.snapshot, spec.code.taken_at, spec.train.env]
    sources = [spec.train_data, spec.eval_data]
    return json.dumps([spec.task, sources, spec.data, arguments, tokenizer, own_code], default=vars, sort_keys=True)
