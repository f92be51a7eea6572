"""A task's model: loading it, giving it an adapter, and merging that."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

from jobctl.core.store import checkpoints
from jobctl.core.store.files import Json
from jobctl.core.store.spec import JobSpec
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import adapters, fsdp, heartbeats, models, precision, with_unsloth


def chosen_dtype(settings: Json, spec: JobSpec) -> str | None:
    """The user's type for the weights: model.dtype, or the same among training.model_init_kwargs."""
    dtype: str | None = settings["dtype"] or _model_init_kwargs(spec).get("dtype")
    return dtype


def _model_init_kwargs(spec: JobSpec) -> Json:
    return spec.training.get("model_init_kwargs") or {}


@dataclass
class ModelLoader:
    context: RankContext
    args: Any  # the trainer's
    settings: Json  # the spec's `model`
    processor: Any
    adapter_type: str  # PEFT's task type, which also chooses the Auto class
    task_options: Json  # for from_pretrained
    placement: Json  # the same; empty unless the model is spread over several GPUs
    with_images: bool
    is_training: bool
    loading_report: Json = field(default_factory=dict)  # in a smoke test, which weights did not load

    def load(self, checkpoint: Path | None) -> Any:
        """The checkpoint's model, or without one the model that the run starts from."""
        transformers.set_seed(self.args.seed)  # for weights that the model's files lack
        frozen = self.settings["lora"] is not None
        dtype = precision.loading_dtype(self.args, self._chosen_dtype, frozen=frozen, is_training=self.is_training)
        if self._uses_unsloth and checkpoint is None:
            model = with_unsloth.load_model(self.settings, dtype, getattr(self.args, "max_length", None))
            return models.with_room_for(model, self._tokenizer)
        with fsdp.loading_on_every_rank():
            return self._load(self.settings, checkpoint, self._tokenizer, {"dtype": dtype} | self.placement)

    def prepare_adapter(self, model: Any, checkpoint: Path | None) -> tuple[Any, Any]:
        """The model, and the config of the adapter that it still needs. That is None without LoRA, and for Unsloth."""
        if self.settings["lora"] is None:
            return model, None
        if checkpoint and not self._uses_unsloth:
            return model, adapters.saved_config(checkpoint)
        lora = adapters.arguments_for(model, self.settings, self._tokenizer)
        if self._uses_unsloth:
            return with_unsloth.with_adapter(model, lora, self.args.seed), None
        return model, adapters.new_config(lora, self.adapter_type, models.commit_of(self.settings))

    def merge(self, folder: Path, draft: Path | None = None) -> None:
        """Writes the whole model beside a checkpoint's adapter. Call on one rank."""
        settings = self.settings | {"quantization": None, "attn_implementation": None}

        def load_base(tokenizer: Any) -> Any:
            return self._load(settings, None, tokenizer, {"dtype": self._chosen_dtype or "auto"})

        with heartbeats.while_busy(self.context.journal.pulse):
            adapters.merge(folder, load_base, self.processor, folder / checkpoints.MERGED, draft)

    @property
    def _tokenizer(self) -> Any:
        return models.tokenizer_of(self.processor)

    @property
    def _uses_unsloth(self) -> bool:
        return bool(self.settings["unsloth"]) and self.is_training

    @property
    def _chosen_dtype(self) -> str | None:
        return chosen_dtype(self.settings, self.context.spec)

    def _load(self, settings: Json, checkpoint: Path | None, tokenizer: Any, options: Json) -> Any:
        spec = self.context.spec
        options = self.task_options | _model_init_kwargs(spec) | options
        report = None
        if spec.mode == "smoke":
            report = self.loading_report
        return models.load_model(self._model_class(), settings, checkpoint, tokenizer, options, report)

    def _model_class(self) -> Any:
        if self.settings["class"]:
            return models.model_class(self.settings["class"])
        if self.with_images:
            return models.model_class(models.AUTO_CLASS_WITH_IMAGES)
        return models.model_class(adapters.AUTO_CLASSES[self.adapter_type])
