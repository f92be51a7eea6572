"""Making an experiment's paths absolute. A relative path starts at the file that names it."""

import functools
import glob
import os
import re
from pathlib import Path

from jobctl.core.catalog import DEEPSPEED_PRESETS, references
from jobctl.core.data import expressions
from jobctl.core.locations import RUN_PREFIX
from jobctl.login.config.compose import absolute
from jobctl.login.config.document import KeyPath, Node
from jobctl.login.config.schema import holds_sets

_FILE_LIKE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|gz|zstd?|xz|bz2)$|[*?]", re.I)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PATHS = (("script",), ("output",), ("code", "root"), ("accelerate",), ("evaluation", "lm_eval", "include_path"))
_HUB_OR_PATH = (("model", "name"), ("model", "tokenizer_path"), ("training", "generation_config"))
_NAMING_CODE = (("task",), ("deepspeed",), ("model", "class"), ("trainer",), ("rewards",), ("evaluation", "metrics"))
_SIGNS_OF_A_CHECKOUT = (".git", "setup.py", "pyproject.toml")


def anchor_paths(root: Node) -> None:
    for path, node in root.scalars():
        if node.text is not None:
            node.value = _anchored(path, node.text, node.origin.folder)
    for node in _source_names(root):
        node.value = _anchored_source(str(node.value), node.origin.folder)


def _anchored(path: KeyPath, text: str, folder: Path) -> str:
    if _is_path(path, text, folder):
        return str(absolute(text, folder))
    anchor_code = functools.partial(_anchored_code, folder=folder)
    if path[0] == "data" and ("preprocess" in path or "eval_preprocess" in path):
        if text.rstrip().endswith(")"):
            return expressions.with_functions(text, anchor_code)
        return anchor_code(text)
    if path[:1] in _NAMING_CODE or path[:2] in _NAMING_CODE:
        return anchor_code(text)
    return text


def _is_path(path: KeyPath, text: str, folder: Path) -> bool:
    if path == ("deepspeed",):
        return _is_deepspeed_file(text, folder)
    if path == ("evaluation", "python"):
        return "/" in text
    if path == ("model", "chat_template"):
        return "{" not in text
    if path == ("training", "chat_template_path"):
        return "{" not in text and _is_local(text, folder)
    if path in _HUB_OR_PATH:
        return _is_local(text, folder) and not text.startswith(RUN_PREFIX)
    return path in _PATHS


def _is_deepspeed_file(text: str, folder: Path) -> bool:
    if text in DEEPSPEED_PRESETS or references.is_reference(text):
        return False
    return "." in text or "/" in text or os.path.isfile(folder / text)


def _is_local(text: str, folder: Path) -> bool:
    """Else it is a name on the hub."""
    if not _HUB_ID.fullmatch(text) or os.path.exists(folder / text):
        return True
    # A folder named like the owner holds a mistyped path, unless it is a checkout of the owner's code.
    owner = folder / text.split("/")[0]
    is_checkout = any(os.path.exists(owner / name) for name in _SIGNS_OF_A_CHECKOUT)
    return os.path.exists(owner) and not is_checkout


def _anchored_code(name: str, folder: Path) -> str:
    """`file.py:name` with its file made absolute. Any other name stays."""
    if not references.is_reference(name):
        return name
    file = references.file_of(name)
    if not file:
        return name
    return f"{absolute(file, folder)}:{references.short_name(name)}"


def _anchored_source(text: str, folder: Path) -> str:
    if not (_FILE_LIKE.search(text) or _is_local(text, folder)):
        return text
    is_pattern = glob.has_magic(text) and not os.path.exists(absolute(text, folder))
    if is_pattern:
        folder = Path(glob.escape(str(folder)))
    return str(absolute(text, folder))


def _source_names(root: Node) -> list[Node]:
    sets = [root.find("data", "train"), root.find("data", "prompts")]
    evaluation = root.find("data", "eval")
    if evaluation and holds_sets(evaluation.value):
        sets += evaluation.entries.values()
    else:
        sets.append(evaluation)
    names = []
    for sources in sets:
        if sources:
            names += _names_in(sources)
    return names


def _names_in(sources: Node) -> list[Node]:
    names = []
    for source in sources.items():
        name = source.child("name") if isinstance(source.value, dict) else source
        if name and name.text is not None:
            names.append(name)
    return names
