"""Going on from a checkpoint, where the libraries alone would get it silently wrong."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.optim.lr_scheduler import LambdaLR

from jobctl.core.store import checkpoints, files
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import adapters, compat, heartbeats, ranks

_AT_THE_START = {"global_step": 0, "epoch": 0, "log_history": [], "total_flos": 0, "num_input_tokens_seen": 0}
_SETTINGS = ("lr", "weight_decay", "betas", "eps")


def changes_rank_count(context: RankContext) -> bool:
    """Whether ZeRO goes on with another number of ranks. Its optimizer shards fit only the number that wrote them."""
    if context.resume_from is None or not context.spec.zero_stage:
        return False
    saved = checkpoints.read(context.resume_from)
    return saved is not None and saved.ranks != context.world_size


def checkpoint_with_model(context: RankContext) -> Path | None:
    """The folder that the model is built from. None for the original.

    A save for recovery alone has no model of its own. Any other will do then, since the trainer loads its weights.
    """
    if context.resume_from is None:
        return None
    saved = checkpoints.read(context.resume_from)
    if saved is None or saved.has_model:
        return context.resume_from
    other = checkpoints.latest_with_model(context.run)
    if other:
        return checkpoints.path(context.run, other.step)
    if context.spec.start_from:
        return Path(context.spec.start_from)
    return None


def checkpoint_to_load(context: RankContext) -> Path | None:
    """The checkpoint itself, or a rearranged copy that the supervisor removes after this attempt."""
    source = context.resume_from
    if source is None:
        return None
    is_of_another_run = context.resumed_step == 0
    needs_converting = changes_rank_count(context)
    if not is_of_another_run and not needs_converting:
        return source
    copy = checkpoints.partial_root(context.run) / "restored"

    def arrange() -> None:
        copy.parent.mkdir(exist_ok=True)
        if needs_converting:
            _convert_once(source, copy.parent / "converting")
        if is_of_another_run:  # its weights and optimizer, at the start of our own data and schedule
            checkpoints.link_tree(source, copy, skipped=("rng_state",))
            state = copy / "trainer_state.json"
            files.write_json(state, files.read_json(state) | _AT_THE_START)
        else:
            checkpoints.link_tree(source, copy)
        if needs_converting:
            shutil.rmtree(_shards_in(copy))
            files.write_text(copy / "latest_universal", _converted_in(copy).name)

    def arrange_with_heartbeats() -> None:
        with heartbeats.while_busy(context.journal.pulse):
            arrange()

    ranks.on_first(arrange_with_heartbeats)
    return copy


def discard_converted(context: RankContext) -> None:
    """Call once there is a newer checkpoint to go on from."""
    source = context.resume_from
    if source is None:
        return
    for name in files.names_in(source):  # which rotation may be removing just now
        if name.startswith("global_step") and name.endswith("_universal"):
            checkpoints.discard(source / name)


def _convert_once(checkpoint: Path, workspace: Path) -> None:
    """Converts ZeRO's shards to a universal checkpoint.

    The result is kept in the checkpoint, since an attempt may fail before it has saved one of its own.
    """
    shards = _shards_in(checkpoint)
    converted = _converted_in(checkpoint)
    if converted.exists():
        return
    print(f"converting {shards.name} for the new number of GPUs")
    checkpoints.link_tree(checkpoint, workspace)
    draft = workspace / converted.name
    folders = ["--input_folder", str(workspace / shards.name), "--output_folder", str(draft)]
    converter = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    subprocess.run([*converter, *folders], cwd=workspace, check=True)
    checkpoints.flush(draft)
    draft.rename(converted)
    shutil.rmtree(workspace)


def _shards_in(checkpoint: Path) -> Path:
    return checkpoint / (checkpoint / "latest").read_text().strip()


def _converted_in(checkpoint: Path) -> Path:
    return checkpoint / f"{_shards_in(checkpoint).name}_universal"


def load_weights(model: Any, checkpoint: Path) -> None:
    """Loads a checkpoint's weights or adapter. The trainer's own loading refuses FSDP's checkpoints outside FSDP."""
    if (checkpoint / adapters.CONFIG).exists():
        adapters.load_weights(model, checkpoint)
        return
    for shard in checkpoint.glob("model*.safetensors"):
        unknown = model.load_state_dict(load_file(shard), strict=False).unexpected_keys
        if unknown:
            raise Failure("config_mismatch", f"the script's model lacks the checkpoint's {unknown[0]}")


def optimizer_settings(optimizer: Any) -> list[dict[str, Any]]:
    """The settings of each group of parameters.

    It first drops empty groups, as DeepSpeed would later, so that the groups can be matched after a load.
    """
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    settings = []
    for group in optimizer.param_groups:
        settings.append({key: group[key] for key in _SETTINGS if key in group})
    return settings


def reassert_settings(trainer: Any, settings: list[dict[str, Any]] | None) -> None:
    """Puts back the learning rate, weight decay and logging that were asked for, which a loaded checkpoint overrules.

    `settings` are the optimizer's groups before the load, or None if DeepSpeed built the optimizer.
    """
    state = trainer.state
    state.compute_steps(trainer.args, state.max_steps)
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)  # inside accelerate's wrapper
    is_lambda_schedule = isinstance(scheduler, LambdaLR) or hasattr(scheduler, "lr_lambdas")
    is_deepspeeds_schedule = hasattr(scheduler, "last_batch_iteration")
    if not is_lambda_schedule and not is_deepspeeds_schedule:
        return  # the user's own, whose state only it can read

    groups = trainer.optimizer.param_groups
    if settings is None:
        settings = [_settings_from_arguments(trainer.args, group) for group in groups]
    for group, asked in zip(groups, settings, strict=True):
        group.update(asked, initial_lr=asked["lr"])
    if is_lambda_schedule:
        _rebase_lambda_schedule(scheduler, groups, is_at_start=state.global_step == 0)
    elif state.global_step == 0:  # DeepSpeed's takes its rates from the new config as it steps
        scheduler.step(0)
    else:
        scheduler.step(scheduler.last_batch_iteration)


def _settings_from_arguments(args: Any, group: dict[str, Any]) -> dict[str, Any]:
    asked = {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
    }
    return {key: value for key, value in asked.items() if key in group}


def _rebase_lambda_schedule(scheduler: Any, groups: list[dict[str, Any]], *, is_at_start: bool) -> None:
    """Makes the schedule a multiple of the groups' new initial rates."""
    if is_at_start:
        compat.replace(scheduler, "last_epoch", 0)
    compat.replace(scheduler, "base_lrs", [group["initial_lr"] for group in groups])
    for group, factor_at in zip(groups, compat.get(scheduler, "lr_lambdas"), strict=True):
        group["lr"] = group["initial_lr"] * factor_at(scheduler.last_epoch)
    compat.replace(scheduler, "_last_lr", [group["lr"] for group in groups])


def unshare_step_counts(trainer: Any) -> None:
    """ZeRO-3's universal load gives every group the same Adam step tensor, which then counts too fast."""
    for state in trainer.deepspeed.optimizer.optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()
