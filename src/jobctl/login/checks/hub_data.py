"""Datasets on the hub, by their cards; and what a job without internet would have to download."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from jobctl.core.catalog import input_key
from jobctl.core.data.conforming import choose_reading
from jobctl.core.data.recipe import Recipe
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError, suggest
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.locations import HubRepo, is_on_hub
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource
from jobctl.login.checks.model import report_denial
from jobctl.login.config.document import KeyPath, label
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.sources import path_of_set, path_of_source

_FRONT_MATTER = re.compile(rb"\s*---\s*\n(.*?)\n---", re.S)


def check(loaded: LoadedExperiment, hub: Hub) -> None:
    for path, source in _hub_sources(loaded):
        if "saved" in source.options:
            continue
        try:
            card = _read_card(hub.dataset_card(source.name, source.revision))
        except Denied as denial:
            report_denial(loaded, path, source.name, denial)
        except Unanswered as reason:
            loaded.findings.notes.append(f"{source.name} was not checked: {reason}")
        else:
            with passing_over(TypeError, KeyError, AttributeError):  # anyone can write a card
                _check_card(loaded, path, source, card)


def check_offline(loaded: LoadedExperiment, hub: Hub) -> None:
    model = loaded.experiment.model

    def report(path: KeyPath, name: str) -> None:
        remedy = f"run `jobctl prefetch {label(loaded.file)}` first"
        loaded.findings.add(path, f"{name} is not downloaded, and the nodes are offline", remedy)

    for key, location in (("name", model.location), ("tokenizer_path", model.tokenizer_location)):
        if isinstance(location, HubRepo) and not loaded.findings.has_problem("model"):
            needs_weights = key == "name" and not model.from_scratch
            if not _is_downloaded(location, hub, needs_weights):
                report(("model", key), location.name)
    for path, source in _hub_sources(loaded):
        if "saved" not in source.options and not hub.has_dataset(source.name):
            report(path, source.name)


def _is_downloaded(repository: HubRepo, hub: Hub, needs_weights: bool) -> bool:
    folder = hub.snapshot(repository.name, repository.revision)
    if folder is None:
        return False
    return not needs_weights or any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())


def _hub_sources(loaded: LoadedExperiment) -> Iterator[tuple[KeyPath, DataSource]]:
    sets: dict[KeyPath, list[DataSource]] = {("data", input_key(loaded.experiment.task)): loaded.inputs.train_data}
    sets |= {path_of_set(name): sources for name, sources in loaded.inputs.eval_data.items()}
    for path, sources in sets.items():
        for index, source in enumerate(sources):
            where = path_of_source(path, index, len(sources))
            if is_on_hub(source.name) and not loaded.findings.has_problem(*where):
                yield where, source


def _read_card(content: bytes | None) -> Any:
    front_matter = _FRONT_MATTER.match(content or b"")
    if front_matter is None:
        return {}
    try:
        return yaml.load(front_matter[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        return {}


def _check_card(loaded: LoadedExperiment, path: KeyPath, source: DataSource, card: Json) -> None:
    findings = loaded.findings
    configs = {str(config["config_name"]): config for config in card.get("configs") or []}
    chosen = source.config or _default_config(configs)
    if configs and chosen is None:
        remedy = f"write {{name: {source.name}, config: {next(iter(configs))}}}"
        findings.add((*path, "config"), f"{source.name} has several configs", remedy)
        return
    if configs and chosen not in configs:
        findings.add((*path, "config"), f"{source.name} has no config {chosen}", suggest(str(chosen), configs))
        return
    splits = _splits_of(configs.get(chosen or "", {}))
    for split in re.sub(r"\[.*?\]", "", source.split or "train").split("+"):  # as in train[:10%]+test
        if splits and split.strip() not in (*splits, "all"):
            findings.add((*path, "split"), f"{source.name} has no split {split}", suggest(split, splits))
            return
    infos = card.get("dataset_info") or []
    if not isinstance(infos, list):
        infos = [infos]
    for info in infos:
        if info.get("config_name", "default") == (chosen or "default") and info.get("features"):
            _check_columns(loaded, path, source, [str(feature["name"]) for feature in info["features"]])


def _default_config(configs: Json) -> str | None:
    for name, config in configs.items():
        if config.get("default") or name == "default" or len(configs) == 1:
            return name
    return None


def _splits_of(config: Json) -> list[str]:
    data_files = config.get("data_files")
    if not isinstance(data_files, list):
        return []
    return [str(entry["split"]) for entry in data_files if isinstance(entry, dict)]


def _check_columns(loaded: LoadedExperiment, path: KeyPath, source: DataSource, columns: list[str]) -> None:
    """Only their names are known here."""
    experiment = loaded.experiment
    text_field = experiment.training.get("dataset_text_field")
    options = experiment.data.options
    recipe = Recipe(experiment.task or "", text_field, options, source.options, evaluating=path[1] == "eval")
    row: Json = dict.fromkeys(columns, "filled")
    row |= {name: "filled" for name in recipe.columns.values() if name.partition(".")[0] in columns}
    try:
        mapped = recipe.mapped(row, source.name)
    except InputError as error:
        loaded.findings.add(path, f"{source.name}: {error.problems[0].cause}", error.problems[0].remedy)
        return
    if recipe.steps:
        return
    if choose_reading(mapped, recipe.rules) is None:
        wanted = "; ".join(" and ".join(reading.columns) for reading in recipe.rules.readings)
        has = f"{source.name} has the columns {', '.join(columns)}"
        cause = f"{has}, and task: {experiment.task} needs one of: {wanted}"
        loaded.findings.add(path, cause, "map them with data.columns")
        return
    note = recipe.note_on_unread_columns(row, source.name)
    if note:
        loaded.findings.notes.append(note)
