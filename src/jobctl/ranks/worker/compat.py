"""The one way to patch another library, or to use a private name of one.

Each function fails at once if its target is gone. A patch would else do nothing, unseen, and the run would be wrong.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from jobctl.ranks.failure import Failure


def require(owner: Any, *names: str) -> None:
    """Fails unless `owner` has each of the names."""
    for name in names:
        if not hasattr(owner, name):
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            raise unsupported(f"{owner_name} has no {name}")


def get(owner: Any, name: str) -> Any:
    """An attribute that the library does not promise to keep."""
    require(owner, name)
    return getattr(owner, name)


def replace(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute that the library already has."""
    require(owner, name)
    setattr(owner, name, value)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Replaces attributes for the length of the block."""
    from unittest import mock  # slow to import

    require(owner, *values)
    with mock.patch.multiple(owner, **values):
        yield


def unsupported(fact: str) -> Failure:
    return Failure(
        "config_mismatch",
        f"{fact} in the installed version, so jobctl cannot train correctly with it; "
        "install the versions in jobctl's constraints.txt, or upgrade jobctl",
    )


def not_gathering(accelerator: Any) -> Any:
    """A block in which a trainer's figures are this rank's alone."""
    return replaced(accelerator, gather=_as_it_is, gather_for_metrics=_as_it_is)


def _as_it_is(tensor: Any) -> Any:
    return tensor


def parameter_count(weight: Any) -> int:
    """The number of parameters that the tensor stands for."""
    if getattr(weight, "ds_numel", None):  # ZeRO-3 keeps only a shard in the tensor
        return int(weight.ds_numel)
    if type(weight).__name__ == "Params4bit":  # bitsandbytes keeps two in a byte
        return 2 * int(weight.numel())
    return int(weight.numel())


def keep_4bit_layers_trainable(model: Any) -> None:
    """On some CPUs, bitsandbytes repacks a layer at its first pass in eval mode. No gradient passes through it then."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # older versions never repack
            module.support_avx512bf16_for_cpu = False


def forget_zero3_trace(trainer: Any) -> None:
    """Call after forward passes that are unlike training's.

    ZeRO-3 prefetches the weights that the last passes used. TRL's fused head fails if the head is among them.
    """
    if not trainer.is_deepspeed_enabled or trainer.deepspeed.zero_optimization_stage() != 3:
        return
    coordinator = get(trainer.deepspeed.optimizer, "parameter_offload").get_param_coordinator()
    if not coordinator.is_invalid_trace():
        get(coordinator, "_invalidate_trace")()
