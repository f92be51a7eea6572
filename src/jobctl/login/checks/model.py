"""The model and its tokenizer, by their small files: in a folder, in the download cache, or on the hub."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from jobctl.core.catalog import GENERATE_TASK, model_config
from jobctl.core.debug_log import passing_over
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.store import files, trained_with
from jobctl.core.store.files import Json
from jobctl.core.store.trained_with import TrainedWith
from jobctl.login.checks import jinja_chats, tokenizer_files, transformers_names
from jobctl.login.checks.job_python import JobPython
from jobctl.login.checks.tokenizer_files import TokenizerFiles
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import dotted
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.config.load import LoadedExperiment

_GENERATING = ("sft", "dpo", "grpo", "pretrain", "iterative_sft")
_CANNOT_ANSWER = ("ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering", "ForPreTraining")


@dataclass(frozen=True)
class Known:
    """What cannot be known here is None."""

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
        return positions if isinstance(positions, int) and positions > 0 else None


def check(loaded: LoadedExperiment, hub: Hub, python: JobPython, folder: Path | None, inherited: Known | None) -> Known:
    """`folder` holds a run's checkpoint, in place of model.name. `inherited` is what an earlier stage will leave."""
    model, findings = loaded.experiment.model, loaded.findings
    name, revision = (str(folder), None) if folder else (model.name or RUN_PREFIX, model.revision)
    if findings.spoils("model") or (name.startswith(RUN_PREFIX) and inherited is None):
        return Known()
    _check_template(loaded)
    if findings.spoils("model") or loaded.inputs.is_to_come(name) or loaded.inputs.is_to_come(model.tokenizer_path):
        return Known()
    known = inherited or Known()
    key = ("model", "name")
    try:
        if inherited is None:
            known = _read_model(loaded, hub, name, revision)
        if known.config and model.config:
            transformers_names.check_model_config(loaded, known.config, python)
            known = dataclasses.replace(known, config=model_config.overridden(known.config, model.config))
        if known.config:
            _check_kind(loaded, known)
        if findings.spoils("model"):
            return Known()
        if model.tokenizer_path and not folder:
            key, name, revision = ("model", "tokenizer_path"), model.tokenizer_path, None
        tokenizer = (
            known.tokenizer if name.startswith(RUN_PREFIX) else _read_tokenizer(loaded, hub, key, name, revision)
        )
        return dataclasses.replace(
            known, tokenizer=tokenizer and tokenizer_files.as_the_job_loads_it(tokenizer, loaded, hub)
        )
    except Denied as denial:
        report_denial(loaded, key, name, denial)
    except Unanswered as reason:
        findings.notes.append(f"the {'tokenizer' if known.config else 'model'} was not checked: {reason}")
    return known


def config_at_hand(loaded: LoadedExperiment, hub: Hub) -> Json | None:
    """Without asking the hub, or finding fault."""
    name, revision = loaded.experiment.model.name or "", loaded.experiment.model.revision
    with passing_over(Denied, Unanswered, ValueError, TypeError, RecursionError):
        if os.path.isabs(name) or hub.snapshot(name, revision):
            return dict(json.loads(hub.read(name, revision, "config.json") or b""))
    return None


def report_denial(loaded: LoadedExperiment, path: KeyPath, name: str, denial: Denied) -> None:
    if denial.code == "RevisionNotFound":
        cause, remedy = f"{name} has no such revision", "name a branch, a tag or a commit"
        path = ("model", "revision") if path == ("model", "name") else path
    elif denial.code == "GatedRepo":
        cause, remedy = f"{name} is gated", "accept its terms on the hub, and export HF_TOKEN or run `hf auth login`"
    else:
        cause = f"the hub has no {name} that you may see"
        remedy = "correct the name; for a private one, export HF_TOKEN; a folder's path starts with ./"
    loaded.findings.add(path, f"{dotted(path[:2])}: {cause}", remedy)


def _read_model(loaded: LoadedExperiment, hub: Hub, name: str, revision: str | None) -> Known:
    config = _read_json(loaded, hub, name, revision, "config.json")
    adapter = _read_json(loaded, hub, name, revision, "adapter_config.json") if config is None else None
    if config is None and adapter is None:
        if not loaded.findings.spoils("model"):
            loaded.findings.add(("model", "name"), f"{name} has no config.json", "name a model in transformers' format")
        return Known()
    trained = TrainedWith()
    if loaded.experiment.task == GENERATE_TASK:
        trained = files.build(TrainedWith, _read_json(loaded, hub, name, revision, trained_with.FILE) or {})
    if adapter is None:
        return Known(config, kind=model_config.kind_of(config or {}), trained=trained)
    if loaded.experiment.task == GENERATE_TASK and adapter.get("task_type") == "SEQ_CLS" and not trained.labels:
        cause = "this classifier's adapter does not name its labels"
        loaded.findings.add(("model", "name"), cause, "merge it first, with `jobctl resume RUN model.merge_lora=true`")
    base = str(adapter.get("base_model_name_or_path"))
    if os.path.isabs(base) and not os.path.exists(base):
        loaded.findings.add(("model", "name"), f"the adapter's base model, {base}, is gone", "put it back there")
    with passing_over(Denied, Unanswered):  # the job may still find it among the downloads
        config = _read_json(loaded, hub, base, adapter.get("revision"), "config.json")
    return Known(config and model_config.overridden(config, trained.config), None, adapter.get("task_type"), trained)


def _read_json(loaded: LoadedExperiment, hub: Hub, name: str, revision: str | None, file: str) -> Json | None:
    content = hub.read(name, revision, file)
    try:
        return None if content is None else dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        loaded.findings.add(("model", "name"), f"the {file} of {name} is not JSON: {error}", "mend or fetch it again")
        return None


def _read_tokenizer(
    loaded: LoadedExperiment, hub: Hub, key: KeyPath, name: str, revision: str | None
) -> TokenizerFiles | None:
    found = tokenizer_files.read(hub, name, revision)
    if found is None:
        loaded.findings.add(key, f"{name} has no tokenizer", "set model.tokenizer_path to a model that has its own")
    return found


def _check_kind(loaded: LoadedExperiment, known: Known) -> None:
    config = known.config or {}
    model, task, findings = loaded.experiment.model, loaded.experiment.task, loaded.findings
    if model.class_ or model.trust_remote_code or "model_type" not in config:
        return
    architectures = " ".join(map(str, config.get("architectures") or []))
    if task == GENERATE_TASK and known.kind == "CAUSAL_LM" and architectures.endswith(_CANNOT_ANSWER):
        cause = f"{model.name} is a {architectures}, which neither generates text nor gives one label"
        findings.add(("model", "name"), cause, "name a language model or a trained classifier")
    elif task in _GENERATING and config.get("is_encoder_decoder"):
        findings.add(
            ("model", "name"),
            f"{model.name} is an encoder-decoder model, which task: {task} cannot train",
            "set task: seq2seq",
        )
    elif task == "seq2seq" and "ForCausalLM" in architectures and not config.get("is_encoder_decoder"):
        findings.add(("model", "name"), f"{model.name} has no encoder, which task: seq2seq needs", "set task: sft")
    positions = config.get("n_positions") if config["model_type"] in ("gpt2", "gpt_bigcode") else None
    length = loaded.experiment.training.get("max_length")
    if isinstance(positions, int) and isinstance(length, int) and length > positions:
        cause = f"training.max_length is {length}, but {model.name} has learnt only {positions} positions"
        if task == "pretrain" or loaded.experiment.training.get("packing"):
            findings.add(("training", "max_length"), cause, f"set max_length: {positions}")
        else:
            findings.notes.append(f"{cause}, so a longer row will fail")


def _check_template(loaded: LoadedExperiment) -> None:
    if template := loaded.inputs.chat_template:
        try:
            jinja_chats.compiled(template)
        except jinja2.TemplateSyntaxError as error:
            cause = f"the chat template fails on its line {error.lineno}: {error.message}"
            loaded.findings.add(("model", "chat_template"), cause, "mend the Jinja there")
