"""The user's own parts of a trainer, which the experiment names under `trainer`."""

import inspect
from typing import Any

from jobctl.core.catalog import references
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure


def trainer_class(parts: Json, usual_class: type) -> Any:
    """trainer.class, or else the task's usual class."""
    if not parts.get("class"):
        return usual_class
    users_class = references.load(parts["class"])
    if not inspect.isclass(users_class) or not issubclass(users_class, usual_class):
        raise Failure("config_mismatch", f"trainer.class must be a subclass of {usual_class.__name__}")
    return users_class


def collator(parts: Json, processor: Any) -> Any:
    """trainer.collator. A class is built with the processor, and a function is used as it is."""
    class_or_function: Any = references.load(parts["collator"])
    is_class: bool = inspect.isclass(class_or_function)
    if is_class:
        return class_or_function(processor)
    return class_or_function


def loss_function(parts: Json) -> Any:
    return references.load(parts["loss"])


def callbacks(parts: Json) -> list[Any]:
    """trainer.callbacks, each built with the options beside its name."""
    built = []
    for entry in parts.get("callbacks", []):
        callback = references.load(entry["name"], "callbacks")
        if callable(callback):
            options = {name: value for name, value in entry.items() if name != "name"}
            callback = callback(**options)
        built.append(callback)
    return built
