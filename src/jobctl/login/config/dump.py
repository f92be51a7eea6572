"""A resolved experiment or profile, as plain data and as YAML that reads back the same."""

from typing import Any

import yaml

from jobctl.core.catalog import input_key
from jobctl.core.store import placeholders
from jobctl.core.store.files import Json
from jobctl.login.config.document import typed
from jobctl.login.config.profile_schema import Profile
from jobctl.login.config.schema import Experiment, Model, Source
from jobctl.login.config.validation import as_data
from jobctl.login.config.values import AsWritten

_EMPTY: tuple[object, ...] = (None, [], {})
_PASSED_ON = ("args", "training", "deepspeed", "env")  # in which null is a value
_SHELL_KEYS = ("setup", "local_dir")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Quoted if YAML 1.2 would read it as anything but text."""
    style = None if typed(text) is text else "'"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _represent_as_written(dumper: yaml.SafeDumper, number: AsWritten) -> yaml.Node:
    tag = dumper.resolve(yaml.ScalarNode, number.text, (True, False))
    return dumper.represent_scalar(tag, number.text)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(AsWritten, _represent_as_written)


def to_yaml(data: Json) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def stored_experiment(experiment: Experiment) -> Json:
    sections = {key: _pruned(value) for key, value in as_data(experiment).items()}
    sections["data"] = _stored_data(experiment)
    sections["model"] = _stored_model(experiment.model)
    if not experiment.evaluation.best:  # there is nothing to evaluate
        del sections["evaluation"]
    for key in _PASSED_ON:
        sections[key] = getattr(experiment, key)
    stored: Json = placeholders.to_stored({key: value for key, value in sections.items() if value not in _EMPTY})
    return stored


def stored_profile(profile: Profile) -> Json:
    data = _pruned(as_data(profile))
    stored: Json = placeholders.to_stored(data)
    _restore_shell_lines(stored, data)
    for name, gpu_type in data.get("gpu_types", {}).items():
        _restore_shell_lines(stored["gpu_types"][name], gpu_type)
    return stored


def _restore_shell_lines(stored: Json, original: Json) -> None:
    """They are never interpolated, so they need no escapes."""
    for key in _SHELL_KEYS:
        if key in original:
            stored[key] = original[key]


def _stored_model(model: Model) -> Json:
    if model == Model():
        return {}
    stored: Json = _pruned(as_data(model))
    if model.lora is not None:  # even if it is empty, which means PEFT's defaults
        stored["lora"] = model.lora
    if model.config:  # in which null is a value
        stored["config"] = model.config
    return stored


def _stored_data(experiment: Experiment) -> Json:
    data = experiment.data
    sets = {name: _stored_sources(sources) for name, sources in data.eval.items()}
    stored: Json = _pruned({input_key(experiment.task): _stored_sources(data.inputs), "eval": sets.get("", sets)})
    return stored | data.options


def _stored_sources(sources: list[Source]) -> Any:
    stored = [_stored_source(source) for source in sources]
    if len(stored) == 1:
        return stored[0]
    return stored


def _stored_source(source: Source) -> str | Json:
    given = {key: value for key, value in as_data(source).items() if value is not None}
    if given.keys() == {"name"}:
        return source.name
    return given


def _pruned(value: Any) -> Any:
    """A mapping without its empty values, at any depth."""
    if not isinstance(value, dict):
        return value
    children = {key: _pruned(child) for key, child in value.items()}
    return {key: child for key, child in children.items() if child not in _EMPTY}
