"""Rows laid end to end in one sequence: the attention that keeps them apart, and a probe that shows that it does."""

import contextlib
import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jobctl.core.data import Record
from jobctl.core.debug_log import passing_over
from jobctl.core.store.files import Json
from jobctl.ranks.worker import compat, devices

_NAME = "jobctl_flat"
_SDPA = "sdpa"  # the only attention that it stands in for
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_PROBE_TOKENS = 12
# Of the logits, between two kernels that compute the same thing.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2


class Kernel(enum.Enum):
    OWN = "FlashAttention"  # the model's, which reads the rows' bounds from the batch
    VARIABLE_LENGTH = "torch's variable-length attention"
    ROW_BY_ROW = "SDPA, row by row"


@dataclass(frozen=True)
class _Layout:
    """What a layer gets in place of a mask, which over a whole flat sequence would take its length squared."""

    kernel: Kernel
    lengths: list[int]
    bounds: Any  # the lengths' running sum, on the device
    window: int | None  # of a sliding layer


def collate(rows: list[Record], multiple: int | None = None) -> Json:
    """The rows end to end. With `multiple`, one more row of padding rounds their length up to that."""
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling  # which the plain trainers never need

    return dict(DataCollatorForLanguageModeling(0, padding_free=True, pad_to_multiple_of=multiple)(rows))


def lengths_in(batch: Json) -> list[int]:
    """The rows of a flat batch. Call while it is still on the CPU."""
    (positions,) = batch["position_ids"]
    starts = (positions == 0).nonzero().flatten().tolist()
    return [end - start for start, end in itertools.pairwise([*starts, len(positions)])]


@contextlib.contextmanager
def attending(models: list[Any], kernel: Kernel, lengths: list[int], device: Any) -> Iterator[None]:
    """A block in which the models take a flat batch. It must cover the backward pass, which may compute again."""
    if kernel is Kernel.OWN:
        yield
        return
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

    def make_layout(local_size: int | None = None, **_: Any) -> _Layout:
        return _Layout(kernel, lengths, bounds, local_size)

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, make_layout)
    configs = [extract_model_from_parallel(model).config.get_text_config() for model in models]
    try:
        for config in configs:
            compat.replace(config, "_attn_implementation", _NAME)
        yield
    finally:
        for config in configs:
            compat.replace(config, "_attn_implementation", _SDPA)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: _Layout, **options: Any) -> tuple[Any, None]:
    """The tensors are 1 × heads × tokens × width. The result is 1 × tokens × heads × width."""
    layout = attention_mask
    is_window_felt = layout.window is not None and max(layout.lengths) > layout.window
    if layout.kernel is Kernel.VARIABLE_LENGTH and not is_window_felt and not options.get("dropout"):
        return _in_one_kernel(query, key, value, layout, options.get("scaling")), None

    outputs = []
    by_row = [tensor.split(layout.lengths, dim=2) for tensor in (query, key, value)]
    for length, row_query, row_key, row_value in zip(layout.lengths, *by_row, strict=True):
        mask = _window_mask(length, layout.window, query.device)
        output, _ = sdpa_attention_forward(module, row_query, row_key, row_value, mask, **options)
        outputs.append(output)
    return torch.cat(outputs, dim=1), None


def _window_mask(length: int, window: int | None, device: Any) -> Any:
    """None where plain causal attention does the same."""
    if window is None or length <= window:
        return None
    everything = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
    return everything.tril().triu(1 - window)


def _in_one_kernel(query: Any, key: Any, value: Any, layout: _Layout, scale: float | None) -> Any:
    from torch.nn.attention.varlen import varlen_attn  # an older torch has none, which the probe finds

    # Under autocast the rotary embedding leaves queries and keys in float32.
    by_token = [tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
    most = max(layout.lengths)
    causal = (-1, 0)
    output: Any = varlen_attn(
        *by_token, layout.bounds, layout.bounds, most, most, scale=scale, window_size=causal, enable_gqa=True
    )
    return output.unsqueeze(0)


def kernels_to_try(model: Any, args: Any) -> list[Kernel]:
    """The fastest first. Empty for a model that mixes tokens by other means than attention."""
    config = model.config.get_text_config()
    has_other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if has_other_layers or args.torch_compile:
        return []
    implementation = compat.get(config, "_attn_implementation") or ""
    if "flash" in implementation:
        return [Kernel.OWN]
    if implementation != _SDPA:
        return []
    if args.device.type == "cuda" and _is_in_half(args) and devices.is_ampere_or_later():
        return [Kernel.VARIABLE_LENGTH, Kernel.ROW_BY_ROW]
    return [Kernel.ROW_BY_ROW]


def keeps_rows_apart(trainer: Any, kernel: Kernel) -> bool:
    """Whether a row has the same logits alone, and after each of two other rows. Call on every rank."""
    model = trainer.model_wrapped
    device = trainer.args.device
    row, one, another = _probe_rows(trainer.model)

    def logits_from(start: int, batch: Json) -> Any:
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        with trainer.accelerator.autocast():
            logits = model(**send_to_device(inputs, device), use_cache=False).logits
        return logits[0, start : start + _PROBE_TOKENS].float()

    def logits_after(neighbour: Record) -> Any:
        batch = collate([neighbour, row])
        with attending([trainer.model], kernel, lengths_in(batch), device):
            return logits_from(_PROBE_TOKENS, batch)

    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), passing_over(Exception):  # a model that cannot take a flat batch may raise anything
            alone = logits_from(0, {"input_ids": torch.tensor([row["input_ids"]])})
            after_one = logits_after(one)
            after_another = logits_after(another)
            # The shapes are the same, so nothing but a leak can move even one bit.
            return torch.equal(after_one, after_another) and _is_close(after_one, alone, trainer.args)
        return False
    finally:
        model.train(was_training)


def _probe_rows(model: Any) -> list[Record]:
    vocabulary = model.config.get_text_config().vocab_size
    own_draws = torch.Generator().manual_seed(0)
    # From the middle of the vocabulary, since its ends hold the special tokens.
    tokens = torch.randint(vocabulary // 4, vocabulary // 2, (3, _PROBE_TOKENS), generator=own_draws)
    return [{"input_ids": ids} for ids in tokens.tolist()]


def _is_close(logits: Any, expected: Any, args: Any) -> bool:
    tolerance = _HALF_TOLERANCE if _is_in_half(args) else _FLOAT32_TOLERANCE
    errors = (logits - expected).norm(dim=-1)
    spreads = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return bool(errors.mean() <= tolerance * spreads.mean())


def _is_in_half(args: Any) -> bool:
    return bool(args.bf16 or args.fp16)
