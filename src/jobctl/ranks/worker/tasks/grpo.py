"""Reinforcement learning with TRL's GRPOTrainer."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from trl import GRPOConfig, GRPOTrainer

from jobctl.core.data import Record
from jobctl.core.store.files import Json
from jobctl.ranks.scores import weighing
from jobctl.ranks.worker import compat
from jobctl.ranks.worker.data import stream
from jobctl.ranks.worker.data.feed import Feed
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.tasks.base import Task


class Grpo(Task):
    config_class, trainer_class = GRPOConfig, GRPOTrainer

    def own_arguments(self) -> Json:
        ours: Json = {"reward_weights": [each["weight"] for each in self.spec.rewards], "remove_unused_columns": False}
        if self.is_training:
            return ours
        # What would not divide among another number of ranks, or would load more than the model.
        batches = {
            "num_generations": 2,
            "per_device_train_batch_size": 2,
            "generation_batch_size": None,
            "steps_per_generation": None,
        }
        return ours | batches | {"beta": 0.0, "use_vllm": False}

    def make_trainer(self, kind: Any, model: Any, rows: Any) -> Any:
        prompts = self.args.generation_batch_size // self.args.num_generations
        if self.is_training and not self.store.streamed and len(rows) < prompts:
            raise Failure("bad_data", f"a generation batch takes {prompts} prompts, and the data has {len(rows)}")
        model, adapter = self.adapter_for(model)
        rewards = [weighing.bind_reward(each) for each in self.spec.rewards]
        with self._own_reference():
            return kind(
                model=model,
                reward_funcs=rewards,
                args=self.args,
                train_dataset=rows,
                processing_class=self.processor,
                **adapter,
            )

    @contextlib.contextmanager
    def _own_reference(self) -> Iterator[None]:
        """TRL would take the reference from where the model came, which after a restart is the checkpoint."""
        if not self.args.beta or self.settings["lora"] is not None:
            yield  # it needs none
            return
        loaded = []

        def load_reference(*_: Any, **__: Any) -> Any:
            loaded.append(self.load_model(None))
            return loaded[-1]

        with compat.replaced(sys.modules[GRPOTrainer.__module__], create_model_from_path=load_reference):
            yield
        if not loaded:
            raise compat.unsupported("GRPOTrainer loads its reference model in another way")

    def use_loss(self, function: Any) -> None:
        self.trainer.own_loss = function

    def on_resume(self) -> None:
        """TRL's sampler draws each epoch's order from one generator, which it does not save."""
        sampler = self.trainer.sampler
        if self.feed or not self.args.shuffle_dataset:
            return
        compat.require(sampler, "num_samples", "generator")
        for _ in range(int(self.trainer.state.epoch + 1e-9)):
            torch.randperm(sampler.num_samples, generator=sampler.generator)

    def stream_preparer(self) -> stream.Prepare:
        return lambda records, _: (records, [])

    def make_feed(self) -> Feed | None:
        """Laid out as TRL's sampler would: each prompt's generations side by side, across the ranks."""
        if not self.store.streamed:
            return None
        args, rank = self.args, self.context.rank
        prompts, share = (
            args.generation_batch_size // args.num_generations,
            args.generation_batch_size // args.world_size,
        )
        uses = args.steps_per_generation * args.num_iterations
        opened, steps_per_epoch = self.open_stream(
            is_shared=True, rows_a_step=prompts * args.gradient_accumulation_steps / uses
        )
        compat.replace(self.trainer, "_step", self.context.resumed_step * args.gradient_accumulation_steps)

        def batches() -> Iterator[list[Record]]:
            used = self.trainer._step % uses
            while True:
                rows = [row for row in opened.take(prompts) for _ in range(args.num_generations)]
                for _ in range(used, uses):
                    yield self.trainer.data_collator([dict(row) for row in rows[rank * share : (rank + 1) * share]])
                used = 0

        return Feed(batches(), lambda: opened.state, steps_per_epoch, is_shared=True)

    def generation_defaults(self) -> Json:
        return {"max_new_tokens": self.args.max_completion_length}

    def describe(self, example: Record) -> str:
        return self.describe_prompt(example)
