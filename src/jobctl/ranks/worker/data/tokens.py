"""A task's examples, tokenized once for all the runs that would get the same."""

from typing import Any, Protocol

from jobctl.core.catalog import ARGUMENTS_THAT_SHAPE_ROWS, ARGUMENTS_THAT_SHAPE_TOKENS
from jobctl.core.store.spec import JobSpec
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import heartbeats, tokenizing
from jobctl.ranks.worker.data import keys
from jobctl.ranks.worker.data.store import DataStore
from jobctl.ranks.worker.data.workshop import Key, Tick
from jobctl.ranks.worker.health import RowCounts


class TokenizingTask(Protocol):
    """What this needs of a task."""

    context: RankContext
    spec: JobSpec
    args: Any
    store: DataStore
    with_images: bool

    @property
    def private_processor(self) -> Any: ...
    @property
    def drops_long_rows(self) -> bool: ...
    @property
    def encodes_rows(self) -> bool: ...
    def encode_rows(self, rows: Any, processor: Any, *, training: bool) -> Any: ...
    def examples_of(self, encoded: Any, processor: Any, *, training: bool) -> tuple[Any, RowCounts | None]: ...
    def tokenizer_for(self, processor: Any) -> tokenizing.JobTokenizer: ...


def cached(task: TokenizingTask, rows: Any, *, training: bool, is_ahead: bool = False) -> tuple[Any, RowCounts | None]:
    """The rows' examples, and their counts. Call on every rank.

    What is tokenized ahead, without a trainer, reaches training only through the shelf, where the keys must agree.
    """
    spec = task.spec
    shaping = {name: spec.training.get(name) for name in ARGUMENTS_THAT_SHAPE_TOKENS}
    users_trainer = None
    if spec.trainer.get("class"):
        users_trainer = [spec.trainer["class"], spec.code.snapshot]
    inputs = [training, shaping, spec.model, task.drops_long_rows, users_trainer]
    if is_ahead:
        inputs.append("ahead")

    def key() -> Key:
        return _key(task, training)

    def encode(some_rows: Any, tick: Tick) -> Any:
        with heartbeats.while_busy(tick):
            return task.encode_rows(some_rows, task.private_processor, training=training)

    def finish(encoded: Any) -> tuple[Any, RowCounts | None]:
        return task.examples_of(encoded, task.private_processor, training=training)

    if not task.encodes_rows:
        return task.store.cached_examples(rows, inputs, key, None, finish)
    return task.store.cached_examples(rows, inputs, key, encode, finish)


def _key(task: TokenizingTask, training: bool) -> Key:
    """All that shapes the examples, besides the rows."""
    spec = task.spec
    # The user's own preparation may go by any of the trainer's arguments, and a processor is more than a tokenizer.
    if task.with_images or not task.encodes_rows:
        return Key(None, is_shared=False)
    names = (*ARGUMENTS_THAT_SHAPE_TOKENS, *ARGUMENTS_THAT_SHAPE_ROWS)
    arguments = {name: spec.training.get(name) for name in names}
    del arguments["chat_template_path"]  # the template itself counts
    arguments["max_length"] = getattr(task.args, "max_length", arguments["max_length"])  # as the trainer has left it
    if not getattr(task.args, "shuffle_dataset", False):
        del arguments["seed"]
    if getattr(task.args, "packing", False):  # each of TRL's processes packs its own share
        arguments["dataset_num_proc"] = task.args.dataset_num_proc
    template = task.tokenizer_for(task.private_processor).chat_template
    return Key(
        {
            "task": [spec.task, training, task.drops_long_rows, task.store.labels],
            "arguments": arguments,
            "tokenizer": tokenizing.fingerprint(task.private_processor),
            "template": [template, keys.day_if_dated(task.context, template)],
            "libraries": [keys.library_versions(), spec.model["unsloth"]],
        }
    )
