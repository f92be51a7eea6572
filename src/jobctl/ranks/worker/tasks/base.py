"""What the built-in tasks share: building the library's trainer from the spec."""

import copy
import functools
import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import pyarrow.compute
import torch
import transformers

from jobctl.core.catalog import references
from jobctl.core.data import Record, conformed, layouts
from jobctl.core.examples import samples
from jobctl.core.examples.encoding import IGNORED, Example, encode_prompt
from jobctl.core.store import checkpoints, files, trained_with
from jobctl.core.store.files import Json
from jobctl.core.store.trained_with import TrainedWith
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import (
    adapters,
    arguments,
    commits,
    compat,
    devices,
    fsdp,
    heartbeats,
    inherited_adapter,
    models,
    precision,
    spreading,
    with_unsloth,
)
from jobctl.ranks.worker.data import feed, stream
from jobctl.ranks.worker.data.feed import Feed
from jobctl.ranks.worker.data.store import DataStore, in_memory
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.tokenizing import DataFitting, JobTokenizer
from jobctl.ranks.worker.trainer import TrainerHooks, with_mixins

_SHAPING_THE_TOKENS = (
    "max_length max_target_length truncation_mode packing packing_strategy shuffle_dataset seed eos_token pad_token "
    "completion_only_loss assistant_only_loss chat_template_path dataset_kwargs"
)


class Task:
    config_class: ClassVar[Any]
    trainer_class: ClassVar[Any]
    trainer_mixins: ClassVar[tuple[type, ...]] = ()
    trainer_prepares_rows = False  # with TRL's _prepare_dataset, which jobctl steps into
    adapter_type = "CAUSAL_LM"
    needs_original = False  # as a reference, so that a checkpoint's weights are loaded only by `train`

    def __init__(self, context: RankContext) -> None:
        self.context, self.spec = context, context.spec
        self.is_training = context.eval_step is None
        self.checkpoint = (
            context.resume_from if context.eval_step is None else checkpoints.path(context.run, context.eval_step)
        )
        shape = self.spec.shape(evaluating=not self.is_training)
        self.on_gpu = devices.set_up(
            context, shape.gpus_per_node, with_deepspeed=self.is_training and self.spec.deepspeed is not None
        )
        self.settings = commits.model_settings(context)
        self.placement = self._claim_gpus(shape.gpus_per_node)  # empty unless the model is spread over several
        self.args = arguments.build(self.config_class, context, self.own_arguments(), on_gpu=self.on_gpu)
        takes_images = models.takes_images(self.settings, self.checkpoint)
        self.fitting = DataFitting(self.settings, self.checkpoint, self.spec.training, takes_images=takes_images)
        self.store = DataStore(context, commits.spec_with_pinned_data(context), self.fitting)
        self.counts: Json = {}  # of the training rows: all, long and kept
        self.loading: Json = {}  # in a smoke test, which weights did not load
        self.feed: Feed | None = None
        self.examples: Any = []  # the first that training will see
        self.sets: dict[str, Any] = {}
        self.trainer: Any = None
        self.processor: Any = None

    # What a task may define for itself.

    def own_arguments(self) -> Json:
        """For the trainer's config, over the user's."""
        return {}

    def model_options(self) -> Json:
        return {}

    def make_trainer(self, kind: Any, model: Any, rows: Any) -> Any:
        raise NotImplementedError

    def tokenize(self, rows: Any, processor: Any, *, training: bool) -> tuple[Any, Json]:
        """The examples, and the counts of rows that were `long` and `kept`."""
        raise NotImplementedError

    def measure(self, model: Any, batch: Any) -> Json:
        """Sums over one batch of examples: `loss`, `right` and their `count`."""
        raise NotImplementedError

    def describe(self, example: Record) -> str:
        raise NotImplementedError

    def generation_defaults(self) -> Json:
        return {}

    def on_resume(self) -> None:
        """Once the checkpoint is loaded."""

    def use_loss(self, function: Any) -> None:
        self.trainer.compute_loss_func = function

    # The rest is shared.

    @property
    def tokenizer(self) -> Any:
        return models.tokenizer_of(self.processor)

    @property
    def drops_long_rows(self) -> bool:
        return self.spec.data.get("long_rows") == "drop"

    @property
    def evaluates_here(self) -> bool:
        rule = self.spec.evaluating
        return (
            rule is not None
            and bool(rule.metrics)
            and not (self.is_training and rule.in_own_job and not self.spec.halving)
        )

    @property
    def scoring_batch_size(self) -> int:
        """By default no larger than training's, which is known to fit."""
        given = self.spec.training
        if given.get("per_device_eval_batch_size"):
            return int(given["per_device_eval_batch_size"])
        return int(min(self.args.per_device_eval_batch_size, given["per_device_train_batch_size"]))

    @property
    def template_options(self) -> Json:
        return self.spec.training.get("chat_template_kwargs") or {}

    @property
    def has_own_preparation(self) -> bool:
        """Whether the user's trainer class tokenizes the rows itself."""
        return self.trainer.prepare_rows.__func__ is not self.trainer_class._prepare_dataset

    def tokenizer_for(self, processor: Any) -> JobTokenizer:
        return JobTokenizer(processor, self.fitting.chat_template)

    def describe_prompt(self, record: Record) -> str:
        tokenizer = JobTokenizer(self.private_processor)
        return samples.of_prompt(encode_prompt(record, tokenizer, self.template_options), tokenizer, self.spec.task)

    def read_inputs(self) -> Any:
        """All but the model's weights. Returns the rows that the trainer is built with."""
        rows = self.first_rows()
        self.sets = self.store.evaluation_rows() if self.evaluates_here else {}
        rows = rows if rows is not None else next(iter(self.sets.values())).select([0])
        self.with_images = "images" in rows.column_names
        self.processor = self.fitting.image_processor if self.with_images else self.fitting.tokenizer
        first_prompt = conformed.prompt_of(rows[0])
        self.layout = layouts.layout_of(first_prompt) if first_prompt else None
        self.settings = inherited_adapter.merged_settings(
            self.settings, self.context, self.adapter_type, self.model_options, with_images=self.with_images
        )
        return rows

    def build(self) -> None:
        rows = self.read_inputs()
        from_original = self.settings["lora"] is not None or (self.needs_original and self.is_training)
        model = self.load_model(None if from_original else self.checkpoint)
        self.trainer = self.make_trainer(self._trainer_class(), model, rows)
        self._take_own_parts()
        if not self.is_training:
            if self.checkpoint and self.settings["lora"] is not None:
                adapters.load_weights(self.trainer.model, self.checkpoint)
            return
        precision.keep_master_weights(self.trainer.model, self.args)
        self.examples = self.trainer.train_dataset
        self.feed = self.make_feed()
        if self.feed:  # which goes on from its own state
            self.args.ignore_data_skip = True

    def first_rows(self) -> Any:
        """The training rows or, where they are not all needed, a sample. None if an evaluation set will do."""
        if self.is_training and not self.store.streamed:
            return self.store.training_rows()
        return None if self.evaluates_here and not self.is_training else self.store.training_sample()

    def training_set(self, rows: Any) -> Any:
        if self.store.streamed or not self.is_training:
            return rows
        examples, self.counts = self.tokens(rows, training=True)
        if not len(examples):
            raise Failure(
                "bad_data", f"none of the {len(rows)} rows has a token to learn from within max_length; raise it"
            )
        return examples

    def tokens(self, rows: Any, *, training: bool) -> tuple[Any, Json]:
        shaping = {name: self.spec.training.get(name) for name in _SHAPING_THE_TOKENS.split()}
        own_class = self.spec.trainer.get("class") and [self.spec.trainer["class"], self.spec.code.snapshot]
        inputs = [training, shaping, self.spec.model, self.drops_long_rows, own_class]
        return self.store.tokens(rows, inputs, lambda: self.tokenize(rows, self.private_processor, training=training))

    def mapped(self, rows: Any, function: Callable[[Any], Json], **options: Any) -> Any:
        """Rows with the function's columns in place of their own. Hashing the function would take seconds."""
        return rows.map(
            function,
            remove_columns=rows.column_names,
            new_fingerprint=os.urandom(8).hex(),
            num_proc=getattr(self.args, "dataset_num_proc", None),
            **options,
        )

    @functools.cached_property
    def private_processor(self) -> Any:
        """A tokenizer remembers how it last padded and truncated, and would save that with the model."""
        return copy.deepcopy(self.processor)

    def stream_preparer(self) -> stream.Prepare:
        processor = copy.deepcopy(self.processor)  # a tokenizer cannot serve two threads

        def prepare(records: list[Record], _: list[int]) -> tuple[list[Record], list[int]]:
            examples, counts = self.tokenize(in_memory(records), processor, training=True)
            self.counts = self.counts or counts
            return list(examples), []

        return prepare

    def open_stream(self, *, is_shared: bool, rows_a_step: float) -> tuple[stream.Stream, float | None]:
        """Also gives the steps of an epoch, if anything depends on them: counting takes a pass over the data."""
        args, context, prepare = self.args, self.context, self.stream_preparer()
        intervals = [self.spec.saving.every, self.spec.evaluating and self.spec.evaluating.every]
        steps_per_epoch = None
        if args.max_steps <= 0 or any(each and each.epoch for each in intervals):
            inputs = [self.spec.model, self.spec.training.get("max_length"), self.spec.training.get("packing")]
            steps_per_epoch = (
                self.store.cached("count", inputs, lambda: stream.count_examples(self.store, prepare)) / rows_a_step
            )
            args.max_steps = (
                args.max_steps if args.max_steps > 0 else max(1, math.ceil(args.num_train_epochs * steps_per_epoch))
            )
        share = (0, 1) if is_shared else (context.rank, context.world_size)
        seed = args.seed if args.data_seed is None else args.data_seed
        opened = stream.Stream(self.store, prepare, seed, *share, feed.saved_state(context, is_shared=is_shared))
        self.examples = opened.examples
        return opened, steps_per_epoch

    @property
    def global_batch_size(self) -> int:
        return int(
            self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps * self.context.world_size
        )

    def make_feed(self) -> Feed | None:
        if not self.store.streamed:
            return None
        opened, steps_per_epoch = self.open_stream(is_shared=False, rows_a_step=self.global_batch_size)
        batches = iter(lambda: self.trainer.data_collator(opened.take(self.args.per_device_train_batch_size)), None)
        return Feed(batches, lambda: opened.state, steps_per_epoch)

    def load_model(self, checkpoint: Path | None) -> Any:
        transformers.set_seed(self.args.seed)  # for weights that the model's files lack
        frozen = self.settings["lora"] is not None
        dtype = precision.loading_dtype(self.args, self._chosen_dtype, frozen=frozen, is_training=self.is_training)
        if self._uses_unsloth and checkpoint is None:
            model = with_unsloth.load_model(self.settings, dtype, getattr(self.args, "max_length", None))
            return models.with_room_for(model, self.tokenizer)
        with fsdp.loading_on_every_rank():
            return self._load(self.settings, checkpoint, self.tokenizer, dtype, **self.placement)

    def adapter_for(self, model: Any) -> tuple[Any, Json]:
        """The model, and the trainer's argument that gives it an adapter."""
        if self.settings["lora"] is None:
            return model, {}
        if self.checkpoint and not self._uses_unsloth:
            return model, {"peft_config": adapters.saved_config(self.checkpoint)}
        lora = adapters.arguments_for(model, self.settings, self.tokenizer)
        if self._uses_unsloth:
            return with_unsloth.with_adapter(model, lora, self.args.seed), {}
        return model, {"peft_config": adapters.new_config(lora, self.adapter_type, models.commit_of(self.settings))}

    def add_to_model(self, folder: Path) -> None:
        """What those who open a checkpoint need, beside what the trainer has saved. Call on one rank."""
        model = self.trainer.model
        trained = TrainedWith(
            layout=self.layout,
            system_prompt=self.spec.data.get("system_prompt"),
            max_length=getattr(self, "max_length", None),
            generation=self.generation_defaults(),
            labels=self.store.labels,
            end_token_ids=models.end_token_ids(model, self.tokenizer) if model.can_generate() else [],
            config=self.settings.get("config") or {},
        )
        files.write_json(folder / trained_with.FILE, trained)
        precision.declare_dtype(folder, self._chosen_dtype)

    def merge(self, folder: Path, draft: Path | None = None) -> None:
        """Writes the whole model beside a checkpoint's adapter. Call on one rank."""
        settings = self.settings | {"quantization": None, "attn_implementation": None}
        load = functools.partial(self._load, settings, None, dtype=self._chosen_dtype or "auto")
        with heartbeats.while_busy(self.context.journal.pulse):
            adapters.merge(folder, load, self.processor, folder / checkpoints.MERGED, draft)

    @property
    def _uses_unsloth(self) -> bool:
        return bool(self.settings["unsloth"]) and self.is_training

    @property
    def _loading_options(self) -> Json:
        return self.spec.training.get("model_init_kwargs") or {}

    @property
    def _chosen_dtype(self) -> str | None:
        chosen: str | None = self.settings["dtype"] or self._loading_options.get("dtype")
        return chosen

    def _claim_gpus(self, gpus_per_node: int) -> Json:
        if self.context.attempt:  # only an evaluation job has none
            return {}
        settings = self.settings | {"dtype": self._chosen_dtype}
        in_half = any(devices.precision(self.spec.training, self.on_gpu).values())
        return spreading.claim_gpus(self.context, settings, self.checkpoint, gpus_per_node, computes_in_half=in_half)

    def _load(self, settings: Json, checkpoint: Path | None, tokenizer: Any, dtype: str, **placement: Any) -> Any:
        usual = "AutoModelForImageTextToText" if self.with_images else adapters.AUTO_CLASSES[self.adapter_type]
        options = self.model_options() | self._loading_options | {"dtype": dtype} | placement
        kind = models.model_class(settings["class"] or usual)
        report = self.loading if self.spec.mode == "smoke" else None
        return models.load_model(kind, settings, checkpoint, tokenizer, options, report)

    def _trainer_class(self) -> Any:
        name = self.spec.trainer.get("class")
        kind = references.load(name) if name else self.trainer_class
        if not (inspect.isclass(kind) and issubclass(kind, self.trainer_class)):
            raise Failure("config_mismatch", f"trainer.class must be a subclass of {self.trainer_class.__name__}")
        if not self.trainer_prepares_rows:
            return with_mixins(kind, TrainerHooks, *self.trainer_mixins)

        def prepare_once(trainer: Any, rows: Any, *_: Any) -> Any:
            self.trainer = trainer  # TRL asks before it is built
            return self.training_set(rows)

        compat.require(kind, "_prepare_dataset")
        own_preparation = inspect.getattr_static(kind, "_prepare_dataset")
        return with_mixins(kind, TrainerHooks, _prepare_dataset=prepare_once, prepare_rows=own_preparation)

    def _take_own_parts(self) -> None:
        own = self.spec.trainer
        if own.get("collator"):
            collator = references.load(own["collator"])
            is_class: bool = inspect.isclass(collator)
            self.trainer.data_collator = collator(self.processor) if is_class else collator
        if own.get("loss") and self.is_training:
            self.use_loss(references.load(own["loss"]))
        for entry in own.get("callbacks", []) if self.is_training else []:
            callback = references.load(entry["name"], "callbacks")
            options = {name: value for name, value in entry.items() if name != "name"}
            self.trainer.add_callback(callback(**options) if callable(callback) else callback)


def example_in(batch: Json, row: int, has_loss: Any) -> Example:
    """One row of what the collator has made, without its padding."""
    ids = batch["input_ids"][row]
    labels = ids.masked_fill(~has_loss[row].bool(), IGNORED)
    is_real = batch["attention_mask"][row].bool() if "attention_mask" in batch else slice(None)
    return Example(ids[is_real].tolist(), labels[is_real].tolist())


def lengths(examples: Any, column: str) -> Any:
    return pyarrow.compute.list_value_length(examples.with_format("arrow")[:][column]).to_numpy()


def measure_tokens(logits: Any, labels: Any) -> Json:
    """Weighted by tokens. Trainer's eval_loss averages batches, and so changes with their size and the ranks."""
    by_row = zip(logits, labels, strict=True)  # to bound the fp32 copy
    loss = sum(float(torch.nn.functional.cross_entropy(row.float(), wanted, reduction="sum")) for row, wanted in by_row)
    return {"loss": loss, "right": int((logits.argmax(-1) == labels).sum()), "count": int((labels != IGNORED).sum())}
