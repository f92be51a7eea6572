"""The class that every built-in task extends, and the order in which it builds the library's trainer."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from jobctl.core.data import Record, conformed, layouts
from jobctl.core.examples import samples
from jobctl.core.examples.encoding import IGNORED, Example, encode_prompt
from jobctl.core.store import checkpoints, files, trained_with
from jobctl.core.store.files import Json
from jobctl.core.store.trained_with import TrainedWith
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import (
    adapters,
    arguments,
    commits,
    compat,
    devices,
    inherited_adapter,
    models,
    precision,
    restore,
    spreading,
)
from jobctl.ranks.worker.batching import suitability
from jobctl.ranks.worker.batching.regrouping import Regrouping
from jobctl.ranks.worker.batching.task import LengthsOf
from jobctl.ranks.worker.batching.trainer import RegroupedSteps, Stepper
from jobctl.ranks.worker.data import stream, tokens
from jobctl.ranks.worker.data.feed import Feed
from jobctl.ranks.worker.data.store import DataStore, in_memory
from jobctl.ranks.worker.evaluation.totals import Totals
from jobctl.ranks.worker.health import RowCounts
from jobctl.ranks.worker.tasks import user_parts
from jobctl.ranks.worker.tasks.model_loader import ModelLoader, chosen_dtype
from jobctl.ranks.worker.tokenizing import DataFitting, JobTokenizer
from jobctl.ranks.worker.trainer import TrainerHooks, with_mixins

_MIXINS = (RegroupedSteps, TrainerHooks)  # so that the hooks see each micro-batch of a regrouped step


class Task:
    """One rank's part in training or evaluating. Make one, and then call `build`."""

    config_class: ClassVar[Any]
    trainer_class: ClassVar[Any]
    trainer_mixins: ClassVar[tuple[type, ...]] = ()
    trainer_prepares_rows = False  # with TRL's _prepare_dataset, which jobctl steps into
    adapter_type = "CAUSAL_LM"
    regroups = False  # then it defines `sizes` and `loss_items`
    takes_flat_batches = False  # else the trainer gets them padded, and only the model gets them flat

    # `read_inputs` sets these.
    processor: Any
    with_images: bool
    loader: ModelLoader

    def __init__(self, context: RankContext) -> None:
        self.context = context
        self.spec = context.spec
        self.is_training = context.eval_step is None
        self.checkpoint = restore.checkpoint_with_model(context)
        if context.eval_step is not None:
            self.checkpoint = checkpoints.path(context.run, context.eval_step)

        gpus_per_node = self.spec.shape(evaluating=not self.is_training).gpus_per_node
        with_deepspeed = self.is_training and self.spec.deepspeed is not None
        self.on_gpu = devices.set_up(context, gpus_per_node, with_deepspeed=with_deepspeed)
        self.settings = commits.model_settings(context)
        self.placement = self._claim_gpus(gpus_per_node)  # empty unless the model is spread over several
        self.args = arguments.build(self.config_class, context, self.own_arguments(), on_gpu=self.on_gpu)

        takes_images = models.takes_images(self.settings, self.checkpoint)
        self.fitting = DataFitting(self.settings, self.checkpoint, self.spec.training, takes_images=takes_images)
        self.store = DataStore(context, commits.spec_with_pinned_data(context), self.fitting)
        self.counts: RowCounts | None = None  # of the training rows
        self.feed: Feed | None = None
        self.regrouping: Regrouping | None = None
        self.micro_batch: int = self.args.per_device_train_batch_size  # which regrouping changes in `args`
        self.examples: Any = []  # the first that training will see
        self.evaluation_sets: dict[str, Any] = {}
        self.trainer: Any = None

    # A task must define these four.

    def make_trainer(self, trainer_class: Any, model: Any, rows: Any) -> Any:
        raise NotImplementedError

    def examples_of(self, encoded: Any, processor: Any, *, training: bool) -> tuple[Any, RowCounts | None]:
        """The examples, and their counts if the task can tell them. It gets all that `encode_rows` has made."""
        raise NotImplementedError

    def measure(self, model: Any, batch: Any) -> Totals:
        """The sums over one batch of evaluation examples."""
        raise NotImplementedError

    def describe(self, example: Record) -> str:
        """The example as the log shows it."""
        raise NotImplementedError

    # A task may define these.

    def own_arguments(self) -> Json:
        """Arguments for the trainer's config, which overrule the user's."""
        return {}

    @property
    def encodes_rows(self) -> bool:
        """Whether it has `encode_rows`. If not, `examples_of` gets the rows themselves, in one process."""
        return False

    def encode_rows(self, rows: Any, processor: Any, *, training: bool) -> Any:
        """One row of tokens for each row, whatever the others are, so that many processes can share the work."""
        raise NotImplementedError

    def model_options(self) -> Json:
        """Arguments for from_pretrained."""
        return {}

    def generation_defaults(self) -> Json:
        return {}

    @property
    def input_limit(self) -> int | None:
        """The length that an encoder's input is cut to. None for a task without an encoder."""
        return None

    @property
    def needs_original(self) -> bool:
        """Whether the trainer is built with the original weights, and loads a checkpoint's only as it trains."""
        return False

    def why_loss_needs_its_batches(self) -> str | None:
        """What in the task's loss would change if a step were divided in another way. None if nothing would."""
        return "the task's loss may depend on how a step is divided"

    def sizes(self, lengths_of: LengthsOf, *, are_flat: bool) -> tuple[Any, Any]:
        """The positions that each example takes: those of its inputs, and those of an encoder-decoder's targets."""
        inputs = lengths_of("input_ids")
        return inputs, 0 * inputs

    def loss_items(self, batch: Json) -> int:
        """The number of tokens, pairs or rows that the batch's loss is the mean of."""
        raise NotImplementedError

    @property
    def can_flatten(self) -> bool:
        """Whether its rows may be laid end to end, if the model keeps them apart."""
        return False

    def on_resume(self) -> None:
        """Called once the checkpoint is loaded."""

    def use_loss(self, function: Any) -> None:
        compat.replace(self.trainer, "compute_loss_func", function)

    def first_rows(self) -> Any:
        """The training rows or, where they are not all needed, a sample. None if an evaluation set will do."""
        if self.is_training and not self.store.streamed:
            return self.store.training_rows()
        if not self.is_training and self.evaluates_here:
            return None
        return self.store.training_sample()

    def training_set(self, rows: Any) -> Any:
        """The dataset that the trainer is built with."""
        if self.store.streamed or not self.is_training:
            return rows
        examples, self.counts = self.cached_examples(rows, training=True)
        if len(examples) == 0:
            raise Failure(
                "bad_data", f"none of the {len(rows)} rows has a token to learn from within max_length; raise it"
            )
        return examples

    def stream_preparer(self) -> stream.Prepare:
        """The function that turns a window of streamed records into examples."""
        processor = copy.deepcopy(self.processor)  # a tokenizer cannot serve two threads

        def prepare(records: list[Record], _: list[int]) -> tuple[list[Record], list[int]]:
            examples, counts = self.tokenize(in_memory(records), processor, training=True)
            if self.counts is None:
                self.counts = counts
            return list(examples), []

        return prepare

    def make_feed(self) -> Feed | None:
        """The stand-in for the trainer's data loader. None where the trainer's own will do."""
        if not self.store.streamed:
            return None
        prepare = self.stream_preparer()
        steps_per_epoch = stream.plan_epochs(self.store, prepare, self.args, rows_a_step=self.global_batch_size)
        opened = stream.open_for_training(self.store, prepare, self.args, is_shared=False)
        self.examples = opened.examples
        if self.regrouping:
            return Feed(self.regrouping.stream_steps(opened.take), lambda: opened.state, steps_per_epoch)

        def batches() -> Iterator[Any]:
            while True:
                yield self.trainer.data_collator(opened.take(self.args.per_device_train_batch_size))

        return Feed(batches(), lambda: opened.state, steps_per_epoch)

    # Building the trainer.

    def build(self) -> None:
        journal = self.context.journal
        journal.tell("preparing the data")
        rows = self.read_inputs()
        journal.tell(self._loading_activity())
        has_adapter = self.settings["lora"] is not None
        if has_adapter or (self.needs_original and self.is_training):
            model = self.loader.load(None)
        else:
            model = self.loader.load(self.checkpoint)
        journal.tell("preparing the data")
        self.trainer = self.make_trainer(self._trainer_class_with_hooks(), model, rows)
        self._add_user_parts()
        if self.is_training:
            self._prepare_training()
        elif has_adapter and self.checkpoint:
            adapters.load_weights(self.trainer.model, self.checkpoint)

    def _loading_activity(self) -> str:
        if self.checkpoint is None and models.must_download(self.settings):
            return "downloading the model"
        return "loading the model"

    def read_inputs(self) -> Any:
        """Reads all but the model's weights. Returns the rows that the trainer is built with."""
        rows = self.first_rows()
        if self.evaluates_here:
            self.evaluation_sets = self.store.evaluation_rows()
        if rows is None:
            first_set = next(iter(self.evaluation_sets.values()))
            rows = first_set.select([0])

        self.with_images = "images" in rows.column_names
        self.processor = self.fitting.tokenizer
        if self.with_images:
            self.processor = self.fitting.image_processor
        self._layout = None
        first_prompt = conformed.prompt_of(rows[0])
        if first_prompt:
            self._layout = layouts.layout_of(first_prompt)

        self.settings = inherited_adapter.merged_settings(
            self.settings, self.context, self.adapter_type, self.model_options, with_images=self.with_images
        )
        self.loader = ModelLoader(
            context=self.context,
            args=self.args,
            settings=self.settings,
            processor=self.processor,
            adapter_type=self.adapter_type,
            task_options=self.model_options(),
            placement=self.placement,
            with_images=self.with_images,
            is_training=self.is_training,
        )
        return rows

    def _claim_gpus(self, gpus_per_node: int) -> Json:
        is_evaluation_job = self.context.attempt == 0
        if not is_evaluation_job:
            return {}
        settings = self.settings | {"dtype": chosen_dtype(self.settings, self.spec)}
        in_half = any(devices.precision(self.spec.training, self.on_gpu).values())
        return spreading.claim_gpus(self.context, settings, self.checkpoint, gpus_per_node, computes_in_half=in_half)

    def _trainer_class_with_hooks(self) -> Any:
        trainer_class = user_parts.trainer_class(self.spec.trainer, self.trainer_class)
        if not self.trainer_prepares_rows:
            return with_mixins(trainer_class, *_MIXINS, *self.trainer_mixins)

        def prepare_once(trainer: Any, rows: Any, *_: Any) -> Any:
            self.trainer = trainer  # TRL asks before it is built
            return self.training_set(rows)

        # The class's own method stays within reach, as `prepare_rows`.
        compat.require(trainer_class, "_prepare_dataset")
        own_preparation = inspect.getattr_static(trainer_class, "_prepare_dataset")
        return with_mixins(trainer_class, *_MIXINS, _prepare_dataset=prepare_once, prepare_rows=own_preparation)

    def _add_user_parts(self) -> None:
        parts = self.spec.trainer
        if parts.get("collator"):
            compat.replace(self.trainer, "data_collator", user_parts.collator(parts, self.processor))
        if not self.is_training:
            return
        if parts.get("loss"):
            self.use_loss(user_parts.loss_function(parts))
        for callback in user_parts.callbacks(parts):
            self.trainer.add_callback(callback)

    def _prepare_training(self) -> None:
        precision.keep_master_weights(self.trainer.model, self.args)
        self.examples = self.trainer.train_dataset
        if self.regroups and not suitability.why_not_to_regroup(self):
            self.regrouping = Regrouping(self)
            Stepper(self.trainer, self.regrouping, is_streamed=self.store.streamed)
        self.feed = self.make_feed()
        if self.feed:  # which goes on from its own state
            compat.replace(self.args, "ignore_data_skip", True)

    # For the tasks, the callback and the evaluation to use.

    @property
    def tokenizer(self) -> Any:
        return models.tokenizer_of(self.processor)

    @functools.cached_property
    def private_processor(self) -> Any:
        """A copy to work with. A tokenizer remembers how it last padded and truncated, and would save that."""
        return copy.deepcopy(self.processor)

    @property
    def drops_long_rows(self) -> bool:
        return self.spec.data.get("long_rows") == "drop"

    @property
    def evaluates_here(self) -> bool:
        """Whether this job scores the evaluation sets."""
        rule = self.spec.evaluating
        if rule is None or not rule.metrics:
            return False
        if self.is_training and rule.in_own_job:
            return bool(self.spec.halving)  # whose rungs are evaluated inside training all the same
        return True

    @property
    def global_batch_size(self) -> int:
        args = self.args
        return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * self.context.world_size)

    @property
    def scoring_batch_size(self) -> int:
        """The user's evaluation batch size, else one no larger than training's, which is known to fit."""
        given = self.spec.training
        if given.get("per_device_eval_batch_size"):
            return int(given["per_device_eval_batch_size"])
        return int(min(self.args.per_device_eval_batch_size, given["per_device_train_batch_size"], self.micro_batch))

    @property
    def template_options(self) -> Json:
        return self.spec.training.get("chat_template_kwargs") or {}

    @property
    def has_own_preparation(self) -> bool:
        """Whether the user's trainer class tokenizes the rows itself."""
        return self.trainer.prepare_rows.__func__ is not compat.get(self.trainer_class, "_prepare_dataset")

    @property
    def merge_if_asked_for(self) -> Callable[[Path], None] | None:
        """The function that merges a checkpoint's adapter, if the run has model.merge_lora."""
        if not self.settings["merge_lora"]:
            return None
        return self.loader.merge

    def adapter_for(self, model: Any) -> tuple[Any, Json]:
        """The model, and the trainer's argument that gives it an adapter."""
        model, adapter_config = self.loader.prepare_adapter(model, self.checkpoint)
        if adapter_config is None:
            return model, {}
        return model, {"peft_config": adapter_config}

    def tokenizer_for(self, processor: Any) -> JobTokenizer:
        return JobTokenizer(processor, self.fitting.chat_template)

    def describe_prompt(self, record: Record) -> str:
        tokenizer = JobTokenizer(self.private_processor)
        ids = encode_prompt(record, tokenizer, self.template_options)
        return samples.render_prompt(ids, tokenizer, self.spec.task)

    def tokenize(self, rows: Any, processor: Any, *, training: bool) -> tuple[Any, RowCounts | None]:
        """The examples of a few rows, and their counts if the task can tell them."""
        if self.encodes_rows:
            rows = self.encode_rows(rows, processor, training=training)
        return self.examples_of(rows, processor, training=training)

    def cached_examples(self, rows: Any, *, training: bool) -> tuple[Any, RowCounts | None]:
        """The result of `tokenize`, which all ranks work out together, once. Call on every rank."""
        return tokens.cached(self, rows, training=training)

    def map_rows(self, rows: Any, function: Callable[[Any], Json], **options: Any) -> Any:
        """The rows with the function's columns in place of their own."""
        return rows.map(
            function,
            remove_columns=rows.column_names,
            new_fingerprint=os.urandom(8).hex(),  # hashing the function would take seconds
            keep_in_memory=True,  # they are one part of the data, or one window of a stream
            **options,
        )

    def add_to_model(self, folder: Path) -> None:
        """Adds to a checkpoint what its users need, beside what the trainer has saved. Call on one rank."""
        model = self.trainer.model
        end_token_ids = []
        if model.can_generate():
            end_token_ids = models.end_token_ids(model, self.tokenizer)
        trained = TrainedWith(
            layout=self._layout,
            system_prompt=self.spec.data.get("system_prompt"),
            max_length=self.input_limit,
            generation=self.generation_defaults(),
            labels=self.store.labels,
            end_token_ids=end_token_ids,
            config=self.settings.get("config") or {},
        )
        files.write_json(folder / trained_with.FILE, trained)
        precision.declare_dtype(folder, chosen_dtype(self.settings, self.spec))


def example_in(batch: Json, row: int, has_loss: Any) -> Example:
    """One row of what the collator has made, without its padding."""
    ids = batch["input_ids"][row]
    labels = ids.masked_fill(~has_loss[row].bool(), IGNORED)
    if "attention_mask" in batch:
        is_real = batch["attention_mask"][row].bool()
        ids = ids[is_real]
        labels = labels[is_real]
    return Example(ids.tolist(), labels.tolist())
