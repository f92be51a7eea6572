"""Scores from outside jobctl: lm-evaluation-harness, and commands that print JSON. Both run on one rank."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobctl.core.debug_log import passing_over
from jobctl.core.project.paths import Paths
from jobctl.core.store import checkpoints, files, rank_variables
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext

# A command may start ranks of its own.
_ONLY_FOR_RANKS = (*rank_variables.TORCH_PLACE, "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", rank_variables.NODE_DIR)


def score(context: RankContext, step: int, model: Any = None, tokenizer: Any = None) -> dict[str, float]:
    """The scores of the run's benchmarks. Without a `model`, lm-eval opens the checkpoint itself."""
    rule = context.spec.evaluating
    assert rule is not None
    checkpoint = checkpoints.openable(checkpoints.path(context.run, step))
    metrics = {}
    if rule.lm_eval:
        metrics = _run_lm_eval(context, step, rule.lm_eval, model or str(checkpoint), tokenizer)
    for name, command in rule.commands.items():
        output = _run_command(context, name, command, rule.folder, checkpoint, step)
        scores = dict(_named_numbers(name, _last_json(output)))
        if not scores:
            raise Failure(
                "user_code", f"the command {name} printed no JSON with a number in it; end it with one object"
            )
        metrics |= scores
    return metrics


def _run_lm_eval(context: RankContext, step: int, settings: Json, model: Any, tokenizer: Any) -> dict[str, float]:
    # A script's Python may have none of these, and only run commands.
    import lm_eval
    import torch
    from lm_eval.models.huggingface import HFLM

    options = dict(settings)
    manager = _task_manager(options["tasks"], options.pop("include_path", None))
    batch_size = options.pop("batch_size", 8)
    if isinstance(model, str):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        harness = HFLM(model, batch_size=batch_size, device=device)
    else:
        harness = HFLM(model, batch_size=batch_size, tokenizer=tokenizer)
    harness.model.register_forward_hook(lambda *_: context.journal.pulse())

    rule = context.spec.evaluating
    if rule and rule.max_samples:
        options.setdefault("limit", rule.max_samples)
    options.setdefault("log_samples", False)
    report = lm_eval.simple_evaluate(harness, task_manager=manager, **options)
    files.write_text(context.run.lm_eval_report(step), json.dumps(report, indent=1, default=str))
    return _scores_in_report(report)


def _task_manager(tasks: list[str], include_path: str | None) -> Any:
    """lm-eval's index of tasks. It leaves out the built-in ones where it can, since they take 17 seconds."""
    from lm_eval.tasks import TaskManager

    if include_path:
        manager = TaskManager(include_path=include_path, include_defaults=False)
        if set(tasks) <= set(manager.all_tasks):
            return manager
    return TaskManager(include_path=include_path)


def _scores_in_report(report: Json) -> dict[str, float]:
    scores = {}
    for task, results in report["results"].items():
        for key, value in results.items():
            is_score = "," in key and "_stderr," not in key  # a score's key is "METRIC,FILTER"
            if is_score and isinstance(value, (int, float)):
                scores[f"{task}/{key.removesuffix(',none')}"] = float(value)
    return scores


def _run_command(context: RankContext, name: str, command: str, folder: str, checkpoint: Path, step: int) -> str:
    """The command's output. It runs in the job's copy of `folder`."""
    project = Paths(context.run, context.spec)
    command = project.in_text(command)
    # The path goes through a variable, in place of the user's quotes if there are any, so that any path is safe.
    command = re.sub(r"""(["']?)\{checkpoint\}\1""", '"$JOBCTL_CHECKPOINT"', command)
    command = command.replace("{step}", str(step))
    env = {key: value for key, value in os.environ.items() if key not in _ONLY_FOR_RANKS}
    env["JOBCTL_CHECKPOINT"] = str(checkpoint)
    lines = []
    with subprocess.Popen(
        ["bash", "-c", command],
        cwd=project.folder(folder),
        env=env,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            print(line, end="")
            context.journal.pulse()
            lines.append(line)
    if process.returncode != 0:
        raise Failure("user_code", f"the command {name} exited with code {process.returncode}")
    return "".join(lines)


def _last_json(output: str) -> Any:
    """The last JSON object that starts a line, whatever was printed before and after it. None if there is none."""
    last_object = None
    last_end = 0
    for opening in re.finditer(r"^\{", output, re.M):
        if opening.start() < last_end:  # inside the object before
            continue
        with passing_over(ValueError):
            last_object, last_end = json.JSONDecoder().raw_decode(output, opening.start())
    return last_object


def _named_numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _named_numbers(f"{name}/{key}", item)
    elif type(value) in (int, float):
        yield name, float(value)
