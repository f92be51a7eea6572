"""A built-in task's two kinds of job: training, and evaluating one checkpoint."""

import transformers
from transformers.trainer_callback import PrinterCallback

from jobctl.core.examples import samples
from jobctl.core.store import attempts, checkpoints
from jobctl.ranks.worker import devices, health, ranks, restore
from jobctl.ranks.worker.callback import JobctlCallback
from jobctl.ranks.worker.evaluation import benchmarks, results, scoring
from jobctl.ranks.worker.smoke import SmokeCallback
from jobctl.ranks.worker.tasks.base import Task


def train(task: Task) -> None:
    context = task.context
    task.build()
    transformers.logging.disable_progress_bar()
    if context.rank == 0 and context.resumed_step == 0:
        count = min(task.spec.data.get("show_samples", samples.SHOWN), len(task.examples))
        samples.print_to_log([task.describe(task.examples[index]) for index in range(count)])
    context.journal.warn("rows", health.rows_warning(task.counts, task.drops_long_rows))
    task.trainer.remove_callback(PrinterCallback)
    if task.spec.mode == "smoke" and task.checkpoint is None:
        SmokeCallback(context, task.trainer, task.loading)
    JobctlCallback(context, task.trainer, task)
    checkpoint = restore.checkpoint_to_load(context)
    task.trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    devices.tear_down()


def evaluate(task: Task, step: int) -> None:
    context = task.context
    task.build()
    context.journal.enter(attempts.EVALUATING)
    is_placed = task.settings["quantization"] or task.placement
    model = task.trainer.model if is_placed else task.trainer.model.to(task.args.device)
    metrics = scoring.score(task, step)

    def finish() -> None:
        _merge_for_commands(task, step)
        found = metrics | benchmarks.score(context, step, model.eval(), task.tokenizer)
        results.record(context, step, found, task.merge if task.settings["merge_lora"] else None)

    ranks.on_first(finish)
    devices.tear_down()


def _merge_for_commands(task: Task, step: int) -> None:
    """They are given the last step as a whole model, and this job may have started while training still merges it."""
    context, rule = task.context, task.spec.evaluating
    unmerged_step = checkpoints.step_awaiting_merge(context.run, context.launch, task.settings)
    if rule and rule.commands and step == unmerged_step:
        task.merge(checkpoints.path(context.run, step))
