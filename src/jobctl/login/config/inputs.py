"""The files that an experiment names: made absolute, checked, and read."""

import functools
import glob
import json
import os
import pkgutil
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.catalog import DEEPSPEED_PRESETS, references
from jobctl.core.errors import InputError, suggest
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource, all_sources
from jobctl.login.config import document
from jobctl.login.config.compose import absolute
from jobctl.login.config.document import KeyPath, Node, label
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.readers import passed_through
from jobctl.login.config.schema import Experiment, holds_sets

_FILE_LIKE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|gz|zstd?|xz|bz2)$|[*?]", re.I)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PATHS = (("script",), ("output",), ("code", "root"), ("accelerate",), ("evaluation", "lm_eval", "include_path"))
_HUB_OR_PATH = (("model", "name"), ("model", "tokenizer_path"), ("training", "generation_config"))
_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")
RUN_PREFIX = "run:"


@dataclass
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


def anchor_paths(root: Node) -> None:
    """A relative path starts at the file that names it."""
    for path, node in root.scalars():
        if (text := node.text) is None:
            continue
        folder = node.origin.folder
        if path == ("deepspeed",) and references.is_reference(text):
            continue
        if path in _PATHS or (path == ("deepspeed",) and _is_deepspeed_file(text, folder)):
            node.value = str(absolute(text, folder))
        elif path == ("evaluation", "python"):
            node.value = str(absolute(text, folder)) if "/" in text else text
        elif path in (("model", "chat_template"), ("training", "chat_template_path")):
            if "{" not in text and (path[0] == "model" or _is_local(text, folder)):
                node.value = str(absolute(text, folder))
        elif path in _HUB_OR_PATH and _is_local(text, folder) and not text.startswith(RUN_PREFIX):
            node.value = str(absolute(text, folder))
    sets = root.find("data", "eval")
    for holder in (
        root.find("data", "train"),
        root.find("data", "prompts"),
        *([each for _, each in sets.children()] if sets and holds_sets(sets) else [sets]),
    ):
        for node in _source_names(holder):
            text, folder = str(node.value), node.origin.folder
            if _FILE_LIKE.search(text) or _is_local(text, folder):
                is_pattern = glob.has_magic(text) and not os.path.exists(absolute(text, folder))
                node.value = str(absolute(text, Path(glob.escape(str(folder))) if is_pattern else folder))


def _source_names(node: Node | None) -> list[Node]:
    if node and isinstance(node.value, list):
        return [name for each in node.value for name in _source_names(each)]
    name = node.child("name") if node and isinstance(node.value, dict) else node
    return [name] if name and name.text is not None else []


def _is_local(text: str, folder: Path) -> bool:
    """Else it is a name on the hub."""
    if not _HUB_ID.fullmatch(text) or os.path.exists(folder / text):
        return True
    # A folder named like the owner holds a mistyped path, unless it is a checkout of the owner's code.
    owner = folder / text.split("/")[0]
    return os.path.exists(owner) and not any(
        os.path.exists(owner / name) for name in (".git", "setup.py", "pyproject.toml")
    )


def _is_deepspeed_file(text: str, folder: Path) -> bool:
    return text not in DEEPSPEED_PRESETS and ("." in text or "/" in text or os.path.isfile(folder / text))


def report_missing(key: KeyPath, name: str, findings: Findings, where: KeyPath | None = None) -> None:
    path = Path(name)
    hint = suggest(
        path.name, os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    )
    remedy = hint if hint.endswith("?") else "a relative path starts at the file that names it"
    findings.add(where or key, f"{dotted(key)}: {label(path)} does not exist", remedy)


def read_deepspeed(choice: str | Json, findings: Findings) -> Json | None:
    if isinstance(choice, dict):
        return choice
    if choice.lower() in ("none", "false", "off"):
        return None
    if choice in DEEPSPEED_PRESETS:
        preset: Json = json.loads(_preset_text(choice))
        return preset
    if (maker := _own_preset(choice, findings)) is not None:
        return maker
    if not os.path.isabs(choice):
        findings.add(
            ("deepspeed",), f"there is no DeepSpeed preset {choice!r}", suggest(choice, [*DEEPSPEED_PRESETS, "none"])
        )
        return None
    return read_config("deepspeed", choice, findings)


@functools.cache
def _preset_text(name: str) -> bytes:
    return pkgutil.get_data("jobctl", f"deepspeed_configs/{name}.json") or b""


def _own_preset(choice: str, findings: Findings) -> Json | None:
    """A function that returns a config. It runs here, so that the record holds what it gave."""
    if not references.is_reference(choice) and (
        os.path.isabs(choice) or choice not in references.entry_points("presets", sys.path)
    ):
        return None
    try:
        config: Json = json.loads(json.dumps(dict(references.load(choice, "presets")())))
    except Exception as error:
        findings.add(("deepspeed",), f"the preset failed: {type(error).__name__}: {error}", "it must return a mapping")
        return {}
    return config


def read_config(key: str, path: str, findings: Findings) -> Json | None:
    """From here on, a problem under `key` gets its line in that file."""
    if not os.path.isfile(path):
        report_missing((key,), path, findings)
        return None
    try:
        node = document.read_file(Path(path), findings.problems)
    except InputError as error:
        findings.problems.extend(error.problems)
        return None
    assert isinstance(findings.root.value, dict)
    findings.root.value[key] = Node(node.value, findings.root.value[key].origin)
    config: Json = passed_through(node)
    return config


def read_model(experiment: Experiment, findings: Findings, found: Inputs) -> str | None:
    """Checks the local folders. Returns the chat template's text."""
    model = experiment.model
    for key, name in (("name", model.name), ("tokenizer_path", model.tokenizer_path)):
        if found.is_to_come(name):
            findings.notes.append(f"{label(Path(name or ''))} is not there yet, so an earlier stage must write it")
        elif name and os.path.isabs(name) and not os.path.exists(name):
            report_missing(("model", key), name, findings)
        elif key == "name" and name and os.path.isabs(name):
            _check_local_model(experiment, Path(name), findings)
    template = model.chat_template
    if template is None or ("{" in template and not os.path.isfile(template[:4000])):
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        report_missing(("model", "chat_template"), template, findings)
    except (OSError, UnicodeDecodeError) as error:
        findings.add(("model", "chat_template"), f"cannot read the chat template: {error}", "save it as UTF-8 text")
    return None


def _check_local_model(experiment: Experiment, path: Path, findings: Findings) -> None:
    model, is_config = experiment.model, path.is_file() and path.suffix == ".json"
    if not (is_config or os.path.isfile(path / "config.json") or os.path.isfile(path / "adapter_config.json")):
        findings.add(("model", "name"), f"{label(path)} has no config.json", "name a model's own folder")
        return
    if is_config or (experiment.task == "pretrain" and not any(any(path.glob(each)) for each in _WEIGHTS)):
        if not model.from_scratch:
            findings.notes.append(f"{label(path)} has no weights, so training starts from random ones")
        model.from_scratch = True
    if model.from_scratch and not model.tokenizer_path and (is_config or not any(path.glob("*token*"))):
        findings.add(("model", "name"), f"{label(path)} comes without a tokenizer", "add model.tokenizer_path")
