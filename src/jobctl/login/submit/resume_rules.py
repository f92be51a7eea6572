"""What `resume` may change. Every override takes effect or is refused."""

from jobctl.core.errors import InputError, Problem, refuse
from jobctl.core.state.run_state import RunState
from jobctl.core.store import generations
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.facts import Facts
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.login.config import compose
from jobctl.login.config.compose import Override
from jobctl.login.config.document import COMMAND_LINE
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


def implied_overrides(keys: set[str], spec: JobSpec) -> list[Override]:
    """What was derived last time is derived again, at the same global batch size."""
    implied: Json = {}
    for section in ("resources", "evaluation.resources"):
        if f"{section}.gpus" in keys:
            implied[f"{section}.nodes"] = None
    if spec.batch:  # these were about the first job's start
        implied |= {f"resources.sbatch.{name}": None for name in ("dependency", "begin", "hold", "deadline")}
    if "training.gradient_accumulation_steps" in keys:
        implied["training.per_device_train_batch_size"] = None
    elif not (spec.program or spec.generating):
        implied["training.gradient_accumulation_steps"] = None
    if "training.num_train_epochs" in keys:
        implied["training.max_steps"] = -1  # which would otherwise win
    if keys & {"training.metric_for_best_model", "data.eval"}:
        implied["evaluation.best"] = None
    return compose.settings(implied)


def enforce(facts: Facts, prepared: PreparedRun, checkpoint: Checkpoint | None, keys: set[str]) -> None:
    """`keys` are those that were overridden."""
    refused = dict.fromkeys(sorted(keys.intersection(_FIXED_FOR_GOOD)), "submit a new run")
    if prepared.spec.program:  # whose checkpoints jobctl cannot judge
        checkpoint = None
    if checkpoint:
        refused |= _fixed_by_checkpoint(facts, prepared, keys)
    problems = [_cannot_change(key, remedy) for key, remedy in refused.items()]
    if checkpoint and not _has_work_left(checkpoint, facts.spec, prepared.spec):
        remedy = "raise training.max_steps or num_train_epochs, or go back with --from-step"
        problems.append(Problem("", f"there is nothing left to train after step {checkpoint.step}", remedy))
    if problems:
        raise InputError(*problems)


def _cannot_change(key: str, remedy: str) -> Problem:
    return Problem(COMMAND_LINE, f"{key} cannot change on resume", remedy)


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
        raise InputError(*(_cannot_change(key, remedy) for key in changed))


def _fixed_by_checkpoint(facts: Facts, prepared: PreparedRun, keys: set[str]) -> dict[str, str]:
    """Each key that has changed and may not, with its remedy."""
    before = facts.launch_record["experiment"]
    spec = prepared.spec

    def changed(section: str, name: str) -> bool:
        return bool(before.get(section, {}).get(name) != prepared.experiment.get(section, {}).get(name))

    refused: dict[str, str] = {}
    for section, names in _FIXED_ONCE_SAVED.items():
        refused |= {f"{section}.{name}": _NEW_RUN for name in names.split() if changed(section, name)}
    length_decides_rows = (
        spec.training.get("packing") or spec.task == "pretrain" or spec.data.get("long_rows") == "drop"
    )
    if length_decides_rows and changed("training", "max_length"):
        refused["training.max_length"] = _NEW_RUN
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


def _has_work_left(checkpoint: Checkpoint, earlier: JobSpec, spec: JobSpec) -> bool:
    if spec.merged_step:
        return True
    if spec.training.get("max_steps", -1) > 0:
        return bool(spec.training["max_steps"] > checkpoint.step)
    was_cut_short = earlier.training.get("max_steps", -1) > 0
    has_more_rounds = spec.iterative.get("rounds", 0) > earlier.iterative.get("rounds", 0)
    has_more_epochs = _epochs_of(spec) > _epochs_of(earlier)
    return bool(not checkpoint.last or was_cut_short or has_more_rounds or has_more_epochs)


def _epochs_of(spec: JobSpec) -> float:
    epochs: float = spec.training.get("num_train_epochs", _TRAINERS_EPOCHS)
    return epochs
