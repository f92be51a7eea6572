"""TensorBoard and Weights & Biases: one curve for a run, however often it restarts."""

import os
import re
from pathlib import Path
from typing import Any

from jobctl.ranks.session.context import RankContext


def continue_curves(context: RankContext, trainer: Any) -> None:
    """Call before training begins."""
    wandb = {
        "RUN_ID": context.run.id,
        "RESUME": "allow",
        "DIR": context.run.dir,
        "NAME": context.spec.training.get("run_name") or context.spec.name,
    }
    for name, value in wandb.items():
        os.environ.setdefault(f"WANDB_{name}", str(value))
    for callback in trainer.callback_handler.callbacks if context.rank == 0 else ():
        if type(callback).__name__ == "TensorBoardCallback" and callback.tb_writer is None:
            # What an earlier attempt logged past its last checkpoint is done again, and would be drawn twice.
            callback.tb_writer = callback._SummaryWriter(
                str(_tensorboard_dir(context)), purge_step=context.resumed_step + 1
            )


def log_evaluation(context: RankContext, step: int, metrics: dict[str, float]) -> None:
    """In a folder of its own, since TensorBoard follows only the newest file of each."""
    if _tensorboard_dir(context).is_dir():
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:  # evaluation may have another Python
            return
        with SummaryWriter(str(_tensorboard_dir(context) / "eval")) as writer:
            for name, value in metrics.items():
                writer.add_scalar(f"eval/{name}", value, step)


def _tensorboard_dir(context: RankContext) -> Path:
    name = re.sub(r"[/\0]|^\.", "_", context.spec.name)[:60]
    shared = os.environ.get("TENSORBOARD_LOGGING_DIR")
    return Path(shared, f"{name}-{context.run.id}").expanduser() if shared else context.run.dir / "tensorboard" / name
