"""Trains, or evaluates one checkpoint."""

import gc
import importlib
import os
import sys
import traceback
import warnings
from types import ModuleType
from typing import NoReturn

from jobctl.core.catalog import TASKS
from jobctl.core.errors import InputError
from jobctl.core.store import attempts, checkpoints
from jobctl.core.store.rank_variables import RankVariables
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext, this_rank
from jobctl.ranks.worker.evaluation import benchmarks, results

_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Progress bars show the watchdog that a long download or tokenization is alive. A log needs few of them.
    "TQDM_MININTERVAL": "30",
    "TQDM_DELAY": "5",
}


def main() -> NoReturn:
    context = this_rank()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    hub_token = context.spec.training.get("hub_token")
    if hub_token:
        os.environ["HF_TOKEN"] = hub_token
    try:
        _work(context)
    except Failure as failure:
        failure.report()
        _abandon()
    except InputError as error:
        Failure("bad_data", str(error).replace("\n", ";")).report()
        _abandon()
    except Exception:
        traceback.print_exc()
        if context.spec.mode == "debug" and sys.stdin.isatty():
            import pdb

            pdb.post_mortem()
        _abandon()
    sys.exit(0)


def _work(context: RankContext) -> None:
    spec = context.spec
    if context.eval_step is not None:
        _require_sound_checkpoint(context, context.eval_step)
    context.journal.tell("importing the libraries")
    has_data = spec.train_data or spec.eval_data
    if spec.program or not has_data:
        _run_only_benchmarks(context)
    elif spec.generating:
        _import_quickly("jobctl.ranks.worker.generate.job").generate(context)
    else:
        _run_task(context)


def _require_sound_checkpoint(context: RankContext, step: int) -> None:
    folder = checkpoints.path(context.run, step)
    saved = checkpoints.read(folder)
    if saved is None:
        raise Failure("bad_checkpoint", f"{folder} cannot be evaluated: it is gone")
    flaw = checkpoints.damage(folder, saved)
    if flaw:
        raise Failure("bad_checkpoint", f"{folder} cannot be evaluated: {flaw}")


def _run_only_benchmarks(context: RankContext) -> None:
    """The evaluation of a user's program, or of a run without data. Its Python may have no torch."""
    step = context.eval_step
    assert step is not None
    if context.rank == 0:
        context.journal.enter(attempts.EVALUATING)
        results.record(context, step, benchmarks.score(context, step))


def _run_task(context: RankContext) -> None:
    spec = context.spec
    step_to_merge = spec.merged_step or checkpoints.step_awaiting_merge(context.run, context.launch, spec.model)
    only_prepares = RankVariables.read().preparing
    trains = context.eval_step is None and not (step_to_merge or only_prepares)
    if trains and spec.model["unsloth"]:
        _import_unsloth()
    module_name, _, class_name = TASKS[spec.task].implementation.partition(":")
    task_class = getattr(_import_quickly(f"jobctl.ranks.worker.tasks.{module_name}"), class_name)
    # DeepSpeed sets these off many times a step, and no user can act on them.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    from jobctl.ranks.worker import job, merging, preparing  # they import torch

    if context.eval_step is not None:
        job.evaluate(task_class(context), context.eval_step)
    elif only_prepares:
        preparing.prepare(task_class(context))
    elif step_to_merge:
        merging.only_merge(task_class, context, step_to_merge)
    else:
        job.train(task_class(context))


def _import_unsloth() -> None:
    """Call before importing the libraries that it patches."""
    try:
        _import_quickly("unsloth")
    except NotImplementedError as error:
        raise Failure("cuda_mismatch", f"model.unsloth needs a GPU that it supports: {error}") from error


def _import_quickly(module: str) -> ModuleType:
    """Imports without the garbage collector, which would visit the libraries' millions of objects over and over."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # DeepSpeed and torch go on importing until the first step
        gc.enable()


def _abandon() -> NoReturn:
    """Exits at once. An orderly exit would wait for the other ranks, which wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
