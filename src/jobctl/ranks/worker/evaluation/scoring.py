"""The metrics of a run's evaluation sets, the same in an evaluation job and inside training."""

import json
import math
import statistics
from typing import TYPE_CHECKING, Any

from jobctl.core.catalog import METRICS, references
from jobctl.core.data import Record, conformed
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Evaluating
from jobctl.ranks.scores import text, weighing
from jobctl.ranks.worker import ranks
from jobctl.ranks.worker.evaluation import generation
from jobctl.ranks.worker.failure import Failure

if TYPE_CHECKING:
    from jobctl.ranks.worker.tasks.base import Task

_LARGEST_EXPONENT = 700


def score(task: "Task", step: int) -> dict[str, float]:
    """Call on every rank. Only rank 0 gets the scores."""
    rule, metrics, kept = task.spec.evaluating, dict[str, float](), list[Record]()
    assert rule is not None
    with generation.evaluation_mode(task.trainer):
        for name, rows in task.sets.items():
            scores, samples = _score_set(task, rule, rows)
            metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in scores.items()}
            kept += [({"set": name} if name else {}) | sample for sample in samples[: rule.samples]]
    if kept and task.context.rank == 0:
        suffix = f"-{task.context.amendment}" if task.context.amendment else ""
        lines = "".join(json.dumps(each, ensure_ascii=False, default=str) + "\n" for each in kept)
        files.write_text(
            task.context.run.evaluation_dir(step) / f"samples{suffix}.jsonl", lines, mode=task.spec.data_mode
        )
    return metrics


def _score_set(task: "Task", rule: Evaluating, rows: Any) -> tuple[dict[str, float], list[Record]]:
    classifies = task.spec.task == "classification"
    by_text = [name for name in rule.metrics if name not in METRICS or METRICS[name].generates]
    totals = _measure(task, rows) if classifies or len(by_text) < len(rule.metrics) else {}
    made: list[generation.Generation] = []
    if not classifies and (by_text or rule.generation is not None):
        made = generation.generate(task, rows, rule.generation or {}, seed=0, batch_size=task.scoring_batch_size)
    if task.context.rank != 0:
        return {}, []
    records = (
        list(rows.remove_columns("images") if "images" in rows.column_names else rows) if made or classifies else []
    )
    predictions = totals["predictions"] if classifies else [each.text for each in made]
    wanted = totals["references"] if classifies else [conformed.reference_of(record) for record in records]
    if len(records) != len(predictions):  # long rows were dropped
        records = [{conformed.EXTRAS: "{}"}] * len(predictions)
    prompts = [record.get("text") if classifies else conformed.prompt_of(record) for record in records]
    scores: dict[str, float] = {}
    for name in rule.metrics:
        task.context.journal.pulse()
        if name not in METRICS:
            given = {"predictions": predictions, "references": wanted, "prompts": prompts}
            scores |= _own_metric(name, weighing.columns_of([record[conformed.EXTRAS] for record in records]) | given)
        elif name == "reward":
            scores[name] = statistics.fmean(
                weighing.totals(task.spec.rewards, records, predictions, [each.ids for each in made])
            )
        elif name not in by_text:
            scores[name] = _from_totals(name, totals)
        elif None in wanted:
            raise Failure("bad_data", f"{name} needs an answer to compare with, and a record has none")
        else:
            scores[name] = (text.macro_f1 if classifies else text.METRICS[name])(predictions, wanted)
    columns = zip(prompts, predictions, wanted, strict=True)
    return scores, [
        {"prompt": prompt, "prediction": found, "reference": reference} for prompt, found, reference in columns
    ]


def _measure(task: "Task", rows: Any) -> Json:
    trainer, (examples, _) = task.trainer, (rows, {}) if task.with_images else task.tokens(rows, training=False)
    if not len(examples):
        raise Failure("bad_data", "no evaluation row has a token to score within max_length; raise it")

    def work(part: range) -> Json:
        task.context.journal.pulse()
        batch = trainer._prepare_inputs(trainer.data_collator([examples[index] for index in part]))
        with trainer.accelerator.autocast():
            return task.measure(trainer.model_wrapped, dict(batch))

    parts = ranks.by_batch(len(examples), task.scoring_batch_size, work)
    return {
        key: [item for part in parts for item in part[key]]
        if isinstance(first, list)
        else sum(part[key] for part in parts)
        for key, first in parts[0].items()
    }


def _from_totals(name: str, totals: Json) -> float:
    if not totals["count"]:
        return math.nan
    loss: float = totals["loss"] / totals["count"]
    if name == "perplexity":
        return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
    return loss if name == "loss" else totals["right"] / totals["count"]


def _own_metric(name: str, offered: Json) -> dict[str, float]:
    found = weighing.call_with_accepted(references.load(name, "metrics"), offered)
    scores = found if isinstance(found, dict) else {references.short_name(name): found}
    try:
        return {str(key): float(value) for key, value in scores.items()}
    except (TypeError, ValueError):
        raise Failure(
            "user_code", f"the metric {name} must return a number, or a mapping to numbers, not {str(found)[:80]}"
        ) from None
