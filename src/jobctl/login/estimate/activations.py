"""What autograd keeps for the backward pass, tensor by tensor as transformers' layers compute."""

from typing import NamedTuple

from jobctl.login.estimate.model import Layers
from jobctl.login.estimate.training import Batch, Training

_TILE_TOKENS, _TILE_WORDS = 4096, 32768  # of TRL's fused head
_COMPOSED = {"gelu_new": 4, "gelu_fast": 7, "quick_gelu": 2}  # tensors kept by activations that are not one kernel


class Activations(NamedTuple):
    kept: float  # from the end of the forward pass
    working: float  # on top of that, while the largest layer runs backward
    logits: float


def of(training: Training, batch: Batch) -> Activations:
    model, kept, working = training.model, 0.0, 0.0
    stream = model.hidden * (4 if training.autocasts else training.value_bytes)
    for layers in model.stacks:
        tokens = training.rows * (batch.source_length if layers.on_source else batch.length)
        layer = layer_bytes(training, layers, batch)
        kept += layers.depth * (tokens * stream if training.checkpointing else layer)
        scores = 4 * layers.heads * max(batch) * training.holds_scores
        gradients = tokens * (2 * stream + max(2 * training.value_bytes * layers.inner_width, scores))
        working = max(working, layer * training.checkpointing + gradients)
    tokens = training.rows * (batch.length + batch.source_length)
    kept += tokens * (_norm_bytes(training, model.hidden) + model.hidden * training.value_bytes)
    return Activations(kept, working, _logits_bytes(training, training.rows * batch.length))


def layer_bytes(training: Training, layers: Layers, batch: Batch) -> float:
    """All that one layer keeps without checkpointing."""
    model, size = training.model, training.value_bytes
    length = batch.source_length if layers.on_source else batch.length
    each = sum(_norm_bytes(training, width) for width in layers.norms) + _inputs_bytes(training, layers)
    # A gated part keeps the activation's result and what it multiplies, too.
    each += size * layers.inner_width * (_COMPOSED.get(model.activation, 1) + 2 * layers.gated)
    each += _experts_bytes(training, layers)
    each += model.dropout * (2 + layers.crosses) * model.hidden  # masks, of a byte each
    total = length * each + _attention_bytes(training, layers, length, length)
    if layers.crosses:
        total += _attention_bytes(training, layers, length, batch.source_length)
    # PEFT adapts experts by making a changed copy of their weights.
    adapted = [
        part for part in layers.linears if part.experts and training.adapter and part.name in training.adapter.targets
    ]
    return training.rows * total + training.weight_bytes * sum(part.weights for part in adapted)


def cast_bytes(training: Training) -> int:
    """Autocast's copies of the weights, which last until the forward pass ends. It leaves experts alone."""
    model = training.model
    if training.quantized_bits or (
        training.adapter and training.checkpointing
    ):  # it caches only those that are trained
        return 0
    linear = sum(each.depth * part.weights for each in model.stacks for part in each.linears if not part.experts)
    return 2 * (linear + (model.head or model.embedding)) * training.autocasts


def _experts_bytes(training: Training, layers: Layers) -> int:
    """Each one's result, which the router weighs. Autocast passes them over, which doubles all their tensors."""
    experts = [part for part in layers.linears if part.experts]
    results = sum(part.chosen * part.outputs for part in experts if part.reads == "expert")
    doubled = sum(part.chosen * (part.inputs * (1 + (part.reads == "expert")) + part.outputs) for part in experts)
    return training.value_bytes * (results + doubled * training.autocasts)


def _norm_bytes(training: Training, width: int) -> int:
    kind, stream = training.model.norm, 4 if training.autocasts else training.value_bytes
    if kind == "layer":
        return width * stream
    for_scale = 0 if training.adapter else 4 if kind == "rms32" else stream
    return width * (4 + for_scale + (stream if kind == "t5" and stream < 4 else 0))


def _inputs_bytes(training: Training, layers: Layers) -> int:
    """A product keeps its input only if its weights are trained."""
    adapter, size = training.adapter, training.value_bytes
    trained = [part for part in layers.linears if not adapter or part.name in adapter.targets]
    if adapter and (adapter.dropout or training.trained_bytes > size):  # each works on a copy
        return sum(part.chosen * part.inputs for part in trained) * (size + adapter.dropout)
    # These are the very tensors that attention, or a ReLU, keeps anyway.
    counted = {"source", "attended" * (not training.holds_scores)}
    counted |= {"inner"} if training.model.activation == "relu" and not training.model.dropout else set()
    widths = {
        part.name if training.autocasts or part.reads == "attended" else part.reads: part.chosen * part.inputs
        for part in trained
        if part.reads not in counted
    }
    return size * sum(widths.values())


def _attention_bytes(training: Training, layers: Layers, queries: float, keys: float) -> float:
    size, width = training.value_bytes, layers.query_width
    if training.flash:
        return 2 * size * (queries * width + keys * layers.key_width)
    # Given a mask, as for any padded batch, transformers repeats grouped keys and values for every head.
    if not training.holds_scores:
        return size * (2 * (queries + keys) * width + queries * keys)
    score = 4 + (size if size < 4 else 0) + training.model.attention_dropout
    return size * (queries + 2 * keys) * width + layers.heads * queries * keys * score


def _logits_bytes(training: Training, tokens: float) -> float:
    model = training.model
    if model.labels:
        return 0
    if training.whole_logits:  # the log-softmax, its gradient and that of the logits, in float32
        return 12 * tokens * model.vocabulary
    tile = min(tokens, _TILE_TOKENS) * min(model.vocabulary, _TILE_WORDS) * training.value_bytes
    trains_head = not training.adapter or training.adapter.trains_head
    return tile + 4 * model.hidden * (tokens + model.vocabulary * trains_head)  # gradients are summed in float32
