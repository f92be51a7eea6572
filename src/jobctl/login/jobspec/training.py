"""The settings of a built-in trainer: what is derived of them, and what the spec holds."""

from jobctl.core.store.files import Json
from jobctl.core.store.spec import Publishing
from jobctl.login.config.findings import Findings
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Iterative
from jobctl.login.config.validation import as_data
from jobctl.login.jobspec import batch, conflicts, deepspeed, resources, schedule

_PRECISION_OF_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}
_PRECISIONS = ("bf16", "fp16")
_KINDS_OF_ACCELERATE = (None, "FSDP", "DEEPSPEED", "MULTI_GPU", "MULTI_CPU", "NO")
_ITERATIVE_DEFAULTS = {"rounds": 3, "generations": 4, "keep": 1}


def completed(loaded: LoadedExperiment) -> LoadedExperiment:
    """With what DeepSpeed's and accelerate's configs state, the precision, the batch sizes and the rewards' weights."""
    findings = loaded.findings
    ranks = resources.ranks_of(loaded.experiment.resources)
    training = loaded.experiment.training
    if loaded.inputs.deepspeed is not None:
        training = deepspeed.adopted(loaded.inputs.deepspeed, training, findings)
    training = _with_accelerates_precision(training, loaded.inputs.accelerate or {}, ranks, findings)
    training = _with_dtypes_precision(training, loaded)
    if not any(findings.has_problem("resources", key) for key in ("nodes", "gpus", "gpus_per_node")):
        training = training | batch.sizes(training, ranks, findings)
    loaded = loaded.with_experiment(training=training)
    conflicts.check(loaded)
    loaded = _with_weights_on_rewards(loaded)
    if loaded.experiment.task == "iterative_sft":
        return _with_rounds(loaded)
    return loaded


def spec_fields(loaded: LoadedExperiment) -> Json:
    experiment = loaded.experiment
    fields: Json = {
        "training": schedule.for_trainer(experiment.training, loaded.findings),
        "trainer": as_data(experiment.trainer),
        "rewards": [_reward_spec(reward) for reward in experiment.rewards],
    }
    if experiment.task == "iterative_sft":
        fields["iterative"] = as_data(experiment.iterative)
    if loaded.inputs.deepspeed is not None:
        fields["deepspeed"] = deepspeed.completed(loaded.inputs.deepspeed, experiment.training, loaded.findings)
    if experiment.training.get("push_to_hub"):
        fields["publishing"] = _publishing(experiment.training, loaded.findings)
    return fields


def _with_accelerates_precision(training: Json, config: Json, ranks: int, findings: Findings) -> Json:
    if config.get("distributed_type") not in _KINDS_OF_ACCELERATE:
        cause = f"a built-in task cannot run as {config['distributed_type']}"
        findings.add(("accelerate", "distributed_type"), cause, "use task: script with launcher: accelerate")
    if config.get("num_processes") not in (None, ranks):
        findings.notes.append(f"resources gives {ranks} ranks, which counts over accelerate's num_processes")
    precision = config.get("mixed_precision")
    if precision is None:
        return training
    training = dict(training)
    for name in _PRECISIONS:
        is_on = precision == name
        if training.setdefault(name, is_on) != is_on:
            cause = f"training.{name} is {training[name]}, but accelerate's mixed_precision is {precision}"
            findings.add(("training", name), cause, "remove one of the two")
    return training


def _with_dtypes_precision(training: Json, loaded: LoadedExperiment) -> Json:
    findings = loaded.findings
    dtype = loaded.experiment.model.dtype
    chosen = [name for name in _PRECISIONS if training.get(name) is True]
    if len(chosen) > 1:
        findings.add(("training", "fp16"), "bf16 and fp16 are both on", "choose one; bf16 needs an A100 or newer")
        return training
    if dtype not in _PRECISION_OF_DTYPE:
        return training
    implied = _PRECISION_OF_DTYPE[dtype]
    under_deepspeed = loaded.inputs.deepspeed is not None
    is_another = chosen not in ([], [implied])
    if is_another or (under_deepspeed and training.get(implied) is False):
        cause = f"model.dtype is {dtype}, but training is set to {next(iter(chosen), 'fp32')}"
        findings.add(("model", "dtype"), cause, "remove model.dtype, or make the two agree")
    elif implied == "fp16" and not under_deepspeed:
        cause = "float16 weights cannot be trained without DeepSpeed, which keeps a float32 copy of them"
        findings.add(("model", "dtype"), cause, "remove model.dtype and set training.fp16: true")
    elif implied not in training:
        return training | {implied: True}
    return training


def _with_weights_on_rewards(loaded: LoadedExperiment) -> LoadedExperiment:
    """TRL's `reward_weights` become each reward's own `weight`."""
    training = dict(loaded.experiment.training)
    rewards = loaded.experiment.rewards
    weights = training.pop("reward_weights", None)
    is_one_each = isinstance(weights, list) and len(weights) == len(rewards)
    if is_one_each and not any("weight" in reward for reward in rewards):
        rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
    elif weights is not None:
        cause = "training.reward_weights does not give the one weight of each reward"
        loaded.findings.add(("training", "reward_weights"), cause, "set weight on each entry of rewards instead")
    return loaded.with_experiment(training=training, rewards=rewards)


def _reward_spec(reward: Json) -> Json:
    arguments = dict(reward)
    return {"name": arguments.pop("name"), "weight": arguments.pop("weight", 1), "args": arguments}


def _with_rounds(loaded: LoadedExperiment) -> LoadedExperiment:
    """A round counts as an epoch, and by default ends in a checkpoint."""
    written: Iterative = loaded.experiment.iterative
    counts = {name: getattr(written, name) or default for name, default in _ITERATIVE_DEFAULTS.items()}
    if counts["keep"] > counts["generations"]:
        cause = f"iterative.keep is {counts['keep']}, of only {counts['generations']} generations"
        loaded.findings.add(("iterative", "keep"), cause, "lower it, or raise iterative.generations")
    training = dict(loaded.experiment.training)
    if "save_steps" not in training:
        training.setdefault("save_strategy", "epoch")
    return loaded.with_experiment(iterative=written.updated(**counts), training=training)


def _publishing(training: Json, findings: Findings) -> Publishing:
    if not training.get("hub_model_id"):
        findings.add(("training", "push_to_hub"), "push_to_hub needs a name on the hub", "add hub_model_id: you/model")
    if training.get("hub_strategy") not in (None, "end"):
        findings.notes.append("only the final model is pushed to the hub, whatever hub_strategy says")
    return {
        "repository": training.get("hub_model_id"),
        "private": training.get("hub_private_repo"),
        "revision": training.get("hub_revision"),
    }
