"""Loss and perplexity, the same in an evaluation job and inside training."""

import math
import time
from typing import Any

import torch

from jobctl.runs import attempts, evaluations
from jobctl.session.participant import Participant

_IGNORED = -100


def evaluate(participant: Participant, trainer: Any, model: Any, step: int) -> None:
    """Scores the trainer's evaluation sets and records the result. Call on every rank."""
    assert participant.spec.evaluating is not None
    participant.journal.enter(attempts.EVALUATING)
    metrics: dict[str, float] = {}
    was_training = model.training
    model.eval()
    # Training must draw the same random numbers whether or not it was evaluated.
    gpus = [trainer.args.device] if trainer.args.device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(devices=gpus):
        for name, dataset in trainer.eval_dataset.items():
            loss = _loss_per_token(participant, trainer, model, dataset)
            scores = {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
            metrics |= {f"{name}/{key}".lstrip("/"): scores[key] for key in participant.spec.evaluating.metrics}
    model.train(was_training)
    if participant.rank == 0:
        print(f"evaluation of step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        evaluations.write_result(participant.run, step, metrics, participant.job_id, time.time())


def _loss_per_token(participant: Participant, trainer: Any, model: Any, dataset: Any) -> float:
    """Weighted by tokens. Trainer's eval_loss averages batches, and so changes with their size and the ranks."""
    size, ranks = trainer.args.per_device_eval_batch_size, participant.world_size
    totals = torch.zeros(2, dtype=torch.float64, device=trainer.args.device)
    for start in range(participant.rank * size, math.ceil(len(dataset) / (size * ranks)) * size * ranks, size * ranks):
        rows = range(start, min(start + size, len(dataset)))
        # Under ZeRO-3 every rank must run every forward pass, so one without rows runs a spare.
        batch = trainer._prepare_inputs(trainer.data_collator([dataset[row] for row in rows or [0]]))
        labels = batch.pop("labels")[:, 1:]
        with trainer.accelerator.autocast():
            logits = model(**batch, use_cache=False).logits[:, :-1]
        if rows:
            for row_logits, row_labels in zip(logits, labels, strict=True):  # by row, to bound the fp32 copy
                totals[0] += torch.nn.functional.cross_entropy(row_logits.float(), row_labels, reduction="sum")
            totals[1] += (labels != _IGNORED).sum()
        participant.journal.pulse()
    torch.distributed.all_reduce(totals)
    return float(totals[0] / totals[1])
