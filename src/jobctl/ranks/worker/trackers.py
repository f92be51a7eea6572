"""TensorBoard and Weights & Biases: one curve for a run, however often it restarts."""

import os
import re
from pathlib import Path
from typing import Any

from jobctl.ranks.session.participant import Participant


def continue_curves(participant: Participant, trainer: Any) -> None:
    """Call before training begins."""
    wandb = {
        "RUN_ID": participant.run.id,
        "RESUME": "allow",
        "DIR": participant.run.dir,
        "NAME": participant.spec.training.get("run_name") or participant.spec.name,
    }
    for name, value in wandb.items():
        os.environ.setdefault(f"WANDB_{name}", str(value))
    for callback in trainer.callback_handler.callbacks if participant.rank == 0 else ():
        if type(callback).__name__ == "TensorBoardCallback" and callback.tb_writer is None:
            # What an earlier attempt logged past its last checkpoint is done again, and would be drawn twice.
            callback.tb_writer = callback._SummaryWriter(
                str(_tensorboard_dir(participant)), purge_step=participant.resumed_step + 1
            )


def log_evaluation(participant: Participant, step: int, metrics: dict[str, float]) -> None:
    """In a folder of its own, since TensorBoard follows only the newest file of each."""
    if _tensorboard_dir(participant).is_dir():
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:  # evaluation may have another Python
            return
        with SummaryWriter(str(_tensorboard_dir(participant) / "eval")) as writer:
            for name, value in metrics.items():
                writer.add_scalar(f"eval/{name}", value, step)


def _tensorboard_dir(participant: Participant) -> Path:
    name = re.sub(r"[/\0]|^\.", "_", participant.spec.name)[:60]
    shared = os.environ.get("TENSORBOARD_LOGGING_DIR")
    return (
        Path(shared, f"{name}-{participant.run.id}").expanduser()
        if shared
        else participant.run.dir / "tensorboard" / name
    )
