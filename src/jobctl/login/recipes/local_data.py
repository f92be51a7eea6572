"""The files that `load_dataset` takes for a split. It goes by their names, where jobctl reads a whole folder."""

import glob
import re
from pathlib import Path

from jobctl.core.data.formats import format_of
from jobctl.core.store.files import Json
from jobctl.login.config.compose import absolute
from jobctl.login.config.readers import listed, text
from jobctl.login.recipes.draft import Draft
from jobctl.login.recipes.ledger import Ledger

BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_WORDS_OF_SPLIT = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "state.json")


def of_split(draft: Draft, ledger: Ledger, key: str, place: Path, config: str | None, split: str) -> list[Json]:
    if (place / "dataset_dict.json").is_file():
        return [{"name": draft.relative(place), "split": split}]
    if config not in (None, "default"):
        place /= str(config)
    files = _files_of_split(place, split) if place.is_dir() else [place] * (place.is_file() and split == "train")
    if not files:
        cause = f"names {draft.relative(place)}, which has no files of the split {split}"
        ledger.refuse(key, cause, "a split's files have its name in theirs, as test.jsonl has; slices are not read")
    return [{"name": name} for name in _patterns(draft, files)]


def of_builder(draft: Draft, entry: Ledger, builder: str, split: str) -> list[Json]:
    folder = entry.take("data_dir", "data.train", text, "")
    if "data_files" not in entry:
        return of_split(draft, entry, "data_dir", draft.find(folder) or Path(folder), None, split)
    ledger, key, node = entry, "data_files", entry.node("data_files")
    if node and isinstance(node.value, dict):
        ledger, key = entry.within(key), split
        for other in ledger.open_keys():
            ledger.unneeded(other, f"the split is {split}")
    elif split != "train":
        entry.refuse("split", f"is {split}, but these files are all train", "name each split's files in data_files")
    sources = []
    for name in ledger.take(key, "data.train", listed(text), []):
        patterns = (absolute(name, start / folder) for start in draft.starts)
        if found := next((each for each in patterns if each.exists() or glob.glob(str(each), recursive=True)), None):
            kind = {} if format_of(str(found)) else {"format": builder}
            sources.append({"name": draft.relative(found), **kind})
        else:
            ledger.refuse(key, f"names {name}, which does not exist", "import from the folder where the recipe is run")
    return sources


def _files_of_split(folder: Path, split: str) -> list[Path]:
    found = sorted(Path(name) for name in glob.glob("**", root_dir=folder, recursive=True) if format_of(name))
    found = [name for name in found if name.name not in _NOT_DATA]

    def having(words: str, end: str) -> list[Path]:
        return [folder / name for name in found if re.search(rf"(^|[-._ /\d])({words}){end}", str(name))]

    if shards := [folder / name for name in found if re.fullmatch(rf"data/{re.escape(split)}-\d+-of-.*", str(name))]:
        return shards
    for end in (r"([-._ \d][^/]*)?/", r"[-._ \d][^/]*$"):  # folders' names count over those of files
        if having("|".join(_WORDS_OF_SPLIT.values()), end):
            return having(_WORDS_OF_SPLIT[split], end) if split in _WORDS_OF_SPLIT else []
    return [folder / name for name in found if split == "train"]


def _patterns(draft: Draft, files: list[Path]) -> list[str]:
    """One for numbered shards, where it matches them and nothing else."""
    if len(files) > 1:
        pattern = re.sub(r"\d+", "*", files[0].name)
        if sorted(files[0].parent.glob(pattern)) == files:
            return [draft.relative(files[0].with_name(pattern))]
    return [draft.relative(file) for file in files]
