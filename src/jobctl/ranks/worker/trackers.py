"""TensorBoard and Weights & Biases: one curve for a run, however often it restarts."""

import os
import re
from pathlib import Path
from typing import Any

from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import compat


def continue_curves(context: RankContext, trainer: Any) -> None:
    """Call before training begins."""
    os.environ.setdefault("WANDB_RUN_ID", context.run.id)
    os.environ.setdefault("WANDB_RESUME", "allow")
    os.environ.setdefault("WANDB_DIR", str(context.run.dir))
    os.environ.setdefault("WANDB_NAME", str(context.spec.training.get("run_name") or context.spec.name))
    if context.rank == 0:
        _continue_tensorboard(context, trainer)


def _continue_tensorboard(context: RankContext, trainer: Any) -> None:
    from transformers import integrations  # which a script's evaluation may lack

    tensorboard_class = compat.get(integrations, "TensorBoardCallback")
    for callback in trainer.callback_handler.callbacks:
        if type(callback) is tensorboard_class and compat.get(callback, "tb_writer") is None:
            writer_class = compat.get(callback, "_SummaryWriter")
            # What an earlier attempt logged past its last checkpoint is done again, and would be drawn twice.
            writer = writer_class(str(_tensorboard_dir(context)), purge_step=context.resumed_step + 1)
            compat.replace(callback, "tb_writer", writer)


def log_evaluation(context: RankContext, step: int, metrics: dict[str, float]) -> None:
    """Writes the scores to a folder of their own, since TensorBoard follows only the newest file of each."""
    folder = _tensorboard_dir(context)
    if not folder.is_dir():
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:  # evaluation may have another Python
        return
    with SummaryWriter(str(folder / "eval")) as writer:
        for name, value in metrics.items():
            writer.add_scalar(f"eval/{name}", value, step)


def _tensorboard_dir(context: RankContext) -> Path:
    name = re.sub(r"[/\0]|^\.", "_", context.spec.name)[:60]
    shared = os.environ.get("TENSORBOARD_LOGGING_DIR")
    if shared:
        return Path(shared, f"{name}-{context.run.id}").expanduser()
    return context.run.tensorboard_dir / name
