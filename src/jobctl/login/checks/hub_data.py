"""Datasets on the hub, by their cards; and what a job without internet would have to download."""

import os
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
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource
from jobctl.login.checks.model import report_denial
from jobctl.login.config.document import KeyPath, label
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.config.load import LoadedExperiment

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
    model, remedy = loaded.experiment.model, f"run `jobctl prefetch {label(loaded.file)}` first"
    for key, name, revision in (("name", model.name, model.revision), ("tokenizer_path", model.tokenizer_path, None)):
        if name and not os.path.isabs(name) and not name.startswith(RUN_PREFIX) and not loaded.findings.spoils("model"):
            folder = hub.snapshot(name, revision)
            needs_weights = key == "name" and not model.from_scratch
            if not folder or (
                needs_weights and not any(each.suffix in (".safetensors", ".bin") for each in folder.iterdir())
            ):
                loaded.findings.add(("model", key), f"{name} is not downloaded, and the nodes are offline", remedy)
    for path, source in _hub_sources(loaded):
        if "saved" not in source.options and not hub.has_dataset(source.name):
            loaded.findings.add(path, f"{source.name} is not downloaded, and the nodes are offline", remedy)


def _hub_sources(loaded: LoadedExperiment) -> Iterator[tuple[KeyPath, DataSource]]:
    sets: dict[KeyPath, list[DataSource]] = {("data", input_key(loaded.experiment.task)): loaded.inputs.train_data}
    sets |= {("data", "eval", *filter(None, [name])): each for name, each in loaded.inputs.eval_data.items()}
    for path, sources in sets.items():
        for index, source in enumerate(sources):
            where = (*path, index) if len(sources) > 1 else path
            if not os.path.isabs(source.name) and not loaded.findings.spoils(*where):
                yield where, source


def _read_card(content: bytes | None) -> Any:
    found = _FRONT_MATTER.match(content or b"")
    try:
        return yaml.load(found[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if found else {}
    except yaml.YAMLError:
        return {}


def _check_card(loaded: LoadedExperiment, path: KeyPath, source: DataSource, card: Json) -> None:
    configs = {str(each["config_name"]): each for each in card.get("configs") or []}
    usual = [name for name, each in configs.items() if each.get("default") or name == "default" or len(configs) == 1]
    config = source.config or next(iter(usual), None)
    if configs and config not in configs:
        cause = f"{source.name} has no config {config}" if config else f"{source.name} has several configs"
        remedy = suggest(config, configs) if config else f"write {{name: {source.name}, config: {next(iter(configs))}}}"
        loaded.findings.add((*path, "config"), cause, remedy)
        return
    listed = configs[config].get("data_files") if config in configs else None
    splits = [str(each["split"]) for each in listed or [] if isinstance(each, dict)] if isinstance(listed, list) else []
    for split in re.sub(r"\[.*?\]", "", source.split or "train").split("+") if splits else []:
        if split.strip() not in (*splits, "all"):
            loaded.findings.add((*path, "split"), f"{source.name} has no split {split}", suggest(split, splits))
            return
    infos = card.get("dataset_info") or []
    for info in infos if isinstance(infos, list) else [infos]:
        if info.get("config_name", "default") == (config or "default") and info.get("features"):
            _check_columns(loaded, path, source, [str(each["name"]) for each in info["features"]])


def _check_columns(loaded: LoadedExperiment, path: KeyPath, source: DataSource, columns: list[str]) -> None:
    """Only their names are known here."""
    experiment = loaded.experiment
    text_field, options = experiment.training.get("dataset_text_field"), experiment.data.options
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
        cause = (
            f"{source.name} has the columns {', '.join(columns)}, and task: {experiment.task} needs one of: {wanted}"
        )
        loaded.findings.add(path, cause, "map them with data.columns")
    else:
        loaded.findings.notes.extend(filter(None, [recipe.note_on_unread_columns(row, source.name)]))
