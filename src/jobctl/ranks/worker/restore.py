"""Going on from a checkpoint, where the libraries alone would get it silently wrong."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from jobctl.core.store import checkpoints, files
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import adapters, heartbeats, ranks
from jobctl.ranks.worker.failure import Failure

_AT_THE_START = {"global_step": 0, "epoch": 0, "log_history": [], "total_flos": 0, "num_input_tokens_seen": 0}
_SETTINGS = ("lr", "weight_decay", "betas", "eps")


def changes_rank_count(context: RankContext) -> bool:
    """DeepSpeed's optimizer shards fit only the number of ranks that wrote them."""
    saved = context.resume_from and checkpoints.read(context.resume_from)
    stage = (context.spec.deepspeed or {}).get("zero_optimization", {}).get("stage", 0)
    return bool(saved and stage and saved.ranks != context.world_size)


def checkpoint_to_load(context: RankContext) -> Path | None:
    """The checkpoint itself, or a rearranged copy that the supervisor removes after this attempt."""
    source = context.resume_from
    inherited = source is not None and context.resumed_step == 0
    if source is None or not (inherited or changes_rank_count(context)):
        return source
    copy = checkpoints.partial_root(context.run) / "restored"

    def arrange() -> None:
        copy.parent.mkdir(exist_ok=True)
        if changes_rank_count(context):
            _convert_once(source, copy.parent / "converting")
        checkpoints.link_tree(source, copy, skipped=("rng_state",) if inherited else ())
        if inherited:  # another run's weights and optimizer, at the start of our own data and schedule
            state = copy / "trainer_state.json"
            files.write_json(state, files.read_json(state) | _AT_THE_START)
        if changes_rank_count(context):
            shutil.rmtree(_shards_in(copy))
            files.write_text(copy / "latest_universal", _converted_in(copy).name)

    with heartbeats.while_busy(context.journal.pulse) if context.rank == 0 else contextlib.nullcontext():
        ranks.on_first(arrange)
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
    """The result is kept in the checkpoint, since an attempt may fail before it has saved one of its own."""
    shards, converted = _shards_in(checkpoint), _converted_in(checkpoint)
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
    """The trainer's own loading refuses FSDP's checkpoints outside FSDP."""
    if (checkpoint / adapters.CONFIG).exists():
        adapters.load_weights(model, checkpoint)
    else:
        for shard in checkpoint.glob("model*.safetensors"):
            unknown = model.load_state_dict(load_file(shard), strict=False).unexpected_keys
            if unknown:
                raise Failure("config_mismatch", f"the script's model lacks the checkpoint's {unknown[0]}")


def optimizer_settings(optimizer: Any) -> list[dict[str, Any]]:
    """Also drops empty groups, as DeepSpeed would later, so that the groups can be matched after a load."""
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    return [{key: group[key] for key in _SETTINGS if key in group} for group in optimizer.param_groups]


def reassert_settings(trainer: Any, settings: list[dict[str, Any]] | None) -> None:
    """A loaded checkpoint overrules the learning rate, weight decay and logging that were asked for.

    `settings` are the optimizer's groups before the load, or None if DeepSpeed built the optimizer.
    """
    args, state = trainer.args, trainer.state
    state.compute_steps(args, state.max_steps)
    groups = trainer.optimizer.param_groups
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if not (hasattr(scheduler, "lr_lambdas") or hasattr(scheduler, "last_batch_iteration")):
        return  # the user's own, whose state only it can read
    if settings is None:
        adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        wanted = {"lr": args.learning_rate, "weight_decay": args.weight_decay} | adam
        settings = [{key: value for key, value in wanted.items() if key in group} for group in groups]
    for group, fresh in zip(groups, settings, strict=True):
        group.update(fresh, initial_lr=fresh["lr"])
    if hasattr(scheduler, "lr_lambdas"):
        if state.global_step == 0:
            scheduler.last_epoch = 0
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
        for group, shape in zip(groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * shape(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in groups]
    else:  # one of DeepSpeed's own, which takes its rates from the new config
        scheduler.step(scheduler.last_batch_iteration if state.global_step else 0)


def unshare_step_counts(trainer: Any) -> None:
    """ZeRO-3's universal load gives every group the same Adam step tensor, which then counts too fast."""
    for state in trainer.deepspeed.optimizer.optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()
