"""The four ways in which recipes name their data, as `data`."""

from typing import NamedTuple

from jobctl.core.store.files import Json
from jobctl.login.config.document import Node
from jobctl.login.config.values import Holdout, Listed, Number
from jobctl.login.recipes import local_data
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger
from jobctl.login.recipes.origin import OPEN_R1, TRL

_BY_NAME = ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split", "dataset_streaming")
_OTHER_ROWS = "as many rows are {}, but jobctl draws them by a seed of its own"


class _Sets(NamedTuple):
    """Sources of data, each as the experiment writes it."""

    train: list[Json]
    evaluation: list[Json]


def convert(draft: Draft) -> None:
    recipe = draft.recipe
    forms = {"dataset_mixture": _mixture, "dataset_mixer": _mixer, "datasets": _trl_mixture, "dataset_name": _by_name}
    form = next((key for key in forms if _is_filled(recipe.node(key))), None)
    if form is None:
        recipe.refuse("dataset_name", "is missing", "add it, or pass dataset_name=NAME after the file")
        return
    for key in (*forms, *_BY_NAME):
        if key != form:
            recipe.unneeded(key, f"{form} names the data")
    train, evaluation = forms[form](draft)
    if not train:
        recipe.refuse(form, "leaves nothing to train on", "name a dataset's training split")
    columns = _shared_columns(train)
    if columns:
        draft.set("data.columns", columns)
        for source in train:
            del source["columns"]
    _set_sources(draft, "data.train", train)
    _set_sources(draft, "data.eval", evaluation)
    _convert_prompts(draft)


def _is_filled(node: Node | None) -> bool:
    return node is not None and not node.is_null and bool(node.value)


def _shared_columns(sources: list[Json]) -> Json | None:
    columns = [source.get("columns") for source in sources]
    if columns and all(other == columns[0] for other in columns):
        return columns[0]
    return None


def _set_sources(draft: Draft, key: str, sources: list[Json]) -> None:
    """Sets the sources in their shortest form: a bare name where it is all there is, and no list around a lone one."""
    short_forms = [source["name"] if len(source) == 1 else source for source in sources]
    if len(short_forms) == 1:
        draft.set(key, short_forms[0])
    elif short_forms:
        draft.set(key, short_forms)


def _evaluates(recipe: Ledger) -> bool:
    return any(recipe.get(key, default="no") != "no" for key in ("eval_strategy", "evaluation_strategy"))


def _by_name(draft: Draft) -> _Sets:
    recipe = draft.recipe
    name = recipe.take("dataset_name", "data.train")
    config = recipe.take("dataset_config", "data.train")
    train_split = recipe.take("dataset_train_split", "data.train", str, "train")
    train = _sources(draft, recipe, "dataset_name", name, config, train_split)
    evaluation = []
    if _evaluates(recipe):
        test_split = recipe.take("dataset_test_split", "data.eval", str, "test")
        evaluation = _sources(draft, recipe, "dataset_name", name, config, test_split)
    else:
        recipe.unneeded("dataset_test_split", "eval_strategy is off")
    if draft.project == TRL:
        _convert_streaming(draft, "dataset_streaming")
    else:
        recipe.unneeded("dataset_streaming", "the recipe's script ignores it")
    return _Sets(train, evaluation)


def _mixture(draft: Draft) -> _Sets:
    """The handbook's and open-r1's form, whose `weight` is the share of a dataset that is kept."""
    mixture = draft.recipe.within("dataset_mixture")
    train = []
    for entry in mixture.entries("datasets"):
        name = entry.take("id", "data.train")
        config = entry.take("config", "data.train")
        split = entry.take("split", "data.train", str, "train")
        sources = _sources(draft, entry, "id", name, config, split)
        train += _with_fraction(entry, "weight", _with_columns(draft, entry, sources))
    mixture.changed("seed", None, "jobctl shuffles by training.seed alone, so the rows come in another order")
    _convert_holdout(draft, mixture)
    return _Sets(train, [])


def _mixer(draft: Draft) -> _Sets:
    """The handbook's form until 2025, which sorts splits by their names and thins only those for training."""
    recipe = draft.recipe
    mixer = recipe.within("dataset_mixer")
    names = mixer.open_keys()
    splits = recipe.take("dataset_splits", "data", Listed[str], ["train", "test"])
    configs = recipe.take("dataset_configs", "data", Listed[str], [None] * len(names))
    if len(configs) != len(names):
        recipe.refuse("dataset_configs", "does not match dataset_mixer", "give one config for each dataset")
    if not all("train" in split or "test" in split for split in splits):
        recipe.refuse("dataset_splits", "has a split with neither train nor test in its name", "remove that one")

    train = []
    evaluation = []
    for name, config in zip(names, configs, strict=False):
        for split in splits:
            if "train" in split:
                train += _with_fraction(mixer, name, _sources(draft, mixer, name, name, config, split))
            elif _evaluates(recipe) or recipe.get("do_eval", bool):
                evaluation += _sources(draft, mixer, name, name, config, split)
    if recipe.take("auto_insert_empty_system_msg", "data", bool, True):
        reason = "the handbook gave a chat without a system turn an empty one, which jobctl does not"
        recipe.lost("auto_insert_empty_system_msg", reason)
        if "auto_insert_empty_system_msg" not in recipe:  # it is on by default
            draft.notes.append(reason)
    return _Sets(train, evaluation)


def _trl_mixture(draft: Draft) -> _Sets:
    """TRL's form, whose `fraction` is a dataset's share of the mix."""
    entries = draft.recipe.entries("datasets")
    is_weighted = len(entries) > 1 and any("fraction" in entry for entry in entries)
    train = []
    for entry in entries:
        sources = _with_columns(draft, entry, _trl_sources(draft, entry))
        if is_weighted:
            train += _with_weight(entry, sources)
        else:
            train += sources
            entry.unneeded("fraction", "a lone dataset is all of the mix")
    _convert_streaming(draft, "streaming")
    _convert_holdout(draft, draft.recipe)
    return _Sets(train, [])


def _trl_sources(draft: Draft, entry: Ledger) -> list[Json]:
    split = entry.take("split", "data.train", str, "train")
    name = entry.take("path", "data.train")
    config = entry.take("name", "data.train")
    if name in local_data.BUILDERS:
        return local_data.builder_sources(draft, entry, name, split)
    sources = _sources(draft, entry, "path", name, config, split)
    for key in ("data_dir", "data_files"):
        if key in entry:
            entry.lost(key, "jobctl reads the whole split; download these files, and name them in data.train")
    return sources


def _sources(draft: Draft, ledger: Ledger, key: str, name: str | None, config: str | None, split: str) -> list[Json]:
    """The sources for one split of the dataset that `key` names."""
    if not name:
        ledger.refuse(key, "is missing", "name the dataset")
        return []
    path = draft.find(name)
    if path:
        return local_data.split_sources(draft, ledger, key, path, config, split)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        ledger.refuse(key, f"names {name}, which does not exist", "import from the folder where the recipe is run")
    if config:
        return [{"name": name, "config": config, "split": split}]
    return [{"name": name, "split": split}]


def _with_fraction(ledger: Ledger, key: str, sources: list[Json]) -> list[Json]:
    """The sources, thinned to the share that `key` gives."""
    share = ledger.take(key, "data.train", Number, 1)
    if not 0 <= share <= 1:
        ledger.refuse(key, f"cannot be {share:g}", "give the share of the dataset to keep, from 0 to 1")
    if share == 0:
        return []
    if 0 < share < 1:
        ledger.changed(key, "data.train", _OTHER_ROWS.format("kept"))
        return [source | {"fraction": share} for source in sources]
    return sources


def _with_weight(entry: Ledger, sources: list[Json]) -> list[Json]:
    share = entry.get("fraction", Number)
    if share is None or share < 0:
        entry.refuse("fraction", "must be 0 or more", "give each dataset a fraction, or none")
    elif len(sources) > 1:
        entry.refuse("fraction", "is shared by several files", "name them by one pattern, or list each by itself")
    reason = "an epoch is longer, as jobctl repeats small datasets where TRL cuts large ones; set training.max_steps"
    entry.changed("fraction", "data.train", reason)
    if share == 0:
        return []
    return [source | {"weight": share} for source in sources]


def _with_columns(draft: Draft, entry: Ledger, sources: list[Json]) -> list[Json]:
    columns = entry.take("columns", "data.columns", Listed[str])
    if columns and draft.task == "sft":
        # A column that is mapped, even to itself, is the one to train on where a row has several forms.
        return [source | {"columns": {name: name for name in columns}} for source in sources]
    entry.unneeded("columns", "jobctl reads the task's columns, and ignores the others")
    return sources


def _convert_holdout(draft: Draft, ledger: Ledger) -> None:
    size = ledger.get("test_split_size", Holdout)
    if not size:
        return
    draft.set("data.holdout", size)
    reason = _OTHER_ROWS.format("held out")
    if any(entry.get("weight", Number, 1) < 1 for entry in ledger.entries("datasets")):
        reason += ", and before a dataset is thinned"
    ledger.changed("test_split_size", "data.holdout", reason)


def _convert_streaming(draft: Draft, key: str) -> None:
    if draft.recipe.take(key, "data.streaming", bool):
        draft.set("data.streaming", True)
        draft.recipe.changed(key, "data.streaming", "jobctl shuffles a stream, which TRL reads in order")


def _convert_prompts(draft: Draft) -> None:
    if draft.project != OPEN_R1:
        return
    if draft.task != "grpo":
        draft.recipe.unneeded("system_prompt", "open-r1's SFT gives it only to benchmarks")
        return
    column = draft.recipe.take("dataset_prompt_column", "data.preprocess", str, "prompt")
    if not column.isidentifier():
        column = f"`{column}`"
    draft.set("data.preprocess", {"prompt": f"chat({column})"})
    draft.carry("system_prompt", "data.system_prompt")
