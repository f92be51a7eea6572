"""A saved model, on one device or spread over several, that answers a batch of records."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from jobctl.core.catalog import model_config
from jobctl.core.data import Record
from jobctl.core.examples import encoding
from jobctl.core.store import files, trained_with
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.core.store.trained_with import TrainedWith
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import adapters, devices, models
from jobctl.ranks.worker.evaluation import generation
from jobctl.ranks.worker.tokenizing import DataFitting, JobTokenizer


class Answers(NamedTuple):
    values: list[Any]
    cut_off: int = 0  # how many of them reached the limit on new tokens


class Answerer:
    def __init__(self, spec: JobSpec, settings: Json, device: torch.device, placement: Json) -> None:
        assert spec.generating is not None
        self._device = device
        self._placement = placement
        self.trained = files.build(TrainedWith, _read_json(settings, trained_with.FILE) or {})
        self._arguments = generation.merged_settings(self.trained.generation, spec.generating.arguments)
        adapter = _read_json(settings, adapters.CONFIG)
        base = settings
        if adapter is not None:
            base = adapters.settings_of_base(settings, adapter, self.trained)
        config = models.stored_config(base["name"], base["revision"])
        if adapter:
            kind = adapter["task_type"]
        else:
            kind = model_config.kind_of(config)
        self.fitting = DataFitting(
            settings,
            None,
            {},
            takes_images="vision_config" in config,
            has_encoder=kind == "SEQ_2_SEQ_LM",
            classifies=kind == "SEQ_CLS",
        )
        self._tokenizer = self.fitting.tokenizer
        self._model = self._load(base, kind, config, is_adapted=adapter is not None)
        if adapter:
            self._model = adapters.with_saved_adapter(self._model, settings["name"], settings["revision"])
        self._model.eval()
        is_placed = settings["quantization"] or placement
        if not is_placed:
            self._model = self._model.to(device)

    def length_of(self, record: Record, where: str) -> int:
        """The record's length in tokens. Raises InputError for a prompt that leaves the model no room to answer."""
        length = len(self._encode(record, truncated=False)["input_ids"])
        if self.input_limit is None:
            encoding.require_room(length, generation.positions_of(self._model), where)
        return length

    @property
    def input_limit(self) -> int | None:
        """The length that an encoder's input is cut to, as in training. None for a decoder, whose is never cut."""
        traits = self.fitting.traits
        if not (traits.has_encoder or traits.classifies):
            return None
        return encoding.encoder_limit(self.trained.max_length, self._tokenizer.model_max_length)

    def answer(self, records: list[Record], pulse: Callable[[], None]) -> Answers:
        padding_side = "left" if self.input_limit is None else "right"
        encoded = [self._encode(record, truncated=True) for record in records]
        inputs = self._tokenizer.pad(encoded, padding_side=padding_side, return_tensors="pt").to(self._device)
        with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, enabled=has_bf16(self._device)):
            if self.fitting.traits.classifies:
                logits = self._model(**inputs).logits.float()
                return Answers([self._label_of(row) for row in logits])
            generations = generation.continue_batch(self._model, self._tokenizer, inputs, self._arguments, pulse)
        texts = [generated.text for generated in generations]
        return Answers(texts, cut_off=sum(not generated.has_ended for generated in generations))

    def _encode(self, record: Record, *, truncated: bool) -> Json:
        if self.input_limit is None:
            return {"input_ids": encoding.encode_prompt(record, JobTokenizer(self._tokenizer))}
        options: Json = {"verbose": False}
        if truncated:
            options = {"truncation": True, "max_length": self.input_limit}
        if self.fitting.traits.classifies:
            return dict(self._tokenizer(record["text"], record.get("text_pair"), **options))
        return dict(self._tokenizer(record["prompt"], return_token_type_ids=False, **options))

    def _label_of(self, logits: Any) -> Any:
        config = self._model.config
        if len(logits) == 1:  # it was trained to give a score
            return float(logits)
        if config.problem_type == "multi_label_classification":
            return [config.id2label[index] for index, logit in enumerate(logits.tolist()) if logit > 0]
        return config.id2label[int(logits.argmax())]

    def _load(self, settings: Json, kind: str, config: Json, *, is_adapted: bool) -> Any:
        dtype = settings["dtype"] or self._usual_dtype(config, is_adapted)
        options: Json = {"dtype": dtype} | self._placement
        head_comes_with_adapter = is_adapted and kind == "SEQ_CLS"
        if head_comes_with_adapter:
            options |= models.classifier_options(self.trained.labels or [])
        report: Json = {}
        model_class = models.model_class(settings["class"] or adapters.AUTO_CLASSES[kind])
        model = models.load_model(model_class, settings, None, self._tokenizer, options, report)
        missing = sorted(report.get("missing_keys", ()))
        if missing and not head_comes_with_adapter:
            cause = f"{settings['name']} lacks {missing[0]}, so a {type(model).__name__} would answer at random"
            raise Failure("config_mismatch", f"{cause}; name its own class as model.class")
        text_config = model.config.get_text_config()
        if text_config.pad_token_id is None or is_adapted:
            text_config.pad_token_id = self._tokenizer.pad_token_id
        if self.trained.end_token_ids:
            model.generation_config.eos_token_id = self.trained.end_token_ids
        return model

    def _usual_dtype(self, config: Json, is_adapted: bool) -> str:
        if self._device.type == "cpu" and is_adapted:  # on a CPU, an adapter was trained beside float32 weights
            return "float32"
        saved_dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
        if saved_dtype == "float32" and has_bf16(self._device):  # training saves float32 only so that it can resume
            return "bfloat16"
        return "auto"

    def with_prompt_options(self, spec: JobSpec) -> JobSpec:
        options = self.trained.prompt_options(has_chat_template=bool(self.fitting.traits.chat_template))
        return dataclasses.replace(spec, data=options | spec.data)


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and devices.is_ampere_or_later()


def base_settings(settings: Json) -> Json:
    """The settings that name the whole model, which for an adapter is its base."""
    adapter = _read_json(settings, adapters.CONFIG)
    if adapter is None:
        return settings
    return adapters.settings_of_base(settings, adapter, TrainedWith())


def _read_json(settings: Json, name: str) -> Any:
    """A file of the model's folder, or of its repository on the hub. None if there is no such file."""
    if os.path.isdir(settings["name"]):
        return files.read_json(Path(settings["name"], name))
    try:
        path = transformers.utils.cached_file(settings["name"], name, revision=settings["revision"])
    except OSError:  # loading the model will say so, if the hub cannot be reached
        return None
    return json.loads(Path(path).read_bytes())
