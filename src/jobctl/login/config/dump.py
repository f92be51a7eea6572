"""A resolved experiment or profile, as plain data and as YAML that reads back the same."""

from typing import Any

import yaml

from jobctl.core.catalog import input_key
from jobctl.core.store import placeholders
from jobctl.core.store.files import Json
from jobctl.login.config.document import typed
from jobctl.login.config.profile_schema import Profile
from jobctl.login.config.readers import AsWritten, as_data
from jobctl.login.config.schema import Experiment, Model, Source


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if typed(text) is text else "'")


def _represent_as_written(dumper: yaml.SafeDumper, number: AsWritten) -> yaml.Node:
    tag = dumper.resolve(yaml.ScalarNode, number.text, (True, False))  # type: ignore[no-untyped-call]
    return dumper.represent_scalar(tag, number.text)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(AsWritten, _represent_as_written)


def to_yaml(data: Json) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def stored_experiment(experiment: Experiment) -> Json:
    data = _without_empties(as_data(experiment))
    sets = {name: _sources(sources) for name, sources in experiment.data.eval.items()}
    inputs = {input_key(experiment.task): _sources(experiment.data.inputs)}
    data["data"] = _without_empties(inputs | {"eval": sets.get("", sets)})
    data["data"] |= experiment.data.options
    if experiment.model == Model():
        del data["model"]
    if experiment.model.lora is not None:  # even if it is empty, which means PEFT's defaults
        data["model"]["lora"] = experiment.model.lora
    if experiment.model.config:  # in which null is a value
        data["model"]["config"] = experiment.model.config
    if not experiment.evaluation.best:  # there is nothing to evaluate
        data.pop("evaluation", None)
    data |= {key: getattr(experiment, key) for key in ("args", "training", "deepspeed", "env")}
    ordered = {key: data[key] for key in vars(experiment) if data.get(key) not in (None, [], {})}
    stored: Json = placeholders.to_stored(ordered)
    return stored


def stored_profile(profile: Profile) -> Json:
    data = _without_empties(as_data(profile))
    stored: Json = placeholders.to_stored(data)
    # Shell lines are never interpolated, so they need no escapes.
    for section, original in [
        (stored, data),
        *zip(*(each.get("gpu_types", {}).values() for each in (stored, data)), strict=True),
    ]:
        section |= {key: original[key] for key in ("setup", "local_dir") if key in original}
    return stored


def _sources(sources: list[Source]) -> Any:
    short = [each.name if each == Source(each.name) else _given(as_data(each)) for each in sources]
    return short[0] if len(short) == 1 else short


def _given(data: Json) -> Json:
    return {key: value for key, value in data.items() if value is not None}


def _without_empties(data: Json) -> Json:
    pruned = {key: _without_empties(value) if isinstance(value, dict) else value for key, value in data.items()}
    return {key: value for key, value in pruned.items() if value not in (None, [], {})}
