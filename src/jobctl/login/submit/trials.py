"""An experiment cut down to one rank, for `smoke` and `debug`."""

import math
from collections.abc import Sequence

from jobctl.core.backends.backend import LOCAL, SBATCH
from jobctl.core.errors import refuse
from jobctl.core.store.files import Json
from jobctl.core.store.spec import SMOKE_PAUSE_STEP
from jobctl.core.units import parse_duration_s
from jobctl.login.config import compose, sweeps, written
from jobctl.login.config.compose import Override, Setting
from jobctl.login.config.load import LoadedExperiment, Loader
from jobctl.login.config.schema import Experiment
from jobctl.login.jobspec import batch, deepspeed
from jobctl.login.jobspec.conflicts import TRAINERS_GENERATIONS
from jobctl.login.submit.prepare import PreparedRun, prepare

_LIMITS = {"smoke": "30m", "debug": "1h"}
_MOST_HELD_OUT = 8


def prepare_trial(
    mode: str,
    file: str | None,
    overrides: Sequence[str],
    cluster: str | None,
    *,
    local: bool,
    check: bool,
    words: Sequence[str] = (),
) -> PreparedRun:
    """The whole experiment is checked first, since its mistakes could hide in what is cut."""
    backend = LOCAL if local else SBATCH
    given: list[Override] = [*overrides, Setting("backend", backend.name)]
    whole = prepare(_load(file, words, given, {}, cluster), check=check, force=True)
    if whole.spec.batch:
        remedy = "give its training command instead: `jobctl debug -- python train.py …`"
        raise refuse("jobctl cannot cut a batch script down to one rank", remedy)
    if mode == "smoke" and whole.spec.program:
        raise refuse("jobctl cannot shorten your own program", f"try it with `jobctl debug {file}`")
    if mode == "smoke" and whole.spec.generating:
        raise refuse("task: generate has no steps to try", "answer a few of the rows, with data.prompts.fraction")
    experiment = whole.loaded.experiment
    cuts = _one_rank(whole, mode, compose.keys_of(overrides))
    if not (whole.spec.program or whole.spec.generating):
        cuts |= _one_batch(experiment)
    if mode == "smoke":
        cuts |= _few_steps(experiment)
    loaded = _load(file, words, given, cuts, cluster)
    if loaded.inputs.deepspeed and not whole.spec.program:
        loaded = loaded.with_inputs(deepspeed=deepspeed.released(loaded.inputs.deepspeed))
    # The whole one has what the DeepSpeed config had stated.
    loaded = loaded.with_experiment(training=experiment.training | loaded.experiment.training)
    prepared = prepare(loaded, check=False, mode=mode, force=True)
    prepared.notes[:] = whole.notes
    return prepared


def _load(
    file: str | None, words: Sequence[str], overrides: Sequence[Override], cuts: Json, cluster: str | None
) -> LoadedExperiment:
    """Of a sweep, its first run."""
    experiment = written.read(file, overrides, words)
    if experiment.section("sweep"):
        experiment = next(sweeps.expand(experiment).points).written
    experiment.require_one_run()
    experiment.override(compose.settings(cuts))
    return Loader(cluster).load(experiment)


def _one_rank(whole: PreparedRun, mode: str, overridden: set[str]) -> Json:
    experiment = whole.loaded.experiment
    rule = whole.spec.evaluating
    cuts: Json = {
        "name": f"{experiment.name}-{mode}",
        "resources.nodes": 1,
        "resources.gpus": None,
        "resources.gpus_per_node": min(1, whole.spec.train.gpus_per_node),
        "resources.time_min": None,
        "recovery.max_restarts": 0,
    }
    if "resources.time" not in overridden:
        limit = _LIMITS[mode]
        cuts["resources.time"] = min(limit, experiment.resources.time or limit, key=parse_duration_s)
    if rule and not (rule.has_benchmarks or experiment.evaluation.python or whole.spec.program):
        cuts["evaluation.slurm_eval"] = False
    return cuts


def _one_batch(experiment: Experiment) -> Json:
    """Each rank's share stays the same, and so does the memory that its activations take."""
    size = experiment.training[batch.PER_DEVICE]
    accumulation = 1
    training: Json = {batch.PER_DEVICE: size, "report_to": "none", "push_to_hub": False}
    if experiment.task == "grpo":
        group = experiment.training.get("num_generations") or TRAINERS_GENERATIONS
        accumulation = group // math.gcd(group, size)
        training |= {"generation_batch_size": None, "steps_per_generation": None}
    training |= {batch.ACCUMULATION: accumulation, batch.TOTAL: size * accumulation, "dataloader_num_workers": 0}
    return {f"training.{key}": value for key, value in training.items()}


def _few_steps(experiment: Experiment) -> Json:
    steps = 2 * SMOKE_PAUSE_STEP
    cuts: Json = {
        "training.max_steps": steps,
        "training.warmup_steps": 0,
        "training.logging_steps": 1,
        "training.save_strategy": "no",
        "training.save_only_model": False,
    }
    if experiment.evaluation.best:
        cuts |= {
            "evaluation.max_samples": _MOST_HELD_OUT,
            "evaluation.baseline": False,
            "training.eval_on_start": False,
            "training.eval_strategy": "steps",
            "training.eval_steps": steps,
        }
    is_stream = experiment.data.streaming or experiment.task == "pretrain"
    if experiment.data.holdout and not is_stream:
        cuts["data.holdout"] = min(experiment.data.holdout, _MOST_HELD_OUT)
    if experiment.task == "iterative_sft":
        cuts["iterative.prompts"] = 4 * experiment.training[batch.PER_DEVICE]
    return cuts
