"""A model that is another run's adapter is merged, and trained on as a whole."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jobctl.core.store import files, trained_with
from jobctl.core.store.files import Json
from jobctl.core.store.trained_with import TrainedWith
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import adapters, heartbeats, models, ranks


def merged_settings(
    settings: Json, context: RankContext, adapter_type: str, model_options: Callable[[], Json], *, with_images: bool
) -> Json:
    """The task's settings, naming the merged model if there is one."""
    adapter = Path(settings["name"] or "")
    if not adapter.is_absolute():  # a name on the hub
        return settings
    config = files.read_json(adapter / adapters.CONFIG)
    if not config:
        return settings
    target = context.run.merged_base_dir

    def load_base(tokenizer: Any) -> Any:
        trained = files.read_as(TrainedWith, adapter / trained_with.FILE) or TrainedWith()
        class_name = adapters.AUTO_CLASSES.get(config["task_type"], "AutoModel")
        if with_images:
            class_name = models.AUTO_CLASS_WITH_IMAGES
        options: Json = {}
        if trained.labels:
            options = models.classifier_options(trained.labels)
        elif config["task_type"] == adapter_type:
            options = model_options()
        as_trained = settings | {"config": None, "quantization": None, "attn_implementation": None}
        base = adapters.settings_of_base(as_trained, config, trained)
        return models.load_model(models.model_class(class_name), base, None, tokenizer, options | {"dtype": "auto"})

    def merge() -> None:
        if not target.exists():
            processor = models.load_processor(settings, adapter, with_images=with_images)
            with heartbeats.while_busy(context.journal.pulse):
                adapters.merge(adapter, load_base, processor, target)

    ranks.on_first(merge)
    return settings | {"name": str(target), "revision": None}
