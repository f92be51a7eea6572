"""Scores from outside jobctl: lm-evaluation-harness, and commands that print JSON. Both run on one rank."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobctl.core.project.paths import Paths
from jobctl.core.store import checkpoints, files
from jobctl.core.store.files import Json
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker.failure import Failure

# A command may start ranks of its own.
_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "JOBCTL_NODE_DIR",
)


def score(context: RankContext, step: int, model: Any = None, tokenizer: Any = None) -> dict[str, float]:
    """Without a `model`, lm-eval opens the checkpoint itself."""
    rule, folder = context.spec.evaluating, checkpoints.openable(checkpoints.path(context.run, step))
    assert rule is not None
    metrics = _lm_eval(context, step, rule.lm_eval, model or str(folder), tokenizer) if rule.lm_eval else {}
    for name, command in rule.commands.items():
        printed = _run(context, name, command, rule.folder, folder, step)
        if not (found := dict(_numbers(name, _last_json(printed)))):
            raise Failure(
                "user_code", f"the command {name} printed no JSON with a number in it; end it with one object"
            )
        metrics |= found
    return metrics


def _lm_eval(context: RankContext, step: int, settings: Json, model: Any, tokenizer: Any) -> dict[str, float]:
    import lm_eval
    import torch
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    options = dict(settings)
    own = options.pop("include_path", None)
    manager = TaskManager(include_path=own, include_defaults=False) if own else None
    if manager is None or not set(options["tasks"]) <= set(manager.all_tasks):
        manager = TaskManager(include_path=own)  # indexing its own takes 17 seconds
    device = (
        {"device": "cuda" if torch.cuda.is_available() else "cpu"}
        if isinstance(model, str)
        else {"tokenizer": tokenizer}
    )
    harness = HFLM(model, batch_size=options.pop("batch_size", 8), **device)
    harness.model.register_forward_hook(lambda *_: context.journal.pulse())
    if limit := context.spec.evaluating and context.spec.evaluating.max_samples:
        options.setdefault("limit", limit)
    found = lm_eval.simple_evaluate(harness, task_manager=manager, **({"log_samples": False} | options))
    files.write_text(context.run.evaluation_dir(step) / "lm-eval.json", json.dumps(found, indent=1, default=str))
    return {
        f"{task}/{key.removesuffix(',none')}": float(value)
        for task, results in found["results"].items()
        for key, value in results.items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    }


def _run(context: RankContext, name: str, command: str, live: str, checkpoint: Path, step: int) -> str:
    project = Paths(context.run, context.spec)
    command, folder = project.in_text(command), project.folder(live)
    command = re.sub(r"""(["']?)\{checkpoint\}\1""", '"$JOBCTL_CHECKPOINT"', command).replace("{step}", str(step))
    env = {key: value for key, value in os.environ.items() if key not in _RANK_VARIABLES} | {
        "JOBCTL_CHECKPOINT": str(checkpoint)
    }
    lines, pipe = [], subprocess.PIPE
    with subprocess.Popen(
        ["bash", "-c", command],
        cwd=folder,
        env=env,
        stdout=pipe,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="")
            context.journal.pulse()
            lines.append(line)
    if process.returncode:
        raise Failure("user_code", f"the command {name} exited with code {process.returncode}")
    return "".join(lines)


def _last_json(printed: str) -> Any:
    """Whatever else was printed before and after it."""
    found, end = None, 0
    for start in re.finditer(r"^\{", printed, re.M):
        if start.start() >= end:
            try:
                found, end = json.JSONDecoder().raw_decode(printed, start.start())
            except ValueError:
                continue
    return found


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers(f"{name}/{key}", item)
    elif type(value) in (int, float):
        yield name, float(value)
