"""The files that `load_dataset` takes for a split. It goes by their names, where jobctl reads a whole folder."""

import glob
import re
from pathlib import Path

from jobctl.core.data.formats import format_of
from jobctl.core.store.files import Json
from jobctl.login.config.compose import absolute
from jobctl.login.config.values import Listed
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger, Place

BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_WORDS_OF_SPLIT = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "state.json")
# What follows a split's word in a folder's name, and in a file's.
_END_OF_FOLDER_NAME = r"([-._ \d][^/]*)?/"
_END_OF_FILE_NAME = r"[-._ \d][^/]*$"


def split_sources(draft: Draft, ledger: Ledger, key: str, path: Path, config: str | None, split: str) -> list[Json]:
    """The sources for one split of the local dataset that `key` names."""
    if (path / "dataset_dict.json").is_file():
        return [{"name": draft.relative(path), "split": split}]
    if config not in (None, "default"):
        path /= str(config)
    files = []
    if path.is_dir():
        files = _files_of_split(path, split)
    elif path.is_file() and split == "train":
        files = [path]
    if not files:
        cause = f"names {draft.relative(path)}, which has no files of the split {split}"
        ledger.refuse(key, cause, "a split's files have its name in theirs, as test.jsonl has; slices are not read")
    return [{"name": name} for name in _as_patterns(draft, files)]


def builder_sources(draft: Draft, entry: Ledger, builder: str, split: str) -> list[Json]:
    """The sources of an entry whose `path` is one of BUILDERS."""
    folder = entry.take("data_dir", "data.train", str, "")
    if "data_files" not in entry:
        return split_sources(draft, entry, "data_dir", draft.find(folder) or Path(folder), None, split)
    ledger, key = _place_of_files(entry, split)
    sources = []
    for name in ledger.take(key, "data.train", Listed[str], []):
        pattern = _find_pattern(draft, name, folder)
        if pattern is None:
            ledger.refuse(key, f"names {name}, which does not exist", "import from the folder where the recipe is run")
            continue
        source = {"name": draft.relative(pattern)}
        if not format_of(str(pattern)):
            source["format"] = builder
        sources.append(source)
    return sources


def _place_of_files(entry: Ledger, split: str) -> Place:
    """The key that lists the split's files: `data_files`, or the split's key within it."""
    node = entry.node("data_files")
    if node and isinstance(node.value, dict):
        by_split = entry.within("data_files")
        for name in by_split.open_keys():
            by_split.unneeded(name, f"the split is {split}")
        return Place(by_split, split)
    if split != "train":
        entry.refuse("split", f"is {split}, but these files are all train", "name each split's files in data_files")
    return Place(entry, "data_files")


def _find_pattern(draft: Draft, name: str, folder: str) -> Path | None:
    for start in draft.start_folders:
        pattern = absolute(name, start / folder)
        if pattern.exists() or glob.glob(str(pattern), recursive=True):
            return pattern
    return None


def _files_of_split(folder: Path, split: str) -> list[Path]:
    names = sorted(Path(name) for name in glob.glob("**", root_dir=folder, recursive=True) if format_of(name))
    names = [name for name in names if name.name not in _NOT_DATA]
    shards = [folder / name for name in names if re.fullmatch(rf"data/{re.escape(split)}-\d+-of-.*", str(name))]
    if shards:
        return shards

    def having(words: str, end: str) -> list[Path]:
        return [folder / name for name in names if re.search(rf"(^|[-._ /\d])({words}){end}", str(name))]

    words_of_any_split = "|".join(_WORDS_OF_SPLIT.values())
    for end in (_END_OF_FOLDER_NAME, _END_OF_FILE_NAME):  # folders' names count over those of files
        if having(words_of_any_split, end):
            if split not in _WORDS_OF_SPLIT:
                return []
            return having(_WORDS_OF_SPLIT[split], end)
    if split == "train":  # where no name tells a split, all files are for training
        return [folder / name for name in names]
    return []


def _as_patterns(draft: Draft, files: list[Path]) -> list[str]:
    """The files' names, or one pattern for numbered shards where it matches them and nothing else."""
    if len(files) > 1:
        pattern = re.sub(r"\d+", "*", files[0].name)
        if sorted(files[0].parent.glob(pattern)) == files:
            return [draft.relative(files[0].with_name(pattern))]
    return [draft.relative(file) for file in files]
