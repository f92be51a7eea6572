"""The checkpoints in a script's own output_dir. The run keeps hard links to them, which take no room."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Any

from jobctl.core.store import checkpoints, files
from jobctl.core.store.run import Run
from jobctl.ranks.hook.joining import JoinedCall

_WEIGHTS = re.compile(r"(model|pytorch_model|adapter_model)\b.*|pytorch_model_fsdp.*|global_step\d+")
_OPTIMIZER = re.compile(r"optimizer.*|global_step\d+|rank\d+-of-\d+-optimizer\.pt")


def checkpoint_in(folder: str | Path, step: int) -> Path:
    return Path(folder, f"checkpoint-{step}")


def scripts_steps(folder: str) -> list[int]:
    """The steps of the script's checkpoints there. The folder may be the run's own, and hold jobctl's saves too."""
    steps = []
    for name in files.names_in(Path(folder)):
        numbered = re.fullmatch(r"checkpoint-(\d+)", name)
        if numbered is None:
            continue
        marker = checkpoints.read(Path(folder, name))
        if marker is None or marker.step in marker.in_output_dir:
            steps.append(int(numbered[1]))
    return sorted(steps)


def has_weights(checkpoint: Path) -> bool:
    """A subclass of the Trainer may write only some weights, under a name of its own."""
    names = files.names_in(checkpoint)
    return "trainer_state.json" in names and any(_WEIGHTS.fullmatch(name) for name in names)


def is_resumable(checkpoint: Path, world_size: int) -> bool:
    """A folder on one node's own disk lacks the other nodes' files."""
    names = files.names_in(checkpoint)
    generator_states = [name for name in names if name.startswith("rng_state")]
    has_optimizer = any(_OPTIMIZER.fullmatch(name) for name in names)
    return has_weights(checkpoint) and has_optimizer and len(generator_states) >= world_size


def can_link(checkpoint: Path, run: Run) -> bool:
    probe = files.aside(run.checkpoints_dir / "link")
    try:
        os.link(checkpoint / "trainer_state.json", probe)
    except OSError:
        return False
    probe.unlink()
    return True


def is_the_runs_own(folder: str, run: Run) -> bool:
    return os.path.realpath(folder) == os.path.realpath(run.checkpoints_dir)


def break_links(checkpoint: Path) -> None:
    """Call before the Trainer writes a checkpoint again. It writes in place, and would change the run's copy too."""
    for file in checkpoint.rglob("*"):
        if file.is_file() and not file.is_symlink() and file.stat().st_nlink > 1:
            file.unlink()


def remove_training_state(checkpoint: Path) -> None:
    for part in checkpoints.training_state_in(checkpoint):
        if part.is_dir():
            shutil.rmtree(part)
        else:
            part.unlink()


def restore(joined: JoinedCall, args: Any) -> None:
    """Puts back the checkpoints that output_dir had, where the script has emptied it or has named a new one."""
    context = joined.context
    assert joined.checkpoint is not None
    skipped: tuple[str, ...] = (checkpoints.MARKER,)
    if args.save_only_model:
        skipped += checkpoints.TRAINING_STATE
    if context.rank == 0:
        for step in joined.checkpoint.in_output_dir:
            kept = checkpoints.path(context.run, step)
            missing = checkpoint_in(args.output_dir, step - joined.call.step_offset)
            if kept.is_dir() and not missing.exists():
                missing.parent.mkdir(parents=True, exist_ok=True)
                checkpoints.link_tree(kept, missing, skipped)
                os.utime(missing)  # the Trainer rotates them by date
    context.agreement.barrier()
