"""The data against the task and the model, and what the model will see of it. A check that passes is cached."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import jobctl
from jobctl.core.catalog import GENERATE_TASK, input_key
from jobctl.core.data import conformed, holdout, layouts
from jobctl.core.data.forms import TOKENS, ModelTraits
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.examples import adds_bos, samples
from jobctl.core.examples.templates import TemplateCheck
from jobctl.core.locations import LocalPath
from jobctl.core.store import files
from jobctl.core.store.run import current_user
from jobctl.core.store.spec import SMALL_DATA_BYTES, DataFile
from jobctl.login.checks import training_template
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.checks.light_tokenizer import LightTokenizer
from jobctl.login.checks.model import KnownModel
from jobctl.login.checks.preview import Previewer, TokenCounts
from jobctl.login.checks.records import CheckedSet, RecordCheck, Row, Templates
from jobctl.login.checks.tokenizer_files import TokenizerFiles
from jobctl.login.config.load import LoadedExperiment

# The arguments under `training` that the check depends on.
ARGUMENTS = (
    "max_length", "max_target_length", "truncation_mode", "packing", "packing_strategy", "dataset_text_field",
    "completion_only_loss", "assistant_only_loss", "chat_template_path", "chat_template_kwargs", "eos_token",
)  # fmt: skip
_OWN_PACKAGES = ("login/checks", "core/examples", "core/data")


@dataclass(frozen=True)
class Preview:
    samples: list[str] = field(default_factory=list)
    tokens: TokenCounts | None = None
    missing: str | None = None  # why there are no samples, or no counts
    layout: str | None = None  # of the prompts


def check(loaded: LoadedExperiment, model: KnownModel, python: JobPython) -> Preview:
    findings = loaded.findings
    if any(findings.has_problem("data", key) for key in ("columns", "preprocess", "eval_preprocess")):
        return Preview()
    if any(findings.has_problem("training", key) for key in ARGUMENTS):
        model = KnownModel(model.config)  # the records are still read, but not laid out
    if findings.problems or model.takes_images or python.cache_dir is None:  # an image may have gone since
        return _check(loaded, model, python)
    cache = python.cache_dir / f"data-{current_user()}" / f"{_digest(loaded, model, python)}.json"
    cached = files.read_json(cache)
    if cached:
        findings.notes.extend(cached["notes"])
        return files.build(Preview, cached | {"tokens": cached["tokens"] and TokenCounts(**cached["tokens"])})
    earlier_notes = len(findings.notes)
    preview = _check(loaded, model, python)
    if not findings.problems:
        with passing_over(OSError):
            cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it quotes the data
            files.write_json(cache, vars(preview) | {"notes": findings.notes[earlier_notes:]})
    return preview


def _check(loaded: LoadedExperiment, model: KnownModel, python: JobPython) -> Preview:
    tokenizer_files, missing = _tokenizer_for_training(loaded, model, python)
    tokenizer = LightTokenizer(tokenizer_files or TokenizerFiles(), model.config or {})
    training = _check_records(loaded, model, tokenizer, tokenizer_files)
    if loaded.findings.problems:
        return Preview()
    if not training.rows:
        return Preview(missing="only the job reads this data, or runs your functions on it")
    first = training.rows[0].record
    if loaded.experiment.training.get("assistant_only_loss") and tokenizer_files and not conformed.is_chat(first):
        cause = "training.assistant_only_loss is for conversations, and this data is not laid out as such"
        loaded.findings.add(("training", "assistant_only_loss"), cause, "remove it; a completion has the loss anyway")
        return Preview()
    prompt = conformed.prompt_of(first)
    layout = layouts.layout_of(prompt) if prompt else None
    if "images" in first:
        missing = "only the job can lay out images"
    if missing:
        return Preview(missing=missing, layout=layout)
    try:
        return dataclasses.replace(_preview(loaded, model, tokenizer, training), layout=layout)
    except InputError as error:
        loaded.findings.problems.extend(error.problems)
        return Preview()


def _check_records(
    loaded: LoadedExperiment, model: KnownModel, tokenizer: LightTokenizer, tokenizer_files: TokenizerFiles | None
) -> CheckedSet:
    experiment = loaded.experiment
    generates = experiment.task == GENERATE_TASK
    traits = ModelTraits(
        chat_template=tokenizer.chat_template,
        bos_token=tokenizer.bos_token,
        adds_bos=adds_bos(tokenizer),
        takes_images=model.takes_images,
        has_encoder=generates and model.kind == "SEQ_2_SEQ_LM",
        classifies=generates and model.kind == "SEQ_CLS",
    )
    options = experiment.data.options
    if generates:
        options = model.trained.prompt_options(has_chat_template=bool(tokenizer.chat_template)) | options
    templates = None
    if tokenizer_files:
        for_text = TemplateCheck(tokenizer, experiment.training.get("chat_template_kwargs"))
        templates = Templates(for_text, for_text)
        if tokenizer_files.image_template:
            processor = LightTokenizer(tokenizer_files.with_template(tokenizer_files.image_template), {})
            templates = Templates(for_text, TemplateCheck(processor))
    return RecordCheck(loaded, options, traits, templates).run()


def _tokenizer_for_training(
    loaded: LoadedExperiment, model: KnownModel, python: JobPython
) -> tuple[TokenizerFiles | None, str | None]:
    """Also says why no samples can be made with it, if so."""
    tokenizer = model.tokenizer
    if tokenizer is None:
        return None, "the tokenizer's files could not be read"
    if not (tokenizer.chat_template and loaded.experiment.training.get("assistant_only_loss")):
        return tokenizer, None
    try:
        marked = training_template.with_assistant_marks(tokenizer.chat_template, python)
    except Unreadable as reason:
        return tokenizer, str(reason)
    if marked is None:
        cause = "training.assistant_only_loss needs a chat template that marks the assistant's text"
        remedy = "put {% generation %} and {% endgeneration %} around it in model.chat_template"
        loaded.findings.add(("training", "assistant_only_loss"), cause, remedy)
        return tokenizer, None
    return tokenizer.with_template(marked), None


def _preview(loaded: LoadedExperiment, model: KnownModel, tokenizer: LightTokenizer, training: CheckedSet) -> Preview:
    data = loaded.experiment.data
    previewer = Previewer(loaded.experiment, model, tokenizer)
    rows = [(row.where, row.record) for row in _not_held_out(training, data.holdout)]
    shown = previewer.samples(rows, samples.SHOWN if data.show_samples is None else data.show_samples)
    counts = previewer.token_counts(rows, are_all=training.is_whole)
    if counts is None:
        return Preview(shown, missing=_why_no_tokenizer_json(loaded))
    _judge_lengths(loaded, counts, is_tokenized=TOKENS in rows[0][1])
    return Preview(shown, counts)


def _why_no_tokenizer_json(loaded: LoadedExperiment) -> str:
    model = loaded.experiment.model
    if isinstance(model.tokenizer_location or model.location, LocalPath):
        return "the tokenizer's folder has no tokenizer.json"
    return "tokenizer.json is not on this machine; `jobctl prefetch` downloads a model's"


def _not_held_out(training: CheckedSet, wanted: float | None) -> list[Row]:
    if not (wanted and training.is_whole):
        return training.rows
    lots = [holdout.lot_of(row.raw, holdout.HOLDOUT) for row in training.rows]
    threshold = holdout.threshold_among(lots, wanted)
    return [row for row, lot in zip(training.rows, lots, strict=True) if lot >= threshold] or training.rows


def _judge_lengths(loaded: LoadedExperiment, counts: TokenCounts, *, is_tokenized: bool) -> None:
    findings = loaded.findings
    if counts.lost_rows != counts.rows:
        if counts.cut_rows:
            findings.notes.append(_on_cut_rows(counts))
        return
    cause = f"none of the {counts.rows} rows has a token to learn from"
    data_key = ("data", input_key(loaded.experiment.task))
    if counts.cut_rows:
        cause += f" within max_length {counts.max_length}"
        findings.add(("training", "max_length"), cause, f"set training.max_length: {counts.longest}")
    elif is_tokenized:
        findings.add(data_key, cause, "see to their labels")
    else:
        findings.add(data_key, cause, "give some of their turns a weight of 1")


def _on_cut_rows(counts: TokenCounts) -> str:
    note = f"max_length {counts.max_length} would cut {counts.cut_rows:,} of {counts.counted_rows:,} rows"
    if counts.counted_rows != counts.rows:
        note += " counted"
    if counts.lost_rows:
        note += f", and {counts.lost_rows:,} would be left out"
    return f"{note}; the longest has {counts.longest:,} tokens"


def _digest(loaded: LoadedExperiment, model: KnownModel, python: JobPython) -> str:
    experiment = loaded.experiment
    read: list[Path] = []
    for name in _OWN_PACKAGES:
        read += sorted(Path(jobctl.__file__).parent.glob(f"{name}/*.py"))
    if model.tokenizer and model.tokenizer.json_path:
        read.append(Path(model.tokenizer.json_path))
    sources = loaded.inputs.sources()
    inputs = [
        (experiment.task, experiment.data, experiment.rewards, experiment.evaluation.metrics),
        [experiment.training.get(name, "") for name in ARGUMENTS],
        (model, python.executable, os.getcwd(), sources),
        [(status.st_size, status.st_mtime_ns) for status in map(os.stat, read)],
        [list(map(_content_of, source.files)) for source in sources if source.size_bytes < SMALL_DATA_BYTES],
    ]
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:20]


def _content_of(file: DataFile) -> str:
    """A file may change within the second that a shared file system's dates tell apart."""
    return file.sha256 or hashlib.sha256(Path(file.path).read_bytes()).hexdigest()
