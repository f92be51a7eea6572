"""The order of the rows under the samplers that go by length. Left alone, both resume on the wrong rows."""

from typing import Any

import torch

from jobctl.ranks.worker import arguments, compat

_BY_LENGTH = ("batch_rebalance", "group_by_length")


def set_epoch(sampler: Any, args: Any, epoch: int) -> None:
    """Makes the order depend on the seed and the epoch alone."""
    if sampler is None or getattr(args, "train_sampling_strategy", None) not in _BY_LENGTH:
        return
    seed = arguments.data_seed(args)
    kind = type(sampler).__name__
    if kind == "BatchRebalanceSampler":  # the trainer gives it no seed, and after a restart no epoch
        compat.replace(sampler, "seed", seed)
        sampler.set_epoch(epoch)
    elif kind == "LengthGroupedSampler":  # it would draw from the generator that dropout uses
        compat.replace(sampler, "generator", torch.Generator().manual_seed(seed + epoch))
    elif type(sampler).__module__.startswith("transformers."):
        raise compat.unsupported(f"train_sampling_strategy has the sampler {kind}")
