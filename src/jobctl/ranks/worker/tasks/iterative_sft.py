"""Rounds of generating, scoring, keeping the best and fine-tuning on them, within one run of SFTTrainer."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from typing import Any

from jobctl.core.data import Record
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.ranks.scores import weighing
from jobctl.ranks.worker import ranks
from jobctl.ranks.worker.data import feed
from jobctl.ranks.worker.data.feed import Feed
from jobctl.ranks.worker.data.store import in_memory
from jobctl.ranks.worker.evaluation import generation
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.tasks.sft import Sft


class IterativeSft(Sft):
    def make_trainer(self, kind: Any, model: Any, rows: Any) -> Any:
        self.prompts = rows
        return super().make_trainer(kind, model, in_memory([_as_example(rows[0]["prompt"], "")]))

    def training_set(self, rows: Any) -> Any:
        return rows

    def make_feed(self) -> Feed:
        args, settings = self.args, self.spec.iterative
        if args.max_steps <= 0:
            rows = self._prompts_a_round * settings["keep"] * self.spec.training.get("num_train_epochs", 1)
            args.max_steps = settings["rounds"] * math.ceil(rows / self.global_batch_size)
        self.steps_a_round = math.ceil(args.max_steps / settings["rounds"])
        self.round: Json = feed.saved_state(self.context, is_shared=True) or {"number": None}
        self.examples = self.prompts
        return Feed(self._batches(), lambda: self.round, self.steps_a_round, is_shared=True)

    def describe(self, example: Record) -> str:
        return self.describe_prompt(example)

    def generation_defaults(self) -> Json:
        return {
            key: value for key, value in (self.spec.iterative["generation"] or {}).items() if key == "max_new_tokens"
        }

    @property
    def _prompts_a_round(self) -> int:
        return int(min(self.spec.iterative["prompts"] or math.inf, len(self.prompts)))

    def _batches(self) -> Iterator[Any]:
        size, rank, step = self.args.per_device_train_batch_size, self.context.rank, self.context.resumed_step
        while True:
            number, done = divmod(step, self.steps_a_round)
            if self.round["number"] != number:
                self.round = {"number": number, "rows": self._best_generations(number)}
            examples, _ = self.tokenize(in_memory(self.round["rows"]), self.private_processor, training=True)
            if not len(examples):
                raise Failure("bad_data", f"no generation of round {number + 1} fits within max_length; raise it")
            order = _endless_order(
                len(examples), self.steps_a_round * self.global_batch_size, f"{self.args.seed}:{number}"
            )
            for start in range(done * self.global_batch_size + rank * size, len(order), size * self.context.world_size):
                yield self.trainer.data_collator([examples[index] for index in order[start : start + size]])
            step = (number + 1) * self.steps_a_round

    def _best_generations(self, number: int) -> list[Record]:
        settings, count = self.spec.iterative, self._prompts_a_round
        chosen = _endless_order(len(self.prompts), (number + 1) * count, str(self.args.seed))[-count:]
        rows = [row for row in self.prompts.select(chosen, keep_in_memory=True) for _ in range(settings["generations"])]
        sampling = {"do_sample": True, "top_k": 0} | (settings["generation"] or {})
        seed = self.args.seed + 1_000_003 * (number + 1)
        with generation.evaluation_mode(self.trainer):
            made = generation.generate(self, rows, sampling, seed=seed, batch_size=self.args.per_device_eval_batch_size)
        size = self.args.per_device_eval_batch_size * settings["generations"]
        by_batch = ranks.by_batch(
            len(rows), size, lambda part: self._rewards(rows[part.start : part.stop], made[part.start : part.stop])
        )
        scored = [
            {"prompt": row["prompt"], "completion": each.text, "reward": reward}
            for row, each, reward in zip(rows, made, itertools.chain(*by_batch), strict=True)
        ]
        groups = (
            scored[start : start + settings["generations"]] for start in range(0, len(scored), settings["generations"])
        )
        least = -math.inf if settings["min_reward"] is None else settings["min_reward"]
        kept = [
            each
            for group in groups
            for each in sorted(group, key=lambda each: -each["reward"])[: settings["keep"]]
            if each["reward"] >= least
        ]
        if not kept:
            raise Failure("bad_data", f"no generation of round {number + 1} reached iterative.min_reward; lower it")
        self._report(number, scored, kept)
        return [_as_example(each["prompt"], each["completion"]) for each in kept]

    def _rewards(self, rows: list[Record], made: list[generation.Generation]) -> list[float]:
        self.context.journal.pulse()
        return weighing.totals(self.spec.rewards, rows, [each.text for each in made], [each.ids for each in made])

    def _report(self, number: int, scored: list[Record], kept: list[Record]) -> None:
        if self.context.rank == 0:
            mean, kept_mean = (sum(each["reward"] for each in rows) / len(rows) for rows in (scored, kept))
            print(
                f"round {number + 1}: mean reward {mean:.4g} of {len(scored)}, and {kept_mean:.4g} of {len(kept)} kept"
            )
            lines = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in kept)
            files.write_text(self.context.run.dir / "rounds" / f"{number + 1}.jsonl", lines)


def _as_example(prompt: Any, text: str) -> Record:
    return {"prompt": prompt, "completion": weighing.as_completion(prompt, text)}


def _endless_order(count: int, length: int, seed: str) -> list[int]:
    """Pass after pass, each in another order."""
    draw = random.Random(seed)
    return [index for _ in range(math.ceil(length / count)) for index in draw.sample(range(count), count)][:length]
