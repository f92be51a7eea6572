"""How many rows a source has and how long they are, from a hundred of them and without the tokenizer."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from jobctl.core.data import Record, conformed
from jobctl.core.data.recipe import Recipe
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.login.estimate import excerpts
from jobctl.login.estimate.training import Batch

# The most that is read of a source.
_MOST_ROWS = 128
_MOST_EVALUATION_ROWS = 24
_MOST_FILES = 8

_UNREADABLE = (InputError, OSError, ImportError, ValueError, RecursionError)
_IMAGE_TOKEN_KEYS = ("mm_tokens_per_image", "vision_soft_tokens_per_image", "image_seq_length")
_USUAL_IMAGE_TOKENS = 1024  # where they depend on the image's size
_TURN_TOKENS = 5  # that a chat template adds
_LENGTHS_ABOUT_MEAN = (0.4, 0.7, 0.9, 1.2, 1.8)  # stand in for a sample where only the mean is known
_DATASET_INFO = re.compile(rb"^dataset_info:.*?(?=^\w|^---)", re.MULTILINE | re.DOTALL)
_SPLIT = re.compile(r"(?P<name>[\w.-]+)(?:\[:(?P<end>\d+)(?P<percent>%?)\])?")  # train, train[:1000], train[:10%]


class Sample(NamedTuple):
    rows: float
    lengths: list[Batch]  # before truncation
    longest: Batch  # of the rows that were seen
    extent: str  # whole | part | mean (of a hub dataset, from its card) | stage (from the data of its writer)


def bytes_per_token(vocabulary: int) -> float:
    """The bytes of text in a token: from 1 for a vocabulary of bytes to 3.4 for 32,000 entries and 4.1 for 128,000."""
    return 1 + 0.35 * max(0.0, math.log2(vocabulary) - 8)


def image_tokens(spec: JobSpec, config: Json) -> int:
    """The tokens that one image becomes, or 0 if the run has no images that can be seen from here."""
    if spec.task != "sft" or "vision_config" not in config:
        return 0
    if not any(_starts_with_images(source, spec) for source in spec.train_data if source.files):
        return 0
    stated = [config[key] for key in _IMAGE_TOKEN_KEYS if type(config.get(key)) is int]
    return max(stated, default=_USUAL_IMAGE_TOKENS)


def _starts_with_images(source: DataSource, spec: JobSpec) -> bool:
    recipe = _recipe(source, spec, evaluating=False)
    path = source.files[0].path
    with passing_over(*_UNREADABLE):
        records = excerpts.take(recipe.reader(path, path), _MOST_EVALUATION_ROWS, 1).records
        return any(_image_count(recipe.mapped(record, "")) for record in records)
    return False


def _image_count(record: Record) -> int:
    images = record.get("images") or record.get("image") or []
    if isinstance(images, list):
        return len(images)
    return 1


def _recipe(source: DataSource, spec: JobSpec, *, evaluating: bool) -> Recipe:
    text_field = str(spec.training.get("dataset_text_field") or "text")
    return Recipe(spec.task, text_field, spec.data, source.options, evaluating=evaluating)


def take(
    source: DataSource, spec: JobSpec, vocabulary: int, hub: Hub, *, evaluating: bool = False, image_tokens: int = 0
) -> Sample | None:
    """A sample of the source, or None if it cannot be read here. The checks say what is wrong with it."""
    token_bytes = bytes_per_token(vocabulary)
    if not source.files:
        return _from_card(source, spec.task, token_bytes, hub)
    recipe = _recipe(source, spec, evaluating=evaluating)
    files = source.files[:: math.ceil(len(source.files) / _MOST_FILES)]
    most_rows = _MOST_EVALUATION_ROWS if evaluating else _MOST_ROWS

    records = []
    try:
        readers = [recipe.reader(file.path, file.path) for file in files]
        parts = [excerpts.take(reader, most_rows // len(files), 1 / len(files)) for reader in readers]
        for part in parts:
            records += part.records
        lengths = _lengths(records, recipe, spec.task, token_bytes, image_tokens)
        largest_records = [part.largest for part in parts if part.largest]
        all_lengths = lengths + _lengths(largest_records, recipe, spec.task, token_bytes, image_tokens)
    except _UNREADABLE:
        return None
    if not lengths:
        return None

    rows = sum(part.rows for part in parts) * source.size_bytes / sum(file.size_bytes for file in files)
    longest = Batch(max(row.length for row in all_lengths), max(row.source_length for row in all_lengths))
    is_whole = len(files) == len(source.files) and all(part.is_whole for part in parts) and not recipe.runs_own_code
    return Sample(math.ceil(rows * source.fraction), lengths, longest, "whole" if is_whole else "part")


def _lengths(records: list[Record], recipe: Recipe, task: str, token_bytes: float, image_tokens: int) -> list[Batch]:
    lengths = []
    for record in records:
        row: Record | None
        if recipe.runs_own_code or image_tokens:  # only the job runs the user's functions, and opens images
            row = recipe.mapped(record, "")
        else:
            row = recipe.apply(record, "")
        if not row:
            continue
        length, source_length = _length(row, task, token_bytes)
        lengths.append(Batch(length + image_tokens * _image_count(row), source_length))
    return lengths


def _length(record: Record, task: str, token_bytes: float) -> Batch:
    def tokens(*columns: str) -> float:
        return sum(_tokens(record.get(column), token_bytes) for column in columns) + 1

    if "input_ids" in record:
        return Batch(len(record["input_ids"]))
    if task == "seq2seq" and "completion" in record:
        return Batch(tokens("completion"), tokens("prompt"))
    if task == "dpo" and "chosen" in record:
        return Batch(max(tokens("prompt", "chosen"), tokens("prompt", "rejected")))
    text_columns = record.keys() - {conformed.EXTRAS, "label", "image", "images"}
    return _row_of_length(tokens(*text_columns), task)


def _row_of_length(length: float, task: str) -> Batch:
    """A row of which only one length is known. A target is taken to be as long as its source."""
    if task == "seq2seq":
        return Batch(length, length)
    return Batch(length, 0.0)


def _tokens(value: Any, token_bytes: float) -> float:
    if isinstance(value, str):
        return len(value.encode(errors="replace")) / token_bytes
    if isinstance(value, dict):
        return _TURN_TOKENS + sum(_tokens(part, token_bytes) for name, part in value.items() if name != "role")
    if isinstance(value, list):
        return sum(_tokens(part, token_bytes) for part in value)
    return 0


class _SplitSize(NamedTuple):
    rows: float
    row_bytes: float


def _from_card(source: DataSource, task: str, token_bytes: float, hub: Hub) -> Sample | None:
    """A stand-in for a sample, from the rows and bytes that the hub writes into the head of a dataset's README."""
    try:
        card = hub.read(f"datasets/{source.name}", source.revision, "README.md") or b""
        splits = list(_matching_splits(_configs_in_card(card), source))
    except (Unanswered, Denied, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
        return None
    if len(splits) != 1:
        return None
    split = splits[0]
    mean_tokens = split.row_bytes / token_bytes
    if task in ("dpo", "seq2seq"):  # each answer of a pair, or each side, has about half of the text
        mean_tokens /= 2
    lengths = [_row_of_length(mean_tokens * factor, task) for factor in _LENGTHS_ABOUT_MEAN]
    return Sample(math.ceil(split.rows * source.fraction), lengths, lengths[-1], "mean")


def _configs_in_card(card: bytes) -> list[Any]:
    block = _DATASET_INFO.search(card.replace(b"\r\n", b"\n"))
    if not block:
        return []
    info = yaml.load(block[0], getattr(yaml, "CSafeLoader", yaml.SafeLoader))["dataset_info"]
    if isinstance(info, list):
        return info
    return [info]


def _matching_splits(configs: list[Any], source: DataSource) -> Iterator[_SplitSize]:
    wanted = _SPLIT.fullmatch(source.split or "train")
    if not wanted:
        return
    for config in configs:
        is_wanted = config.get("config_name", "default") == (source.config or "default")
        if not is_wanted and len(configs) > 1:
            continue
        for split in config["splits"]:
            if split["name"] != wanted["name"]:
                continue
            rows = int(split["num_examples"])
            if rows > 0:
                yield _SplitSize(_rows_in_slice(rows, wanted), float(split["num_bytes"]) / rows)


def _rows_in_slice(rows: int, split: re.Match[str]) -> float:
    if not split["end"]:
        return rows
    if split["percent"]:
        return min(rows, int(split["end"]) * (rows / 100))
    return min(rows, int(split["end"]))
