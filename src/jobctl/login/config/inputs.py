"""The files that an experiment names, checked and read."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from jobctl.core.catalog import TASKS, input_key
from jobctl.core.locations import LocalPath
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataFile, DataSource, all_sources
from jobctl.login.config import sharding, sources
from jobctl.login.config.document import label
from jobctl.login.config.findings import Findings
from jobctl.login.config.keys import is_within
from jobctl.login.config.missing import report_missing
from jobctl.login.config.schema import Experiment

_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")
_LONGEST_PATH = 4000


@dataclass(frozen=True)
class Inputs:
    train_data: list[DataSource] = field(default_factory=list)
    eval_data: dict[str, list[DataSource]] = field(default_factory=dict)
    deepspeed: Json | None = None
    chat_template: str | None = None
    accelerate: Json | None = None
    made_later: tuple[str, ...] = ()  # the starts of the paths that an earlier stage may write

    def is_to_come(self, path: str | None) -> bool:
        return path is not None and path.startswith(self.made_later) and not os.path.exists(path)

    def sources(self) -> list[DataSource]:
        return all_sources(self.train_data, self.eval_data)

    def data_files(self) -> list[DataFile]:
        files = []
        for source in self.sources():
            files += source.files
        return files

    def with_each_source(self, change: Callable[[DataSource], DataSource]) -> "Inputs":
        eval_data = {name: list(map(change, listed)) for name, listed in self.eval_data.items()}
        return replace(self, train_data=list(map(change, self.train_data)), eval_data=eval_data)


def read(
    experiment: Experiment, findings: Findings, known: Inputs, changed_keys: Collection[str] | None
) -> tuple[Experiment, Inputs]:
    """With `changed_keys`, only what they name is read, and the rest stays as it is `known`.

    The experiment comes back with `from_scratch` set, if its model has no weights.
    """

    def is_to_be_read(key: str) -> bool:
        if changed_keys is None:
            return True
        return any(is_within(changed, key) or is_within(key, changed) for changed in changed_keys)

    inputs = known
    reader = sources.SourceReader(findings, known.made_later, any_format=experiment.task not in TASKS)
    train_key = input_key(experiment.task)
    if is_to_be_read(f"data.{train_key}"):
        inputs = replace(inputs, train_data=reader.read(experiment.data.inputs, ("data", train_key)))
    if is_to_be_read("data.eval"):
        sets = {name: reader.read(listed, sources.path_of_set(name)) for name, listed in experiment.data.eval.items()}
        inputs = replace(inputs, eval_data={name: sets[name] for name in sets if experiment.data.eval[name]})
    if is_to_be_read("deepspeed") or is_to_be_read("accelerate"):
        configs = sharding.read(experiment, findings)
        inputs = replace(inputs, deepspeed=configs.deepspeed, accelerate=configs.accelerate)
    if is_to_be_read("model"):
        experiment = _with_checked_model(experiment, findings, inputs)
        inputs = replace(inputs, chat_template=_read_chat_template(experiment.model.chat_template, findings))
    if is_to_be_read("script") and experiment.script and not os.path.isfile(experiment.script):
        report_missing(("script",), experiment.script, findings)
    return experiment, inputs


def _with_checked_model(experiment: Experiment, findings: Findings, inputs: Inputs) -> Experiment:
    model = experiment.model
    if isinstance(model.location, LocalPath) and _is_there("name", model.location, findings, inputs):
        experiment = _with_local_model(experiment, Path(model.location.path), findings)
    if isinstance(model.tokenizer_location, LocalPath):
        _is_there("tokenizer_path", model.tokenizer_location, findings, inputs)
    return experiment


def _is_there(key: str, location: LocalPath, findings: Findings, inputs: Inputs) -> bool:
    """Reports it if not."""
    if os.path.exists(location.path):
        return True
    if inputs.is_to_come(location.path):
        findings.notes.append(f"{label(Path(location.path))} is not there yet, so an earlier stage must write it")
    else:
        report_missing(("model", key), location.path, findings)
    return False


def _with_local_model(experiment: Experiment, path: Path, findings: Findings) -> Experiment:
    model = experiment.model
    is_config = path.is_file() and path.suffix == ".json"
    if not (is_config or os.path.isfile(path / "config.json") or os.path.isfile(path / "adapter_config.json")):
        findings.add(("model", "name"), f"{label(path)} has no config.json", "name a model's own folder")
        return experiment
    lacks_weights = is_config or (experiment.task == "pretrain" and not _holds(path, _WEIGHTS))
    if lacks_weights and not model.from_scratch:
        findings.notes.append(f"{label(path)} has no weights, so training starts from random ones")
        model = model.updated(from_scratch=True)
    if model.from_scratch and not model.tokenizer_path and (is_config or not _holds(path, ["*token*"])):
        findings.add(("model", "name"), f"{label(path)} comes without a tokenizer", "add model.tokenizer_path")
    return experiment.updated(model=model)


def _holds(folder: Path, patterns: Collection[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _read_chat_template(template: str | None, findings: Findings) -> str | None:
    """`template` is a path, or the text itself."""
    if template is None:
        return None
    if "{" in template and not os.path.isfile(template[:_LONGEST_PATH]):
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        report_missing(("model", "chat_template"), template, findings)
    except (OSError, UnicodeDecodeError) as error:
        findings.add(("model", "chat_template"), f"cannot read the chat template: {error}", "save it as UTF-8 text")
    return None
