"""Rounds of generating, scoring, keeping the best and fine-tuning on them, within one run of SFTTrainer."""

import dataclasses
import itertools
import json
import math
import random
from collections.abc import Iterator
from typing import Any

from jobctl.core.data import Record
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.scores import weighing
from jobctl.ranks.worker import ranks
from jobctl.ranks.worker.data import feed
from jobctl.ranks.worker.data.feed import Feed
from jobctl.ranks.worker.data.store import in_memory
from jobctl.ranks.worker.evaluation import generation
from jobctl.ranks.worker.tasks.sft import Sft


@dataclasses.dataclass(frozen=True)
class _ScoredGeneration:
    """Its fields are those of a line in rounds/N.jsonl."""

    prompt: Any
    completion: str
    reward: float


class IterativeSft(Sft):
    regroups = False  # most of its time goes on generating

    def make_trainer(self, trainer_class: Any, model: Any, rows: Any) -> Any:
        self.prompts = rows
        placeholder = in_memory([_as_example(rows[0]["prompt"], "")])  # the feed brings the real examples
        return super().make_trainer(trainer_class, model, placeholder)

    def training_set(self, rows: Any) -> Any:
        return rows

    def make_feed(self) -> Feed:
        args = self.args
        settings = self.spec.iterative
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
        settings = self.spec.iterative["generation"] or {}
        if "max_new_tokens" not in settings:
            return {}
        return {"max_new_tokens": settings["max_new_tokens"]}

    @property
    def _prompts_a_round(self) -> int:
        return int(min(self.spec.iterative["prompts"] or math.inf, len(self.prompts)))

    def _batches(self) -> Iterator[Any]:
        first_round, steps_done = divmod(self.context.resumed_step, self.steps_a_round)
        for number in itertools.count(first_round):
            if self.round["number"] != number:  # else the checkpoint has this round's rows
                self.round = {"number": number, "rows": self._best_generations(number)}
            yield from self._batches_of_round(number, steps_done)
            steps_done = 0

    def _batches_of_round(self, number: int, steps_done: int) -> Iterator[Any]:
        examples, _ = self.tokenize(in_memory(self.round["rows"]), self.private_processor, training=True)
        if len(examples) == 0:
            raise Failure("bad_data", f"no generation of round {number + 1} fits within max_length; raise it")
        rows_a_round = self.steps_a_round * self.global_batch_size
        order = _endless_order(len(examples), rows_a_round, f"{self.args.seed}:{number}")
        size = self.args.per_device_train_batch_size
        first = steps_done * self.global_batch_size + self.context.rank * size
        for start in range(first, len(order), size * self.context.world_size):
            yield self.trainer.data_collator([examples[index] for index in order[start : start + size]])

    def _best_generations(self, number: int) -> list[Record]:
        """The examples that a round trains on."""
        rows = self._rows_of_round(number)
        generations = self._sample(rows, number)
        scored = []
        for row, generated, reward in zip(rows, generations, self._rewards(rows, generations), strict=True):
            scored.append(_ScoredGeneration(row["prompt"], generated.text, reward))
        kept = self._best_of_each_prompt(scored)
        if not kept:
            raise Failure("bad_data", f"no generation of round {number + 1} reached iterative.min_reward; lower it")
        if self.context.rank == 0:
            self._report(number, scored, kept)
        return [_as_example(candidate.prompt, candidate.completion) for candidate in kept]

    def _rows_of_round(self, number: int) -> list[Record]:
        """The round's prompts, each once for every generation."""
        count = self._prompts_a_round
        order_so_far = _endless_order(len(self.prompts), (number + 1) * count, str(self.args.seed))
        rows = []
        for row in self.prompts.select(order_so_far[-count:], keep_in_memory=True):
            rows += [row] * self.spec.iterative["generations"]
        return rows

    def _sample(self, rows: list[Record], number: int) -> list[generation.Generation]:
        sampling = {"do_sample": True, "top_k": 0} | (self.spec.iterative["generation"] or {})
        seed = self.args.seed + 1_000_003 * (number + 1)
        with generation.evaluation_mode(self.trainer):
            return generation.generate(self, rows, sampling, seed=seed, batch_size=self.args.per_device_eval_batch_size)

    def _best_of_each_prompt(self, scored: list[_ScoredGeneration]) -> list[_ScoredGeneration]:
        settings = self.spec.iterative
        min_reward = settings["min_reward"]
        if min_reward is None:
            min_reward = -math.inf
        kept = []
        for start in range(0, len(scored), settings["generations"]):
            of_one_prompt = scored[start : start + settings["generations"]]
            best_first = sorted(of_one_prompt, key=lambda candidate: -candidate.reward)
            kept += [candidate for candidate in best_first[: settings["keep"]] if candidate.reward >= min_reward]
        return kept

    def _rewards(self, rows: list[Record], generations: list[generation.Generation]) -> list[float]:
        """Each generation's reward. The ranks share the work."""

        def reward_batch(indices: range) -> list[float]:
            self.context.journal.pulse()
            batch_rows = [rows[index] for index in indices]
            texts = [generations[index].text for index in indices]
            ids = [generations[index].ids for index in indices]
            return weighing.totals(self.spec.rewards, batch_rows, texts, ids)

        batch_size = self.args.per_device_eval_batch_size * self.spec.iterative["generations"]
        batches = ranks.by_batch(len(rows), batch_size, reward_batch)
        return list(itertools.chain.from_iterable(batches))

    def _report(self, number: int, scored: list[_ScoredGeneration], kept: list[_ScoredGeneration]) -> None:
        mean = sum(candidate.reward for candidate in scored) / len(scored)
        kept_mean = sum(candidate.reward for candidate in kept) / len(kept)
        print(f"round {number + 1}: mean reward {mean:.4g} of {len(scored)}, and {kept_mean:.4g} of {len(kept)} kept")
        lines = "".join(json.dumps(vars(candidate), ensure_ascii=False) + "\n" for candidate in kept)
        files.write_text(self.context.run.round_file(number + 1), lines)


def _as_example(prompt: Any, text: str) -> Record:
    return {"prompt": prompt, "completion": weighing.as_completion(prompt, text)}


def _endless_order(count: int, length: int, seed: str) -> list[int]:
    """`length` indices below `count`: pass after pass, each in another order."""
    draws = random.Random(seed)
    order: list[int] = []
    while len(order) < length:
        order += draws.sample(range(count), count)
    return order[:length]
