"""Reinforcement learning with TRL's GRPOTrainer."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from trl import GRPOConfig, GRPOTrainer

from jobctl.core.data import Record
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.scores import weighing
from jobctl.ranks.worker import compat
from jobctl.ranks.worker.data import stream
from jobctl.ranks.worker.data.feed import Feed
from jobctl.ranks.worker.tasks.base import Task


class Grpo(Task):
    config_class = GRPOConfig
    trainer_class = GRPOTrainer

    def own_arguments(self) -> Json:
        weights = [reward["weight"] for reward in self.spec.rewards]
        arguments: Json = {"reward_weights": weights, "remove_unused_columns": False}
        if self.is_training:
            return arguments
        return arguments | {
            # The user's batches might not divide among an evaluation's number of ranks.
            "num_generations": 2,
            "per_device_train_batch_size": 2,
            "generation_batch_size": None,
            "steps_per_generation": None,
            # These would load more than the model.
            "beta": 0.0,
            "use_vllm": False,
        }

    def make_trainer(self, trainer_class: Any, model: Any, rows: Any) -> Any:
        prompts = self.args.generation_batch_size // self.args.num_generations
        if self.is_training and not self.store.streamed and len(rows) < prompts:
            raise Failure("bad_data", f"a generation batch takes {prompts} prompts, and the data has {len(rows)}")
        model, adapter = self.adapter_for(model)
        rewards = [weighing.bind_reward(reward) for reward in self.spec.rewards]
        with self._own_reference():
            return trainer_class(
                model=model,
                reward_funcs=rewards,
                args=self.args,
                train_dataset=rows,
                processing_class=self.processor,
                **adapter,
            )

    @contextlib.contextmanager
    def _own_reference(self) -> Iterator[None]:
        """A block in which TRL gets the run's original model as its reference.

        TRL would take it from where the model came, which after a restart is the checkpoint.
        """
        if not self.args.beta or self.settings["lora"] is not None:
            yield  # it needs none
            return
        loaded = []

        def load_reference(*_: Any, **__: Any) -> Any:
            loaded.append(self.loader.load(None))
            return loaded[-1]

        with compat.replaced(sys.modules[GRPOTrainer.__module__], create_model_from_path=load_reference):
            yield
        if not loaded:
            raise compat.unsupported("GRPOTrainer loads its reference model in another way")

    def use_loss(self, function: Any) -> None:
        self.trainer.own_loss = function

    def on_resume(self) -> None:
        """Draws the earlier epochs' orders again. TRL's sampler takes all from one generator, and does not save it."""
        sampler = self.trainer.sampler
        if self.feed or not self.args.shuffle_dataset:
            return
        compat.require(sampler, "num_samples", "generator")
        finished_epochs = int(self.trainer.state.epoch + 1e-9)
        for _ in range(finished_epochs):
            torch.randperm(sampler.num_samples, generator=sampler.generator)

    def stream_preparer(self) -> stream.Prepare:
        return lambda records, _: (records, [])

    def make_feed(self) -> Feed | None:
        if not self.store.streamed:
            return None
        args = self.args
        prompts = args.generation_batch_size // args.num_generations
        uses = args.steps_per_generation * args.num_iterations  # micro-batches that train on one generation batch
        prepare = self.stream_preparer()
        rows_a_step = prompts * args.gradient_accumulation_steps / uses
        steps_per_epoch = stream.plan_epochs(self.store, prepare, args, rows_a_step)
        opened = stream.open_for_training(self.store, prepare, args, is_shared=True)
        self.examples = opened.examples
        compat.replace(self.trainer, "_step", self.context.resumed_step * args.gradient_accumulation_steps)
        return Feed(self._batches(opened, prompts, uses), lambda: opened.state, steps_per_epoch, is_shared=True)

    def _batches(self, opened: stream.Stream, prompts: int, uses: int) -> Iterator[list[Record]]:
        """Batches as TRL's sampler lays them out: each prompt's generations side by side, across the ranks."""
        rows_a_rank = self.args.generation_batch_size // self.args.world_size
        first_row = self.context.rank * rows_a_rank
        used = compat.get(self.trainer, "_step") % uses
        while True:
            rows = []
            for prompt in opened.take(prompts):
                rows += [prompt] * self.args.num_generations
            own_rows = rows[first_row : first_row + rows_a_rank]
            for _ in range(used, uses):
                yield self.trainer.data_collator([dict(row) for row in own_rows])
            used = 0

    def generation_defaults(self) -> Json:
        return {"max_new_tokens": self.args.max_completion_length}

    def describe(self, example: Record) -> str:
        return self.describe_prompt(example)
