"""Computing a padded batch flat, for a trainer that needs its results row by row, as DPO's does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from jobctl.core.examples.encoding import IGNORED
from jobctl.core.store.files import Json


@contextlib.contextmanager
def unpadded(models: list[Any], inputs: Json, flat_inputs: Json) -> Iterator[None]:
    """A block in which the models take `flat_inputs` in place of `inputs`, and answer in the shape of `inputs`.

    It is for TRL's fused head, whose results have a value for each position but the last.
    """
    is_real = inputs["attention_mask"].bool()
    is_first = flat_inputs["position_ids"] == 0

    def flatten(_: Any, args: Any, kwargs: Json) -> tuple[Any, Json]:
        labels = kwargs["labels"][is_real].unsqueeze(0).masked_fill(is_first, IGNORED)
        others = {name: value for name, value in kwargs.items() if name != "attention_mask"}
        return args, others | flat_inputs | {"labels": labels}

    def pad(_: Any, __: Any, output: Any) -> Any:
        for name, values in list(output.items()):
            if isinstance(values, torch.Tensor) and values.shape == is_first[:, 1:].shape:
                # Each value is of the next token, so a row's last position has none.
                of_later_tokens = values[~is_first[:, 1:]]
                output[name] = values.new_zeros(is_real[:, 1:].shape).masked_scatter(is_real[:, 1:], of_later_tokens)
        return output

    with contextlib.ExitStack() as hooks:
        for model in models:
            hooks.enter_context(model.register_forward_pre_hook(flatten, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(pad))
        yield


def rows_of(inputs: Json) -> list[Json]:
    """The examples of a batch that is padded on the right."""
    lengths = inputs["attention_mask"].sum(dim=1).tolist()
    return [{"input_ids": ids[:length]} for ids, length in zip(inputs["input_ids"].tolist(), lengths, strict=True)]
