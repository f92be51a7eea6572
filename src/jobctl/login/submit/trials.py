"""An experiment cut down to one rank, for `smoke` and `debug`."""

import math
from collections.abc import Sequence

from jobctl.core.errors import refuse
from jobctl.core.store.spec import SMOKE_PAUSE_STEP
from jobctl.core.units import parse_duration_s
from jobctl.login.config import compose, sweeps
from jobctl.login.config.load import LoadedExperiment, load, read, settle
from jobctl.login.jobspec import deepspeed
from jobctl.login.submit.prepare import PreparedRun, prepare

_LIMITS = {"smoke": "30m", "debug": "1h"}
_TRAINERS_GENERATIONS = 8
_MOST_HELD_OUT = 8


def prepare_trial(
    mode: str, file: str, overrides: Sequence[str], cluster: str | None, *, local: bool, check: bool
) -> PreparedRun:
    """The whole experiment is checked first, since its mistakes could hide in what is cut."""
    backend = f"backend={'local' if local else 'sbatch'}"
    whole = prepare(_load(file, [*overrides, backend], [], cluster), check=check, force=True)
    if mode == "smoke" and whole.spec.program:
        raise refuse("jobctl cannot shorten your own program", f"try it with `jobctl debug {file}`")
    if mode == "smoke" and whole.spec.generating:
        raise refuse("task: generate has no steps to try", "answer a few of the rows, with data.prompts.fraction")
    has_trainer = not (whole.spec.program or whole.spec.generating)
    cuts = _one_rank(whole, mode, overrides) | (_one_batch(whole.loaded) if has_trainer else {})
    cuts |= _few_steps(whole.loaded) if mode == "smoke" else {}
    loaded = _load(file, [*overrides, backend], [f"{key}={value}" for key, value in cuts.items()], cluster)
    if loaded.inputs.deepspeed and not whole.spec.program:
        loaded.inputs.deepspeed = deepspeed.released(loaded.inputs.deepspeed)
    for key, value in whole.loaded.experiment.training.items():  # with what the DeepSpeed config had stated
        loaded.experiment.training.setdefault(key, value)
    prepared = prepare(loaded, check=False, mode=mode, force=True)
    prepared.notes[:] = whole.notes
    return prepared


def _load(file: str, overrides: list[str], cuts: list[str], cluster: str | None) -> LoadedExperiment:
    """Of a sweep, its first run."""
    written = read(file, overrides)
    if not written.section("sweep"):
        return load(file, [*overrides, *cuts], cluster)
    written = next(sweeps.expand(written)[1]).written
    compose.override(written.root, cuts, written.problems, written.secrets)
    return settle(written, cluster)


def _one_rank(whole: PreparedRun, mode: str, overrides: Sequence[str]) -> dict[str, object]:
    experiment, rule = whole.loaded.experiment, whole.spec.evaluating
    cuts: dict[str, object] = {
        "name": f"{experiment.name.replace('${', '$${')}-{mode}",
        "resources.nodes": 1,
        "resources.gpus": "null",
        "resources.gpus_per_node": min(1, whole.spec.train.gpus_per_node),
        "resources.time_min": "null",
        "recovery.max_restarts": 0,
    }
    if not any(each.startswith("resources.time=") for each in overrides):
        cuts["resources.time"] = min(filter(None, [_LIMITS[mode], experiment.resources.time]), key=parse_duration_s)
    if rule and not (rule.has_benchmarks or experiment.evaluation.python or whole.spec.program):
        cuts["evaluation.slurm_eval"] = "false"
    return cuts


def _one_batch(loaded: LoadedExperiment) -> dict[str, object]:
    """Each rank's share stays the same, and so does the memory that its activations take."""
    training, accumulation = loaded.experiment.training, 1
    size = training["per_device_train_batch_size"]
    cuts: dict[str, object] = {"per_device_train_batch_size": size, "report_to": "none", "push_to_hub": "false"}
    if loaded.experiment.task == "grpo":
        group = training.get("num_generations") or _TRAINERS_GENERATIONS
        accumulation = group // math.gcd(group, size)
        cuts |= {"generation_batch_size": "null", "steps_per_generation": "null"}
    cuts |= {"gradient_accumulation_steps": accumulation, "global_batch_size": size * accumulation}
    return {f"training.{key}": value for key, value in (cuts | {"dataloader_num_workers": 0}).items()}


def _few_steps(loaded: LoadedExperiment) -> dict[str, object]:
    experiment, steps = loaded.experiment, 2 * SMOKE_PAUSE_STEP
    training = {
        "max_steps": steps,
        "warmup_steps": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "save_only_model": "false",
    }
    cuts: dict[str, object] = {f"training.{key}": value for key, value in training.items()}
    if experiment.evaluation.best:
        cuts |= {
            "evaluation.max_samples": _MOST_HELD_OUT,
            "evaluation.baseline": "false",
            "training.eval_on_start": "false",
        }
        cuts |= {"training.eval_strategy": "steps", "training.eval_steps": steps}
    if experiment.data.holdout and not (experiment.data.streaming or experiment.task == "pretrain"):
        cuts["data.holdout"] = min(experiment.data.holdout, _MOST_HELD_OUT)
    if experiment.task == "iterative_sft":
        cuts["iterative.prompts"] = 4 * experiment.training["per_device_train_batch_size"]
    return cuts
