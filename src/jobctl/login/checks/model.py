"""The model and its tokenizer, by their small files: in a folder, in the download cache, or on the hub."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from jobctl.core.catalog import GENERATE_TASK, model_config
from jobctl.core.debug_log import passing_over
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.locations import HubRepo, LocalPath, Location, is_local
from jobctl.core.store import files, trained_with
from jobctl.core.store.files import Json
from jobctl.core.store.trained_with import TrainedWith
from jobctl.login.checks import jinja_chats, tokenizer_files, transformers_names
from jobctl.login.checks.job_python import JobPython
from jobctl.login.checks.tokenizer_files import TokenizerFiles
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import dotted
from jobctl.login.config.load import LoadedExperiment

_GENERATING = ("sft", "dpo", "grpo", "pretrain", "iterative_sft")
_CANNOT_ANSWER = ("ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering", "ForPreTraining")


@dataclass(frozen=True)
class KnownModel:
    """What the model's small files say. What cannot be known here is None."""

    config: Json | None = None  # with model.config; of an adapter, its base model's
    tokenizer: TokenizerFiles | None = None
    kind: str | None = None  # by PEFT's names: CAUSAL_LM | SEQ_2_SEQ_LM | SEQ_CLS
    trained: TrainedWith = field(default_factory=TrainedWith)

    @property
    def takes_images(self) -> bool:
        return "vision_config" in (self.config or {})

    @property
    def positions(self) -> int | None:
        config = self.config or {}
        positions = config.get("text_config", config).get("max_position_embeddings") or config.get("n_positions")
        if isinstance(positions, int) and positions > 0:
            return positions
        return None


def check(
    loaded: LoadedExperiment, hub: Hub, python: JobPython, folder: Path | None, inherited: KnownModel | None
) -> KnownModel:
    """`folder` holds a run's checkpoint, in place of model.name. `inherited` is what an earlier stage will leave."""
    model = loaded.experiment.model
    findings = loaded.findings
    weights = _Files.at(("model", "name"), LocalPath(str(folder)) if folder else model.location)
    if findings.has_problem("model") or (weights is None and inherited is None):
        return KnownModel()
    _check_template(loaded)
    is_to_come = loaded.inputs.is_to_come
    if findings.has_problem("model") or (weights and is_to_come(weights.name)) or is_to_come(model.tokenizer_path):
        return KnownModel()
    known = inherited or KnownModel()
    reading = weights
    try:
        if weights and inherited is None:
            known = _read_model(loaded, hub, weights)
        known = _with_checked_config(loaded, known, python)
        if findings.has_problem("model"):
            return KnownModel()
        if model.tokenizer_path and not folder:
            reading = _Files.at(("model", "tokenizer_path"), model.tokenizer_location)
        tokenizer = _read_tokenizer(loaded, hub, reading) if reading else known.tokenizer
        if tokenizer:
            tokenizer = tokenizer_files.as_the_job_loads_it(tokenizer, loaded, hub)
        return dataclasses.replace(known, tokenizer=tokenizer)
    except Denied as denial:
        reading = reading or _Files(("model", "name"), str(model.name))
        report_denial(loaded, reading.key, reading.name, denial)
    except Unanswered as reason:
        unchecked = "tokenizer" if known.config else "model"
        findings.notes.append(f"the {unchecked} was not checked: {reason}")
    return known


def config_at_hand(loaded: LoadedExperiment, hub: Hub) -> Json | None:
    """The model's config.json, without asking the hub or finding fault."""
    model = loaded.experiment.model
    name = model.name or ""
    with passing_over(Denied, Unanswered, ValueError, TypeError, RecursionError):
        if isinstance(model.location, LocalPath) or hub.snapshot(name, model.revision):
            return dict(json.loads(hub.read(name, model.revision, "config.json") or b""))
    return None


def report_denial(loaded: LoadedExperiment, path: KeyPath, name: str, denial: Denied) -> None:
    if denial.code == "RevisionNotFound":
        cause = f"{name} has no such revision"
        remedy = "name a branch, a tag or a commit"
        if path == ("model", "name"):
            path = ("model", "revision")
    elif denial.code == "GatedRepo":
        cause = f"{name} is gated"
        remedy = "accept its terms on the hub, and export HF_TOKEN or run `hf auth login`"
    else:
        cause = f"the hub has no {name} that you may see"
        remedy = "correct the name; for a private one, export HF_TOKEN; a folder's path starts with ./"
    loaded.findings.add(path, f"{dotted(path[:2])}: {cause}", remedy)


class _Files(NamedTuple):
    """A folder or a repository that can be read now, and the key that names it."""

    key: KeyPath
    name: str
    revision: str | None = None

    @classmethod
    def at(cls, key: KeyPath, location: Location | None) -> "_Files | None":
        if isinstance(location, LocalPath):
            return cls(key, location.path)
        if isinstance(location, HubRepo):
            return cls(key, location.name, location.revision)
        return None


def _read_model(loaded: LoadedExperiment, hub: Hub, model: _Files) -> KnownModel:
    config = _read_json(loaded, hub, model, "config.json")
    if config is not None:
        return KnownModel(config, kind=model_config.kind_of(config), trained=_read_trained_with(loaded, hub, model))
    adapter = _read_json(loaded, hub, model, "adapter_config.json")
    if adapter is not None:
        return _read_adapter(loaded, hub, model, adapter)
    if not loaded.findings.has_problem("model"):
        loaded.findings.add(model.key, f"{model.name} has no config.json", "name a model in transformers' format")
    return KnownModel()


def _read_trained_with(loaded: LoadedExperiment, hub: Hub, model: _Files) -> TrainedWith:
    if loaded.experiment.task != GENERATE_TASK:
        return TrainedWith()
    return files.build(TrainedWith, _read_json(loaded, hub, model, trained_with.FILE) or {})


def _read_adapter(loaded: LoadedExperiment, hub: Hub, model: _Files, adapter: Json) -> KnownModel:
    trained = _read_trained_with(loaded, hub, model)
    if loaded.experiment.task == GENERATE_TASK and adapter.get("task_type") == "SEQ_CLS" and not trained.labels:
        cause = "this classifier's adapter does not name its labels"
        loaded.findings.add(model.key, cause, "merge it first, with `jobctl resume RUN model.merge_lora=true`")
    base = _Files(model.key, str(adapter.get("base_model_name_or_path")), adapter.get("revision"))
    if is_local(base.name) and not os.path.exists(base.name):
        loaded.findings.add(model.key, f"the adapter's base model, {base.name}, is gone", "put it back there")
    config = None
    with passing_over(Denied, Unanswered):  # the job may still find it among the downloads
        config = _read_json(loaded, hub, base, "config.json")
    if config:
        config = model_config.overridden(config, trained.config)
    return KnownModel(config, None, adapter.get("task_type"), trained)


def _read_json(loaded: LoadedExperiment, hub: Hub, model: _Files, file: str) -> Json | None:
    content = hub.read(model.name, model.revision, file)
    if content is None:
        return None
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        loaded.findings.add(model.key, f"the {file} of {model.name} is not JSON: {error}", "mend or fetch it again")
        return None


def _read_tokenizer(loaded: LoadedExperiment, hub: Hub, place: _Files) -> TokenizerFiles | None:
    tokenizer = tokenizer_files.read(hub, place.name, place.revision)
    if tokenizer is None:
        remedy = "set model.tokenizer_path to a model that has its own"
        loaded.findings.add(place.key, f"{place.name} has no tokenizer", remedy)
    return tokenizer


def _with_checked_config(loaded: LoadedExperiment, known: KnownModel, python: JobPython) -> KnownModel:
    """With the experiment's model.config over the model's own."""
    model = loaded.experiment.model
    config = known.config
    if not config:
        return known
    if model.config:
        transformers_names.check_model_config(loaded, config, python)
        config = model_config.overridden(config, model.config)
    if not (model.class_ or model.trust_remote_code) and "model_type" in config:
        _check_kind(loaded, config, known.kind)
        _check_positions(loaded, config)
    return dataclasses.replace(known, config=config)


def _check_kind(loaded: LoadedExperiment, config: Json, kind: str | None) -> None:
    name = loaded.experiment.model.name
    task = loaded.experiment.task
    findings = loaded.findings
    architectures = " ".join(map(str, config.get("architectures") or []))
    if task == GENERATE_TASK and kind == "CAUSAL_LM" and architectures.endswith(_CANNOT_ANSWER):
        cause = f"{name} is a {architectures}, which neither generates text nor gives one label"
        findings.add(("model", "name"), cause, "name a language model or a trained classifier")
    elif task in _GENERATING and config.get("is_encoder_decoder"):
        cause = f"{name} is an encoder-decoder model, which task: {task} cannot train"
        findings.add(("model", "name"), cause, "set task: seq2seq")
    elif task == "seq2seq" and "ForCausalLM" in architectures and not config.get("is_encoder_decoder"):
        findings.add(("model", "name"), f"{name} has no encoder, which task: seq2seq needs", "set task: sft")


def _check_positions(loaded: LoadedExperiment, config: Json) -> None:
    """Of the models that learn each position, and so cannot go past the last."""
    experiment = loaded.experiment
    if config["model_type"] not in ("gpt2", "gpt_bigcode"):
        return
    positions = config.get("n_positions")
    length = experiment.training.get("max_length")
    if not (isinstance(positions, int) and isinstance(length, int) and length > positions):
        return
    cause = f"training.max_length is {length}, but {experiment.model.name} has learnt only {positions} positions"
    if experiment.task == "pretrain" or experiment.training.get("packing"):
        loaded.findings.add(("training", "max_length"), cause, f"set max_length: {positions}")
    else:
        loaded.findings.notes.append(f"{cause}, so a longer row will fail")


def _check_template(loaded: LoadedExperiment) -> None:
    template = loaded.inputs.chat_template
    if template:
        try:
            jinja_chats.compiled(template)
        except jinja2.TemplateSyntaxError as error:
            cause = f"the chat template fails on its line {error.lineno}: {error.message}"
            loaded.findings.add(("model", "chat_template"), cause, "mend the Jinja there")
