"""What the hook shares with `jobctl.attach` and the built-in tasks: curves, and ending a `train()` without a step."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from jobctl.ranks.session.journal import Journal

_CPU_TAG_PRIORITY = 11  # just after torch's own for "cpu"


class AlreadyTrained(Exception):
    """Ends a resumed `train()` that has nothing left to do. The Trainer would train one more step."""


def log_curves(journal: Journal, step: int, logs: dict[str, Any]) -> dict[str, float]:
    """Adds one of the Trainer's logs to the run's curves, and returns its numbers. Empty unless it is of training."""
    if "loss" not in logs:
        return {}
    numbers = {name: value for name, value in logs.items() if isinstance(value, float)}
    journal.log(step, numbers | {"loss": float(logs["loss"])})
    return numbers


@functools.cache
def let_torch_load_checkpoints() -> None:
    """Older transformers cannot load their own checkpoints on a newer torch."""
    torch: Any = importlib.import_module("torch")
    numpy: Any = importlib.import_module("numpy")
    if hasattr(torch.serialization, "add_safe_globals"):  # for numpy's part of rng_state.pth
        rebuild_array = numpy.empty(0).__reduce__()[0]
        torch.serialization.add_safe_globals([rebuild_array, numpy.ndarray, numpy.dtype, type(numpy.dtype("uint32"))])
    # Several ranks on CPUs load the optimizer to "cpu:0", which torch does not know.
    torch.serialization.register_package(_CPU_TAG_PRIORITY, _no_tag, _on_numbered_cpu)


def _no_tag(_: Any) -> None:
    return None


def _on_numbered_cpu(storage: Any, location: str) -> Any:
    if location.startswith("cpu:"):
        return storage
    return None
