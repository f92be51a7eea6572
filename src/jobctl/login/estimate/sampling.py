"""How many rows a source has and how long they are, from a hundred of them and without the tokenizer."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jobctl.core.data import Record, conformed
from jobctl.core.data.recipe import Recipe
from jobctl.core.errors import InputError
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.login.estimate import excerpts
from jobctl.login.estimate.training import Batch

_ROWS, _EVALUATION_ROWS, _FILES = 128, 24, 8  # the most that is read of a source
_TURN_TOKENS = 5  # that a chat template adds


class Sample(NamedTuple):
    rows: float
    lengths: list[Batch]  # before truncation
    longest: Batch  # of those that were seen
    extent: str  # whole | part | mean (of a hub dataset, from its card)


def bytes_per_token(vocabulary: int) -> float:
    """From 1 for a vocabulary of bytes to 3.4 for 32,000 entries and 4.1 for 128,000."""
    return 1 + 0.35 * max(0.0, math.log2(vocabulary) - 8)


def of(source: DataSource, spec: JobSpec, vocabulary: int, hub: Hub, *, evaluating: bool = False) -> Sample | None:
    """None if it cannot be read here. The checks say what is wrong with it."""
    per_token, field = bytes_per_token(vocabulary), str(spec.training.get("dataset_text_field") or "text")
    if not source.files:
        return _from_card(source, spec.task, per_token, hub)
    recipe = Recipe(spec.task, field, spec.data, source.options, evaluating=evaluating)
    chosen, own_code = source.files[:: math.ceil(len(source.files) / _FILES)], recipe.runs_own_code
    most = (_EVALUATION_ROWS if evaluating else _ROWS) // len(chosen)

    def measured(records: list[Record]) -> list[Batch]:
        """The user's own functions run only in the job."""
        made = (recipe.mapped(each, "") if own_code else recipe.apply(each, "") for each in records)
        return [_length(record, spec.task, per_token) for record in made if record]

    try:
        readers = [recipe.reader(file.path, file.path) for file in chosen]
        found = [excerpts.take(reader, most, 1 / len(chosen)) for reader in readers]
        lengths = measured([record for each in found for record in each.records])
        seen = lengths + measured([each.largest for each in found if each.largest])
    except (InputError, OSError, ImportError, ValueError, RecursionError):
        return None
    if not lengths:
        return None
    rows = sum(each.rows for each in found) * source.size_bytes / sum(file.size_bytes for file in chosen)
    whole = len(chosen) == len(source.files) and all(each.is_whole for each in found) and not own_code
    longest = Batch(*map(max, zip(*seen, strict=True)))
    return Sample(math.ceil(rows * source.fraction), lengths, longest, "whole" if whole else "part")


def _length(record: Record, task: str, per_token: float) -> Batch:
    def tokens(*columns: str) -> float:
        return sum(_tokens(record.get(column), per_token) for column in columns) + 1

    if "input_ids" in record:
        return Batch(len(record["input_ids"]))
    if task == "seq2seq" and "completion" in record:
        return Batch(tokens("completion"), tokens("prompt"))
    if task == "dpo" and "chosen" in record:
        return Batch(max(tokens("prompt", "chosen"), tokens("prompt", "rejected")))
    length = tokens(*record.keys() - {conformed.EXTRAS, "label"})
    return Batch(length, length * (task == "seq2seq"))


def _tokens(value: Any, per_token: float) -> float:
    if isinstance(value, str):
        return len(value.encode(errors="replace")) / per_token
    if isinstance(value, dict):
        return _TURN_TOKENS + sum(_tokens(part, per_token) for name, part in value.items() if name != "role")
    return sum(_tokens(part, per_token) for part in value) if isinstance(value, list) else 0


def _from_card(source: DataSource, task: str, per_token: float, hub: Hub) -> Sample | None:
    """The hub writes each split's rows and bytes into the head of a dataset's README."""
    import yaml

    try:
        card = hub.read(f"datasets/{source.name}", source.revision, "README.md") or b""
        block = re.search(rb"^dataset_info:.*?(?=^\w|^---)", card.replace(b"\r\n", b"\n"), re.M | re.S)
        info = yaml.load(block[0], getattr(yaml, "CSafeLoader", yaml.SafeLoader))["dataset_info"] if block else []
        splits = list(_splits(info if isinstance(info, list) else [info], source))
    except (Unanswered, Denied, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
        return None
    if len(splits) != 1:
        return None
    rows, size_bytes = splits[0]
    # Each answer of a pair has about half of the text, and a target is taken to be as long as its source.
    mean = size_bytes / per_token / (2 if task in ("dpo", "seq2seq") else 1)
    lengths = [Batch(mean * part, mean * part * (task == "seq2seq")) for part in (0.4, 0.7, 0.9, 1.2, 1.8)]
    return Sample(math.ceil(rows * source.fraction), lengths, lengths[-1], "mean")


def _splits(configs: list[Any], source: DataSource) -> Iterator[tuple[float, float]]:
    """The rows, and the bytes of a row. A slice is understood as train[:1000] or train[:10%]."""
    wanted = re.fullmatch(r"([\w.-]+)(?:\[:(\d+)(%?)\])?", source.split or "train")
    for config in configs if wanted else ():
        if config.get("config_name", "default") == (source.config or "default") or len(configs) == 1:
            for split in config["splits"]:
                if wanted and split["name"] == wanted[1] and (rows := int(split["num_examples"])) > 0:
                    taken = int(wanted[2]) * (rows / 100 if wanted[3] else 1) if wanted[2] else rows
                    yield min(rows, taken), float(split["num_bytes"]) / rows
