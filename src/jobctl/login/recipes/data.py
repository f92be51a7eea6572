"""The four ways in which recipes name their data, as `data`."""

from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.config import readers, values
from jobctl.login.config.document import Node
from jobctl.login.config.readers import boolean, listed, text
from jobctl.login.recipes import local_data
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger
from jobctl.login.recipes.origin import OPEN_R1, TRL

_BY_NAME = ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split", "dataset_streaming")
_number = readers.scalar(values.number, "a number")
_OTHER_ROWS = "as many rows are {}, but jobctl draws them by a seed of its own"


def convert(draft: Draft) -> None:
    recipe = draft.recipe
    forms = {"dataset_mixture": _mixture, "dataset_mixer": _mixer, "datasets": _trl_mixture, "dataset_name": _by_name}
    form = next((key for key in forms if key in recipe and recipe.get(key, _is_filled)), None)
    if form is None:
        recipe.refuse("dataset_name", "is missing", "add it, or pass dataset_name=NAME after the file")
        return
    for key in (*forms, *_BY_NAME):
        if key != form:
            recipe.unneeded(key, f"{form} names the data")
    train, evaluation = forms[form](draft)
    if not train:
        recipe.refuse(form, "leaves nothing to train on", "name a dataset's training split")
    columns = [source.get("columns") for source in train]
    if columns and columns[0] and columns.count(columns[0]) == len(columns):
        draft.set("data.columns", columns[0])
        train = [{key: value for key, value in source.items() if key != "columns"} for source in train]
    for key, sources in (("data.train", train), ("data.eval", evaluation)):
        if short := [source["name"] if len(source) == 1 else source for source in sources]:
            draft.set(key, short[0] if len(short) == 1 else short)
    _prompts(draft)


def _is_filled(node: Node, *_: Any) -> bool:
    return bool(node.value)


def _evaluates(recipe: Ledger) -> bool:
    return any(recipe.get(key, default="no") != "no" for key in ("eval_strategy", "evaluation_strategy"))


def _by_name(draft: Draft) -> tuple[list[Json], list[Json]]:
    recipe = draft.recipe
    name, config = (recipe.take(key, "data.train") for key in ("dataset_name", "dataset_config"))
    split = recipe.take("dataset_train_split", "data.train", text, "train")
    train, evaluation = _sources(draft, recipe, "dataset_name", name, config, split), []
    if _evaluates(recipe):
        split = recipe.take("dataset_test_split", "data.eval", text, "test")
        evaluation = _sources(draft, recipe, "dataset_name", name, config, split)
    else:
        recipe.unneeded("dataset_test_split", "eval_strategy is off")
    if draft.project == TRL:
        _stream(draft, "dataset_streaming")
    else:
        recipe.unneeded("dataset_streaming", "the recipe's script ignores it")
    return train, evaluation


def _mixture(draft: Draft) -> tuple[list[Json], list[Json]]:
    """The handbook's and open-r1's, whose `weight` is the share of a dataset that is kept."""
    mixture, train = draft.recipe.within("dataset_mixture"), []
    for entry in mixture.entries("datasets"):
        name, config = (entry.take(key, "data.train") for key in ("id", "config"))
        sources = _sources(draft, entry, "id", name, config, entry.take("split", "data.train", text, "train"))
        train += _kept(entry, "weight", _with_columns(draft, entry, sources))
    mixture.changed("seed", None, "jobctl shuffles by training.seed alone, so the rows come in another order")
    _holdout(draft, mixture)
    return train, []


def _mixer(draft: Draft) -> tuple[list[Json], list[Json]]:
    """The handbook's until 2025, which sorts splits by their names and thins only those for training."""
    recipe, mixer = draft.recipe, draft.recipe.within("dataset_mixer")
    names, train, evaluation = mixer.open_keys(), [], []
    splits = recipe.take("dataset_splits", "data", listed(text), ["train", "test"])
    configs = recipe.take("dataset_configs", "data", listed(text), [None] * len(names))
    if len(configs) != len(names):
        recipe.refuse("dataset_configs", "does not match dataset_mixer", "give one config for each dataset")
    if not all("train" in split or "test" in split for split in splits):
        recipe.refuse("dataset_splits", "has a split with neither train nor test in its name", "remove that one")
    for name, config in zip(names, configs, strict=False):
        for split in splits:
            if "train" in split:
                train += _kept(mixer, name, _sources(draft, mixer, name, name, config, split))
            elif _evaluates(recipe) or recipe.get("do_eval", boolean):
                evaluation += _sources(draft, mixer, name, name, config, split)
    if recipe.take("auto_insert_empty_system_msg", "data", boolean, True):
        reason = "the handbook gave a chat without a system turn an empty one, which jobctl does not"
        recipe.lost("auto_insert_empty_system_msg", reason)
        draft.notes += [] if "auto_insert_empty_system_msg" in recipe else [reason]
    return train, evaluation


def _trl_mixture(draft: Draft) -> tuple[list[Json], list[Json]]:
    """TRL's, whose `fraction` is a dataset's share of the mix."""
    entries, train = draft.recipe.entries("datasets"), []
    is_weighted = len(entries) > 1 and any("fraction" in entry for entry in entries)
    for entry in entries:
        split = entry.take("split", "data.train", text, "train")
        name, config = (entry.take(key, "data.train") for key in ("path", "name"))
        if name in local_data.BUILDERS:
            sources = local_data.of_builder(draft, entry, name, split)
        else:
            sources = _sources(draft, entry, "path", name, config, split)
            for key in ("data_dir", "data_files"):
                if key in entry:
                    entry.lost(key, "jobctl reads the whole split; download these files, and name them in data.train")
        sources = _with_columns(draft, entry, sources)
        train += _weighted(entry, sources) if is_weighted else sources
        if not is_weighted:
            entry.unneeded("fraction", "a lone dataset is all of the mix")
    _stream(draft, "streaming")
    _holdout(draft, draft.recipe)
    return train, []


def _sources(draft: Draft, ledger: Ledger, key: str, name: str | None, config: str | None, split: str) -> list[Json]:
    if not name:
        ledger.refuse(key, "is missing", "name the dataset")
        return []
    if found := draft.find(name):
        return local_data.of_split(draft, ledger, key, found, config, split)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        ledger.refuse(key, f"names {name}, which does not exist", "import from the folder where the recipe is run")
    return [{"name": name, **({"config": config} if config else {}), "split": split}]


def _kept(ledger: Ledger, key: str, sources: list[Json]) -> list[Json]:
    share = ledger.take(key, "data.train", _number, 1)
    if not 0 <= share <= 1:
        ledger.refuse(key, f"cannot be {share:g}", "give the share of the dataset to keep, from 0 to 1")
    if 0 < share < 1:
        ledger.changed(key, "data.train", _OTHER_ROWS.format("kept"))
        return [source | {"fraction": share} for source in sources]
    return sources if share else []


def _weighted(entry: Ledger, sources: list[Json]) -> list[Json]:
    share = entry.get("fraction", _number, -1)
    if share < 0:
        entry.refuse("fraction", "must be 0 or more", "give each dataset a fraction, or none")
    elif len(sources) > 1:
        entry.refuse("fraction", "is shared by several files", "name them by one pattern, or list each by itself")
    reason = "an epoch is longer, as jobctl repeats small datasets where TRL cuts large ones; set training.max_steps"
    entry.changed("fraction", "data.train", reason)
    return [source | {"weight": share} for source in sources if share]


def _with_columns(draft: Draft, entry: Ledger, sources: list[Json]) -> list[Json]:
    """A column that is mapped, even to itself, is the one to train on where a row has several forms."""
    columns = entry.take("columns", "data.columns", listed(text))
    if columns and draft.task == "sft":
        return [source | {"columns": {name: name for name in columns}} for source in sources]
    entry.unneeded("columns", "jobctl reads the task's columns, and ignores the others")
    return sources


def _holdout(draft: Draft, ledger: Ledger) -> None:
    size: Any = ledger.get("test_split_size", readers.scalar(values.holdout, "a number"))
    if size:
        draft.set("data.holdout", size)
        thinned = ", and before a dataset is thinned" if _is_thinned(ledger) else ""
        ledger.changed("test_split_size", "data.holdout", _OTHER_ROWS.format("held out") + thinned)


def _is_thinned(mixture: Ledger) -> bool:
    return any(entry.get("weight", _number, 1) < 1 for entry in mixture.entries("datasets"))


def _stream(draft: Draft, key: str) -> None:
    if draft.recipe.take(key, "data.streaming", boolean):
        draft.set("data.streaming", True)
        draft.recipe.changed(key, "data.streaming", "jobctl shuffles a stream, which TRL reads in order")


def _prompts(draft: Draft) -> None:
    recipe = draft.recipe
    if draft.project == OPEN_R1 and draft.task == "grpo":
        column = recipe.take("dataset_prompt_column", "data.preprocess", text, "prompt")
        draft.set("data.preprocess", {"prompt": f"chat({column if column.isidentifier() else f'`{column}`'})"})
        draft.carry("system_prompt", "data.system_prompt")
    elif draft.project == OPEN_R1:
        recipe.unneeded("system_prompt", "open-r1's SFT gives it only to benchmarks")
