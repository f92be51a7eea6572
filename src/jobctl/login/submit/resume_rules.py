"""What `resume` may change. Every override takes effect or is refused."""

from collections.abc import Iterator

from jobctl.core.errors import InputError, Problem, refuse
from jobctl.core.state.run_state import RunState
from jobctl.core.store import generations
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.facts import Facts
from jobctl.core.store.files import Json
from jobctl.login.submit.inherit import optimizer_layout
from jobctl.login.submit.prepare import PreparedRun

_NEW_RUN = "submit a new run; start_from gives it these weights and optimizer"
_FIXED_FOR_GOOD = ("name", "task", "start_from", "cluster")
# These decide what the saved weights, optimizer and position in the data mean.
_FIXED_ONCE_SAVED = {
    "model": "name revision dtype tokenizer_path class from_scratch special_tokens lora quantization unsloth config",
    "data": "train columns preprocess system_prompt layout holdout long_rows streaming shuffle_buffer labels",
    "iterative": "generations keep prompts",
    "training": "global_batch_size seed data_seed optim optim_args bf16 fp16 packing packing_strategy "
    "shuffle_dataset train_sampling_strategy dataloader_drop_last",
}
_TRAINERS_EPOCHS = 3
_BATCH_SIZE = "generation.batch_size"


def implied_overrides(keys: set[str], *, has_trainer: bool) -> Iterator[str]:
    """What was derived last time is derived again, at the same global batch size."""
    for section in ("resources", "evaluation.resources"):
        if f"{section}.gpus" in keys:
            yield f"{section}.nodes=null"
    if "training.gradient_accumulation_steps" in keys:
        yield "training.per_device_train_batch_size=null"
    elif has_trainer:
        yield "training.gradient_accumulation_steps=null"
    if "training.num_train_epochs" in keys:
        yield "training.max_steps=-1"  # which would otherwise win
    if keys & {"training.metric_for_best_model", "data.eval"}:
        yield "evaluation.best=null"


def enforce(facts: Facts, before: Json, prepared: PreparedRun, checkpoint: Checkpoint | None, keys: set[str]) -> None:
    """`before` is the last launch's experiment, and `keys` are those that were overridden."""
    refused = dict.fromkeys(sorted(keys.intersection(_FIXED_FOR_GOOD)), "submit a new run")
    finished = []
    if checkpoint and not prepared.spec.program:
        refused |= _fixed_by_checkpoint(facts, before, prepared, keys)
        more_rounds = prepared.spec.iterative.get("rounds", 0) > facts.spec.iterative.get("rounds", 0)
        has_work = prepared.spec.merged_step or _has_steps_left(
            checkpoint, facts.spec.training, prepared.spec.training, more_rounds
        )
        if not has_work:
            remedy = "raise training.max_steps or num_train_epochs, or go back with --from-step"
            finished = [Problem("", f"there is nothing left to train after step {checkpoint.step}", remedy)]
    problems = [Problem("command line", f"{key} cannot change on resume", remedy) for key, remedy in refused.items()]
    if problems or finished:
        raise InputError(*problems, *finished)


def enforce_same_answers(run_state: RunState, keys: set[str]) -> None:
    """For `task: generate`, whose rows must all be answered in one way."""
    run = run_state.facts.run
    if run_state.training.state == "completed":
        raise refuse(f"{run.id} has answered every row", "--from-step 0 answers them again")
    if not generations.rows_done(run):
        return
    changed = [key for key in sorted(keys) if key.startswith(("model", "data", "generation")) and key != _BATCH_SIZE]
    remedy = "add --from-step 0 to answer every row again"
    if changed:
        raise InputError(*(Problem("command line", f"{key} cannot change on resume", remedy) for key in changed))


def _fixed_by_checkpoint(facts: Facts, before: Json, prepared: PreparedRun, keys: set[str]) -> dict[str, str]:
    def changed(section: str, name: str) -> bool:
        return bool(before.get(section, {}).get(name) != prepared.experiment.get(section, {}).get(name))

    fixed = [(section, name) for section, names in _FIXED_ONCE_SAVED.items() for name in names.split()]
    if (
        prepared.spec.training.get("packing")
        or prepared.spec.task == "pretrain"
        or prepared.spec.data.get("long_rows") == "drop"
    ):
        fixed.append(("training", "max_length"))
    refused = {f"{section}.{name}": _NEW_RUN for section, name in fixed if changed(section, name)}
    if "data.train" in keys:  # the same path may hold other rows by now
        refused["data.train"] = _NEW_RUN
    if facts.evaluations and (changed("data", "eval") or "data.eval" in keys):
        refused["data.eval"] = f"the best is chosen among scores on one set; {_NEW_RUN}"
    for section, name in (("data", "eval_preprocess"), ("evaluation", "max_samples"), ("evaluation", "generation")):
        if facts.evaluations and changed(section, name):
            refused[f"{section}.{name}"] = "the best is chosen among scores made one way; `jobctl eval` takes it"
    explained = changed("training", "optim") or changed("model", "lora")
    if optimizer_layout(facts.spec) != optimizer_layout(prepared.spec) and not explained:
        refused["DeepSpeed's stage, optimizer or scheduler"] = "submit a new run with model.name set to a checkpoint"
    return refused


def _has_steps_left(checkpoint: Checkpoint, earlier: Json, training: Json, more_rounds: bool) -> bool:
    if training.get("max_steps", -1) > 0:
        return bool(training["max_steps"] > checkpoint.step)
    epochs_before, epochs = (each.get("num_train_epochs", _TRAINERS_EPOCHS) for each in (earlier, training))
    return bool(not checkpoint.last or more_rounds or epochs > epochs_before or earlier.get("max_steps", -1) > 0)
