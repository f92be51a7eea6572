"""What a tokenizer's small files say, with the experiment's changes to it."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobctl.core.hub import Hub, Unanswered
from jobctl.core.locations import is_local
from jobctl.core.store.files import Json
from jobctl.login.config.load import LoadedExperiment

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True)
class TokenizerFiles:
    chat_template: str | None = None
    tool_template: str | None = None  # for conversations with tools, where that is another
    image_template: str | None = None  # the processor's, where that is another
    special_tokens: dict[str, str] = field(default_factory=dict)  # by their roles
    added_tokens: list[str] = field(default_factory=list)
    model_max_length: float | None = None
    json_path: str | None = None  # of tokenizer.json, if it is on this machine

    def with_template(self, template: str) -> "TokenizerFiles":
        return dataclasses.replace(self, chat_template=template, tool_template=None, image_template=None)


def read(hub: Hub, name: str, revision: str | None) -> TokenizerFiles | None:
    """None if the model has no tokenizer. tokenizer.json is never downloaded for this: it can be tens of megabytes."""
    stored = hub.read(name, revision, "tokenizer_config.json")
    if stored is None and not any(hub.read(name, revision, file) for file in _VOCABULARIES):
        return None
    config = _as_mapping(stored)
    tokens = _special_tokens(config)
    if "eos_token" not in tokens:
        tokens = _special_tokens(_as_mapping(hub.read(name, revision, "special_tokens_map.json"))) | tokens
    templates = _templates(hub, name, revision, config)
    return TokenizerFiles(
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        image_template=templates.get("images"),
        special_tokens=tokens,
        model_max_length=config.get("model_max_length"),
        json_path=_json_path(hub, name, revision),
    )


def _json_path(hub: Hub, name: str, revision: str | None) -> str | None:
    folder = Path(name) if is_local(name) else hub.snapshot(name, revision)
    if folder is None or not os.path.isfile(folder / "tokenizer.json"):
        return None
    return f"{folder}/tokenizer.json"


def as_the_job_loads_it(tokenizer: TokenizerFiles, loaded: LoadedExperiment, hub: Hub) -> TokenizerFiles:
    experiment = loaded.experiment
    if loaded.inputs.chat_template:
        tokenizer = tokenizer.with_template(loaded.inputs.chat_template)
    roles = experiment.model.special_tokens or {}
    if isinstance(roles, list):
        roles = {"extra_special_tokens": roles}
    added = []
    for name in _LISTS:
        added += _as_list(roles.get(name, []))
    tokens = tokenizer.special_tokens | _special_tokens(roles) | _special_tokens(experiment.training)
    tokenizer = dataclasses.replace(tokenizer, special_tokens=tokens, added_tokens=[*tokenizer.added_tokens, *added])
    place = experiment.training.get("chat_template_path")
    if not isinstance(place, str):
        return tokenizer
    if os.path.isfile(place):
        return tokenizer.with_template(Path(place).read_text(encoding="utf-8", errors="replace"))
    other = read(hub, place, None)  # TRL takes over its template and its end token
    if other is None or other.chat_template is None:
        cause = f"training.chat_template_path: {place} has no chat template"
        loaded.findings.add(("training", "chat_template_path"), cause, "name a Jinja file, or a model that has one")
        return tokenizer
    end = {role: token for role, token in other.special_tokens.items() if role == "eos_token"}
    return dataclasses.replace(tokenizer.with_template(other.chat_template), special_tokens=tokens | end)


def _templates(hub: Hub, name: str, revision: str | None, config: Json) -> dict[str, str]:
    stored = config.get("chat_template")
    try:
        own_file = hub.read(name, revision, "chat_template.jinja")
    except Unanswered:
        if not stored:
            raise
        own_file = None  # transformers would have downloaded it with the config
    if own_file:
        return {"default": own_file.decode(errors="replace")}
    if isinstance(stored, list):
        return {each["name"]: each["template"] for each in stored}
    templates = {}
    if stored:
        templates["default"] = stored
    if "processor_class" in config or not stored:
        processors = _as_mapping(hub.read(name, revision, "chat_template.json")).get("chat_template")
        if processors:
            templates["images"] = processors
    return templates


def _special_tokens(config: Json) -> dict[str, str]:
    """A token is written as text, or as a mapping with its content."""
    tokens = {}
    for role in _ROLES:
        token = config.get(role)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            tokens[role] = token
    return tokens


def _as_mapping(content: bytes | None) -> Json:
    try:
        return dict(json.loads(content or b"{}"))
    except (ValueError, TypeError, RecursionError):  # the job's own loading names the fault
        return {}


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
