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
        SmokeCallback(context, task.trainer, task.loader.loading_report)
    JobctlCallback(context, task.trainer, task)
    context.journal.tell("restoring the checkpoint" if context.resume_from else "setting up the optimizer")
    checkpoint = restore.checkpoint_to_load(context)
    task.trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    devices.tear_down()


def evaluate(task: Task, step: int) -> None:
    context = task.context
    task.build()
    context.journal.enter(attempts.EVALUATING)
    is_placed = task.settings["quantization"] or task.placement
    model = task.trainer.model
    if not is_placed:
        model = model.to(task.args.device)
    metrics = scoring.score(task, step)

    def add_benchmarks_and_record() -> None:
        _merge_for_commands(task, step)
        benchmark_scores = benchmarks.score(context, step, model.eval(), task.tokenizer)
        results.record(context, step, metrics | benchmark_scores, task.merge_if_asked_for)

    ranks.on_first(add_benchmarks_and_record)
    devices.tear_down()


def _merge_for_commands(task: Task, step: int) -> None:
    """Commands get the last step as a whole model, and this job may have started while training still merges it."""
    context = task.context
    rule = task.spec.evaluating
    unmerged_step = checkpoints.step_awaiting_merge(context.run, context.launch, task.settings)
    if rule and rule.commands and step == unmerged_step:
        task.loader.merge(checkpoints.path(context.run, step))
