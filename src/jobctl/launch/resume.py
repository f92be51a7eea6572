"""A new launch of an existing run. Every override takes effect or is refused."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from jobctl.errors import InputError, Problem, refuse
from jobctl.experiment.inputs import Inputs
from jobctl.experiment.load import Loaded, load
from jobctl.jobspec import deepspeed
from jobctl.launch import code, inherit, record, start
from jobctl.launch.prepare import Prepared, prepare
from jobctl.reconcile import dispatch
from jobctl.runs import checkpoints, files
from jobctl.runs.checkpoints import Checkpoint
from jobctl.runs.jobs import Submission
from jobctl.runs.run import Run
from jobctl.scheduler.submitting import Refused
from jobctl.state.view import View

_NEW_RUN = "submit a new run; start_from gives it these weights and optimizer"
_FIXED_FOR_GOOD = ("name", "task", "start_from", "cluster")
# These decide what the saved weights, optimizer and position in the data mean.
_FIXED_ONCE_SAVED = (
    "model.name",
    "model.revision",
    "model.dtype",
    "model.tokenizer_path",
    "data.train",
    "training.global_batch_size",
    "training.seed",
    "training.data_seed",
    "training.optim",
    "training.optim_args",
    "training.bf16",
    "training.fp16",
    "training.packing",
    "training.packing_strategy",
    "training.shuffle_dataset",
    "training.train_sampling_strategy",
    "training.dataloader_drop_last",
)


def prepare_resume(
    view: View,
    overrides: Sequence[str],
    *,
    from_step: int | None,
    new_code: bool,
    check: bool,
    cluster: str | None,
) -> tuple[Prepared, Checkpoint | None]:
    run, earlier = view.facts.run, view.facts.spec
    folder = run.launch_dir(view.facts.launch)
    before = record.read_launch(folder)
    checkpoint = _starting_point(view, from_step)
    inputs = Inputs(
        list(earlier.train_data),
        dict(earlier.eval_data),
        earlier.deepspeed and (earlier.deepspeed if earlier.program else deepspeed.released(earlier.deepspeed)),
        earlier.model.get("chat_template"),
    )
    changes = [*_implied(overrides, is_script=earlier.program is not None), *overrides]
    loaded = load(folder / "experiment.yaml", changes, cluster or str(folder / "profile.yaml"), inputs)
    loaded.file = Path(before["file"])
    if cluster is None:
        loaded.experiment.cluster = before["experiment"].get("cluster")
    snapshot = None if new_code else _same_code(view, loaded, overrides, before)
    if new_code and loaded.experiment.script and not os.path.isfile(loaded.experiment.script):
        raise refuse(f"{loaded.experiment.script} no longer exists", "leave out --new-code, or give script=PATH")
    prepared = prepare(loaded, check=check, home=run.home, snapshot=snapshot, workdir=earlier.workdir)
    prepared = dataclasses.replace(prepared, spec=dataclasses.replace(prepared.spec, start_from=earlier.start_from))
    _refuse_what_cannot_change(view, prepared, before["experiment"], checkpoint, overrides)
    return prepared, checkpoint


def relaunch(view: View, prepared: Prepared, checkpoint: Checkpoint | None, argv: Sequence[str]) -> Submission:
    run, launch = view.facts.run, view.facts.launch + 1
    step = checkpoint.step if checkpoint else 0
    try:
        record.write_launch(run, launch, prepared, argv)
    except OSError:
        if run.launch_dir(launch).exists():
            raise refuse(f"{run.id} has just been resumed by another command", "see `jobctl status`") from None
        raise
    moved = _set_aside_later_steps(run, launch, step)
    try:
        submission = start.submit_launch(run, launch, prepared)
    except Refused:
        for original, kept in moved:
            kept.rename(original)
        checkpoints.discard(run.launch_dir(launch))
        raise
    if moved:
        prepared.notes.append(f"what came after step {step} is kept in {moved[0][1].parent}")
    dispatch.cancel([job for job in view.live_jobs if (job.job.submission.step or step + 1) > step])
    return submission


def _starting_point(view: View, from_step: int | None) -> Checkpoint | None:
    run = view.facts.run
    intact = [
        each
        for each in view.facts.checkpoints
        if each.resumable and not checkpoints.damage(checkpoints.path(run, each.step), each)
    ]
    if from_step is None:
        if not intact and any(attempt.progressed for attempt in view.facts.attempts) and not view.facts.spec.program:
            raise refuse(
                f"the checkpoints of {run.id} are gone or damaged",
                "--from-step 0 starts again from the beginning",
            )
        return intact[-1] if intact else None
    found = next((each for each in intact if each.step == from_step), None)
    if found is None and from_step != 0:
        steps = ", ".join(str(each.step) for each in intact)
        raise refuse(
            f"{run.id} has no checkpoint to resume from at step {from_step}",
            f"choose from: 0{', ' * bool(steps)}{steps}",
        )
    return found


def _implied(overrides: Sequence[str], *, is_script: bool) -> list[str]:
    """What was derived last time is derived again, at the same global batch size."""
    keys = {text.partition("=")[0] for text in overrides}
    implied = [
        f"{section}.nodes=null" for section in ("resources", "evaluation.resources") if f"{section}.gpus" in keys
    ]
    if not is_script:
        derived = (
            "per_device_train_batch_size"
            if "training.gradient_accumulation_steps" in keys
            else "gradient_accumulation_steps"
        )
        implied.append(f"training.{derived}=null")
    if "training.num_train_epochs" in keys:
        implied.append("training.max_steps=-1")  # which would otherwise win
    if "training.metric_for_best_model" in keys or "data.eval" in keys:
        implied.append("evaluation.best=null")
    return implied


def _same_code(view: View, loaded: Loaded, overrides: Sequence[str], before: files.Json) -> code.Snapshot:
    for key in {text.partition("=")[0].partition(".")[0] for text in overrides} & {
        "script",
        "module",
        "code",
    }:
        loaded.findings.add((key,), f"{key} cannot change while the run keeps its own snapshot", "add --new-code")
    spec, diff = view.facts.spec, b""
    with contextlib.suppress(FileNotFoundError):
        diff = (view.facts.run.launch_dir(view.facts.launch) / "git.diff").read_bytes()
    return code.Snapshot(spec.code, spec.program.script if spec.program else None, None, before["git"], diff)


def _refuse_what_cannot_change(
    view: View,
    prepared: Prepared,
    before: files.Json,
    checkpoint: Checkpoint | None,
    overrides: Sequence[str],
) -> None:
    def changed(key: str) -> bool:
        values = []
        for experiment in (before, prepared.experiment):
            section, _, name = key.rpartition(".")
            values.append((experiment.get(section, {}) if section else experiment).get(name))
        return values[0] != values[1]

    earlier, spec = view.facts.spec, prepared.spec
    keys = {text.partition("=")[0] for text in overrides}
    refused = [(key, "submit a new run") for key in _FIXED_FOR_GOOD if key in keys]
    if checkpoint and not spec.program:
        refused += [(key, _NEW_RUN) for key in _FIXED_ONCE_SAVED if changed(key) or key in keys & {"data.train"}]
        if spec.training.get("packing") and changed("training.max_length"):
            refused.append(("training.max_length", _NEW_RUN))
        if changed("deepspeed") and inherit.optimizer_layout(earlier) != inherit.optimizer_layout(spec):
            refused.append(
                (
                    "deepspeed's stage, optimizer or scheduler",
                    "submit a new run with model.name set to a checkpoint",
                )
            )
        if view.facts.evaluations and changed("data.eval"):
            refused.append(("data.eval", "the best checkpoint is chosen among scores on one set; " + _NEW_RUN))
    problems = [
        Problem("command line", f"{key} cannot change when a run is resumed", remedy) for key, remedy in refused
    ]
    if checkpoint and not spec.program and not _has_steps_left(checkpoint, earlier.training, spec.training):
        remedy = "raise training.max_steps or num_train_epochs, or go back with --from-step"
        problems.append(Problem("", f"there is nothing left to train after step {checkpoint.step}", remedy))
    if problems:
        raise InputError(*problems)


def _has_steps_left(checkpoint: Checkpoint, earlier: files.Json, training: files.Json) -> bool:
    if training.get("max_steps", -1) > 0:
        return bool(training["max_steps"] > checkpoint.step)
    more_epochs = training.get("num_train_epochs", 3) > earlier.get("num_train_epochs", 3)
    return not checkpoint.last or more_epochs or earlier.get("max_steps", -1) > 0


def _set_aside_later_steps(run: Run, launch: int, step: int) -> list[tuple[Path, Path]]:
    """They belong to another history now. Nothing is deleted."""
    kept, kept_results = (root / "superseded" / f"before-launch-{launch}" for root in (run.storage, run.dir))
    moves = [(checkpoints.path(run, each.step), kept) for each in checkpoints.read_all(run) if each.step > step]
    moves += [
        (run.evaluation_dir(later), kept_results / "evals")
        for later in files.numbers_in(run.dir / "evals")
        if later > step
    ]
    for folder, target in moves:
        target.mkdir(parents=True, exist_ok=True)
        folder.rename(target / folder.name)
    return [(folder, target / folder.name) for folder, target in moves]
