"""model/: a checkpoint's weights, configuration and tokenizer, unless the user's program has written it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from jobctl.core.store import checkpoints, files
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.run import Run

SOURCE = ".jobctl-source.json"


@dataclass(frozen=True)
class Source:
    """The checkpoint that model/ was made from."""

    step: int
    saved_at: float
    merged: bool


@dataclass(frozen=True)
class ScriptsChoice:
    """An attached script has set load_best_model_at_end."""

    step: int | None  # None where jobctl's own evaluations decide


def read_source(run: Run) -> Source | None:
    return files.read_as(Source, run.model_dir / SOURCE)


def is_programs_own(run: Run) -> bool:
    """Whether a script has filled model/ itself."""
    return bool(files.names_in(run.model_dir)) and read_source(run) is None


def fill(run: Run, checkpoint: Checkpoint) -> None:
    """Makes model/ from a checkpoint, unless it holds that checkpoint already."""
    folder = checkpoints.path(run, checkpoint.step)
    source = Source(checkpoint.step, checkpoint.saved_at, checkpoints.is_merged(folder))
    if read_source(run) == source:
        return
    draft = files.aside(run.model_dir)
    try:
        checkpoints.link_weights(folder, draft)
        if source.merged:
            checkpoints.link_tree(folder, draft / "adapter", (*checkpoints.NOT_THE_MODEL, checkpoints.MERGED))
        files.write_json(draft / SOURCE, source)
        checkpoints.replace_folder(draft, run.model_dir)
    except OSError:
        if read_source(run) != source:  # else another process was quicker
            raise
    finally:
        checkpoints.discard(draft)


def write_scripts_choice(run: Run, launch: int, choice: ScriptsChoice) -> None:
    files.write_json(_choice_path(run, launch), choice)


def read_scripts_choice(run: Run, launch: int) -> ScriptsChoice | None:
    return files.read_as(ScriptsChoice, _choice_path(run, launch))


def _choice_path(run: Run, launch: int) -> Path:
    return run.launch_dir(launch) / "best-is-model.json"
