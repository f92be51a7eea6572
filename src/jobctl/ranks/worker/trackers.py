"""TensorBoard, Weights & Biases and MLflow: one curve for a run, however often it restarts."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from jobctl.core.store import files, turns
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import compat

_TRAINERS_PROJECT = "huggingface"
_WANDB_STEP = "train/global_step"  # the axis of the trainer's own charts
_WANDB_PATIENCE_S = 30  # the GPUs are idle meanwhile


def continue_curves(context: RankContext, trainer: Any) -> None:
    """Call before training begins."""
    os.environ.setdefault("WANDB_RUN_ID", context.run.id)
    os.environ.setdefault("WANDB_RESUME", "allow")
    os.environ.setdefault("WANDB_DIR", str(context.run.dir))
    os.environ.setdefault("WANDB_NAME", str(context.spec.training.get("run_name") or context.spec.name))
    if context.rank == 0:
        _continue_tensorboard(context, trainer)
        if "mlflow" in trainer.args.report_to:
            _continue_mlflow(context)


def note_begun(context: RankContext, trainer: Any) -> None:
    """Call on rank 0, once the trackers have begun."""
    if "mlflow" not in trainer.args.report_to:
        return
    import mlflow

    active = mlflow.active_run()
    if active:
        files.write_json(context.run.mlflow_file, {"server": _mlflow_server(), "run_id": active.info.run_id})


def _continue_mlflow(context: RankContext) -> None:
    if context.spec.program is None and not os.environ.get("MLFLOW_TRACKING_URI"):
        # Its default is the working folder, which goes with the job.
        os.environ["MLFLOW_TRACKING_URI"] = context.run.mlflow_dir.as_uri()
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    earlier = files.read_mapping(context.run.mlflow_file)
    if earlier.get("server") == _mlflow_server():
        os.environ.setdefault("MLFLOW_RUN_ID", earlier["run_id"])
        os.environ.setdefault("MLFLOW_MAX_LOG_PARAMS", "0")  # it refuses new values, such as the checkpoint's path


def _mlflow_server() -> str:
    """A hash, since the address may hold a password."""
    return hashlib.sha256(os.environ.get("MLFLOW_TRACKING_URI", "").encode()).hexdigest()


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
    _to_tensorboard(context, step, metrics)
    if "wandb" not in str(context.spec.training.get("report_to")) and not context.run.wandb_dir.is_dir():
        return
    try:
        _to_wandb(context, step, metrics)
    except Exception as error:  # the scores are recorded, and no tracker is worth a failed evaluation
        print(f"jobctl: warning: the scores did not reach Weights & Biases: {error}")


def _to_wandb(context: RankContext, step: int, metrics: dict[str, float]) -> None:
    """To a run beside training's, which may be under way in another job, and cannot be written from two."""
    import wandb

    name = os.environ.get("WANDB_NAME") or context.spec.training.get("run_name") or context.spec.name
    project = os.environ.get("WANDB_PROJECT") or context.spec.training.get("project") or _TRAINERS_PROJECT
    with turns.at_tracker(context.run):
        scores = wandb.init(
            id=f"{os.environ.get('WANDB_RUN_ID', context.run.id)}-eval",
            name=f"{name}/eval",
            project=project,
            dir=os.environ.get("WANDB_DIR", context.run.dir),
            job_type="eval",
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, init_timeout=_WANDB_PATIENCE_S),
        )
        scores.define_metric("eval/*", step_metric=_WANDB_STEP)
        scores.log({f"eval/{metric}": value for metric, value in metrics.items()} | {_WANDB_STEP: step})
        scores.finish()


def _to_tensorboard(context: RankContext, step: int, metrics: dict[str, float]) -> None:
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
