"""An experiment with all that it leaves out derived. This is what the record stores, so it shows what really ran."""

from jobctl.core.catalog import GENERATE_TASK
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import deepspeed, evaluation, own_sbatch, resources, training
from jobctl.login.jobspec.resources import HeldResources


def completed(loaded: LoadedExperiment, held: HeldResources | None) -> LoadedExperiment:
    """Problems are added to its findings."""
    if loaded.is_batch_script:
        if held:
            loaded.findings.add(("script",), "a batch script makes a job of its own", "use `jobctl submit`")
        loaded = loaded.with_experiment(resources=own_sbatch.sized(loaded))
    else:
        loaded = loaded.with_experiment(resources=resources.for_training(loaded, held))
    config = loaded.inputs.deepspeed
    if config is not None and not deepspeed.is_sound(config, loaded.findings):
        loaded = loaded.with_inputs(deepspeed=None)
    if not (loaded.is_script or loaded.experiment.task == GENERATE_TASK):
        loaded = training.completed(loaded)
    loaded = evaluation.completed(loaded)
    section = loaded.experiment.evaluation
    if section.best is None:  # nothing is evaluated
        return loaded
    # With slurm_eval off too, since `jobctl eval` uses a job.
    return loaded.with_experiment(evaluation=section.updated(resources=resources.for_evaluation(loaded)))
