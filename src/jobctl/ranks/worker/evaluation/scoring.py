"""The metrics of a run's evaluation sets, the same in an evaluation job and inside training."""

import json
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jobctl.core.catalog import METRICS, references
from jobctl.core.data import Record, conformed
from jobctl.core.store import evaluations, files
from jobctl.core.store.spec import Evaluating
from jobctl.ranks.failure import Failure
from jobctl.ranks.scores import text, weighing
from jobctl.ranks.worker import compat, ranks
from jobctl.ranks.worker.evaluation import generation
from jobctl.ranks.worker.evaluation.generation import Generation
from jobctl.ranks.worker.evaluation.totals import Totals, add_up

if TYPE_CHECKING:
    from jobctl.ranks.worker.tasks.base import Task


@dataclass(frozen=True)
class _Answers:
    """The model's answers on one set, and what they are compared with. Each list has an entry for each row."""

    records: list[Record]
    prompts: list[Any]
    predictions: list[str]
    references: list[Any]
    token_ids: list[list[int]]  # empty for a classifier

    def samples(self) -> list[Record]:
        samples = []
        for prompt, prediction, reference in zip(self.prompts, self.predictions, self.references, strict=True):
            samples.append({"prompt": prompt, "prediction": prediction, "reference": reference})
        return samples


def score(task: "Task", step: int) -> dict[str, float]:
    """The metrics of all sets. Call on every rank; only rank 0 gets them."""
    rule = task.spec.evaluating
    assert rule is not None
    metrics: dict[str, float] = {}
    kept_samples: list[Record] = []
    with generation.evaluation_mode(task.trainer):
        for set_name, rows in task.evaluation_sets.items():
            scores, samples = _score_set(task, rule, rows)
            for name, value in scores.items():
                metrics[f"{set_name}/{name}".lstrip("/")] = value
            for sample in samples[: rule.samples]:
                if set_name:
                    sample = {"set": set_name} | sample
                kept_samples.append(sample)
    if kept_samples and task.context.rank == 0:
        _write_samples(task, step, kept_samples)
    return metrics


def _write_samples(task: "Task", step: int, samples: list[Record]) -> None:
    path = evaluations.samples_file(task.context.run, step, task.context.amendment)
    lines = "".join(json.dumps(sample, ensure_ascii=False, default=str) + "\n" for sample in samples)
    files.write_text(path, lines, mode=task.spec.data_mode)


def _score_set(task: "Task", rule: Evaluating, rows: Any) -> tuple[dict[str, float], list[Record]]:
    """The set's scores, and a sample for each answer."""
    needs_totals = not all(_compares_answers(name) for name in rule.metrics)
    needs_generations = any(_compares_answers(name) for name in rule.metrics) or rule.generation is not None
    totals = Totals(loss=0, right=0, count=0)
    if _classifies(task) or needs_totals:
        totals = _measure(task, rows)
    generations = []
    if needs_generations and not _classifies(task):
        generations = generation.generate(task, rows, rule.generation or {}, seed=0, batch_size=task.scoring_batch_size)
    if task.context.rank != 0:
        return {}, []

    if _classifies(task):
        answers = _classifiers_answers(rows, totals)
    else:
        answers = _generated_answers(rows, generations)
    scores: dict[str, float] = {}
    for name in rule.metrics:
        task.context.journal.pulse()
        if name in METRICS:
            scores[name] = _built_in_metric(task, name, totals, answers)
        else:
            scores |= _users_metric(name, answers)
    return scores, answers.samples()


def _classifies(task: "Task") -> bool:
    return task.spec.task == "classification"


def _compares_answers(metric: str) -> bool:
    """Whether the metric needs the model's answers, as all of the user's own do."""
    return metric not in METRICS or METRICS[metric].generates


def _measure(task: "Task", rows: Any) -> Totals:
    trainer = task.trainer
    examples = rows  # with images, the collator tokenizes
    if not task.with_images:
        examples, _ = task.cached_examples(rows, training=False)
    if len(examples) == 0:
        raise Failure("bad_data", "no evaluation row has a token to score within max_length; raise it")
    move_to_device = compat.get(trainer, "_prepare_inputs")

    def measure_batch(indices: range) -> Totals:
        task.context.journal.pulse()
        batch = move_to_device(trainer.data_collator([examples[index] for index in indices]))
        with trainer.accelerator.autocast():
            return task.measure(trainer.model_wrapped, dict(batch))

    return add_up(ranks.by_batch(len(examples), task.scoring_batch_size, measure_batch))


def _classifiers_answers(rows: Any, totals: Totals) -> _Answers:
    records = _records_without_images(rows)
    if len(records) != len(totals.predicted_labels):  # long rows were dropped, so none can be matched
        records = [{conformed.EXTRAS: "{}"} for _ in totals.predicted_labels]
    texts = [record.get("text") for record in records]
    return _Answers(records, texts, totals.predicted_labels, totals.true_labels, token_ids=[])


def _generated_answers(rows: Any, generations: list[Generation]) -> _Answers:
    records = []
    if generations:
        records = _records_without_images(rows)
    return _Answers(
        records=records,
        prompts=[conformed.prompt_of(record) for record in records],
        predictions=[generated.text for generated in generations],
        references=[conformed.reference_of(record) for record in records],
        token_ids=[generated.ids for generated in generations],
    )


def _records_without_images(rows: Any) -> list[Record]:
    if "images" in rows.column_names:
        rows = rows.remove_columns("images")
    return list(rows)


def _built_in_metric(task: "Task", name: str, totals: Totals, answers: _Answers) -> float:
    if name == "reward":
        rewards = weighing.totals(task.spec.rewards, answers.records, answers.predictions, answers.token_ids)
        return statistics.fmean(rewards)
    if not _compares_answers(name):
        return totals.metric(name)
    if None in answers.references:
        raise Failure("bad_data", f"{name} needs an answer to compare with, and a record has none")
    if _classifies(task):
        return text.macro_f1(answers.predictions, answers.references)
    return text.METRICS[name](answers.predictions, answers.references)


def _users_metric(name: str, answers: _Answers) -> dict[str, float]:
    offered = weighing.columns_of([record[conformed.EXTRAS] for record in answers.records])
    offered |= {"predictions": answers.predictions, "references": answers.references, "prompts": answers.prompts}
    result = weighing.call_with_accepted(references.load(name, "metrics"), offered)
    scores = result
    if not isinstance(result, dict):
        scores = {references.short_name(name): result}
    try:
        return {str(key): float(value) for key, value in scores.items()}
    except (TypeError, ValueError):
        raise Failure(
            "user_code", f"the metric {name} must return a number, or a mapping to numbers, not {str(result)[:80]}"
        ) from None
