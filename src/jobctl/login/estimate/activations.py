"""What autograd keeps for the backward pass, tensor by tensor as transformers' layers compute."""

from typing import NamedTuple

from jobctl.login.estimate.model import Growth, Layers, Linear
from jobctl.login.estimate.training import FLOAT32_BYTES, HALF_BYTES, Batch, Training

# TRL's fused head computes the logits in tiles of this size.
_TILE_TOKENS = 4096
_TILE_WORDS = 32768
# The tensors that an activation function keeps if it is not one kernel.
_TENSORS_OF_ACTIVATION = {"gelu_new": 4, "gelu_fast": 7, "quick_gelu": 2}


class Activations(NamedTuple):
    kept_bytes: float  # from the end of the forward pass
    working_bytes: float  # on top of that, while the largest layer runs backward
    logits_bytes: float


def for_batch(training: Training, batch: Batch) -> Activations:
    model = training.model
    kept_bytes = 0.0
    working_bytes = 0.0
    for layers in model.stacks:
        tokens = training.rows * batch.length_in(layers)
        whole_layer_bytes = layer_bytes(training, layers, batch)
        input_bytes = _layer_input_bytes(training, layers, batch)
        backward_bytes = 2 * input_bytes + tokens * _widest_gradient_bytes(training, layers, batch)
        if training.checkpointing:  # each layer keeps only its input, and is computed again for the backward pass
            kept_bytes += layers.runs * input_bytes
            backward_bytes += whole_layer_bytes
        else:
            kept_bytes += layers.runs * whole_layer_bytes
        working_bytes = max(working_bytes, backward_bytes)

    kept_bytes += training.rows * _outside_layers_bytes(training, batch)
    return Activations(kept_bytes, working_bytes, _logits_bytes(training, training.rows * batch.length))


def layer_bytes(training: Training, layers: Layers, batch: Batch) -> float:
    """All that one layer keeps without checkpointing."""
    length = batch.length_in(layers)
    if layers.measured:
        row_bytes = _traced_bytes(training, layers.measured.kept_bytes, length)
        if training.adapter:  # which the trace does not have
            row_bytes += length * _inputs_bytes(training, layers)
        return training.rows * row_bytes + _adapted_experts_bytes(training, layers)

    token_bytes = (
        sum(_norm_bytes(training, width) for width in layers.norms)
        + _inputs_bytes(training, layers)
        + _feed_forward_bytes(training, layers)
        + _experts_bytes(training, layers)
        + _dropout_bytes(training, layers)
    )
    row_bytes = length * token_bytes + _attention_bytes(training, layers, length, length)
    if layers.crosses:
        row_bytes += _attention_bytes(training, layers, length, batch.source_length)
    return training.rows * row_bytes + _adapted_experts_bytes(training, layers)


def cast_bytes(training: Training) -> int:
    """Autocast's copies of the weights, which last until the forward pass ends. It leaves experts alone."""
    if not training.autocasts or training.quantized_bits:
        return 0
    if training.adapter and training.checkpointing:  # autocast caches only the weights that are trained
        return 0
    model = training.model
    return HALF_BYTES * (model.dense_weights + (model.head or model.embedding))


def _layer_input_bytes(training: Training, layers: Layers, batch: Batch) -> float:
    length = batch.length_in(layers)
    if layers.measured:
        return training.rows * _traced_bytes(training, layers.measured.input_bytes, length)
    return training.rows * length * training.model.hidden * training.residual_bytes


def _traced_bytes(training: Training, by_way: dict[str, Growth], length: float) -> float:
    """A row's bytes, by the traced pass that is like this training."""
    if not training.half:
        precision = "float32"
    elif training.autocasts:
        precision = "mixed"
    elif training.engine == "deepspeed":
        precision = "bfloat16"
    else:
        precision = "autocast"
    tuning = "frozen" if training.adapter else "trained"
    growth = by_way[f"{precision} {tuning}"]
    if training.flash:  # which keeps neither masks nor scores
        growth = growth._replace(per_pair=0)
    return growth.at(length)


def _outside_layers_bytes(training: Training, batch: Batch) -> float:
    """A row's tensors before the first layer and after the last."""
    model = training.model
    head_input_bytes = batch.total_length * model.hidden * training.value_bytes
    if model.outside_layers:
        return head_input_bytes + _traced_bytes(training, model.outside_layers.kept_bytes, max(batch))
    return head_input_bytes + batch.total_length * _norm_bytes(training, model.hidden)


def _widest_gradient_bytes(training: Training, layers: Layers, batch: Batch) -> float:
    """A token's gradients in the feed-forward part or in the attention scores, whichever are larger."""
    if layers.measured:
        length = batch.length_in(layers)
        return 2 * _traced_bytes(training, layers.measured.widest_bytes, length) / length
    feed_forward_bytes = 2 * training.value_bytes * layers.inner_width
    if not training.holds_scores:
        return feed_forward_bytes
    scores_bytes = FLOAT32_BYTES * layers.heads * max(batch.length, batch.source_length)
    return max(feed_forward_bytes, scores_bytes)


def _feed_forward_bytes(training: Training, layers: Layers) -> int:
    """A token's tensors around the activation function."""
    tensors = _TENSORS_OF_ACTIVATION.get(training.model.activation, 1)
    if layers.gated:
        tensors += 2  # the activation's result, and what it multiplies
    return training.value_bytes * layers.inner_width * tensors


def _dropout_bytes(training: Training, layers: Layers) -> int:
    """A token's dropout masks, at a byte for each value."""
    if not training.model.dropout:
        return 0
    masks = 2
    if layers.crosses:
        masks += 1
    return masks * training.model.hidden


def _experts_bytes(training: Training, layers: Layers) -> int:
    """A token's result from each chosen expert, which the router weighs."""
    values = 0
    for linear in layers.expert_linears:
        is_down_projection = linear.reads == "expert"
        if is_down_projection:
            values += linear.chosen * linear.outputs
        if training.autocasts:  # it passes experts over, which doubles all their tensors
            values += linear.chosen * (linear.inputs + linear.outputs)
            if is_down_projection:
                values += linear.chosen * linear.inputs
    return training.value_bytes * values


def _adapted_experts_bytes(training: Training, layers: Layers) -> int:
    """The changed copy of the experts' weights, by which PEFT adapts them."""
    if not training.adapter:
        return 0
    weights = sum(linear.weights for linear in layers.expert_linears if linear.name in training.adapter.targets)
    return training.weight_bytes * weights


def _norm_bytes(training: Training, width: int) -> int:
    """A token's tensors in one norm."""
    kind = training.model.norm
    if kind == "layer":
        return width * training.residual_bytes
    value_bytes = FLOAT32_BYTES
    if not training.adapter:  # the scale is trained, and needs what it multiplied
        if kind == "rms32":
            value_bytes += FLOAT32_BYTES
        else:
            value_bytes += training.residual_bytes
    if kind == "t5" and training.residual_bytes < FLOAT32_BYTES:
        value_bytes += training.residual_bytes
    return width * value_bytes


def _inputs_bytes(training: Training, layers: Layers) -> int:
    """A token's inputs to the layer's products. A product keeps its input only if its weights are trained."""
    adapter = training.adapter
    trained = [linear for linear in layers.linears if not adapter or linear.name in adapter.targets]
    if adapter and (adapter.dropout or training.trained_bytes > training.value_bytes):  # each works on a copy
        value_bytes = training.value_bytes
        if adapter.dropout:
            value_bytes += 1  # the mask
        return sum(linear.chosen * linear.inputs for linear in trained) * value_bytes

    counted_elsewhere = _inputs_kept_anyway(training)
    width_of_tensor = {
        _input_tensor(training, linear): linear.chosen * linear.inputs
        for linear in trained
        if linear.reads not in counted_elsewhere
    }
    return training.value_bytes * sum(width_of_tensor.values())


def _inputs_kept_anyway(training: Training) -> set[str]:
    """The inputs of products that are the very tensors which attention, or a ReLU, keeps."""
    inputs = {"source", "kept"}  # the second is a trace's name for all such
    if not training.holds_scores:
        inputs.add("attended")
    if training.model.activation == "relu" and not training.model.dropout:
        inputs.add("inner")
    return inputs


def _input_tensor(training: Training, linear: Linear) -> str:
    """A name that two products share only if they keep one copy of their input between them."""
    if training.autocasts or linear.reads == "attended":
        return linear.name
    return linear.reads


def _attention_bytes(training: Training, layers: Layers, queries: float, keys: float) -> float:
    """A row's tensors in one attention block, for these numbers of tokens."""
    value_bytes = training.value_bytes
    width = layers.query_width
    if training.flash:
        return 2 * value_bytes * (queries * width + keys * layers.key_width)
    # Given a mask, as for any padded batch, transformers repeats grouped keys and values for every head.
    if not training.holds_scores:
        mask_values = queries * keys
        return value_bytes * (2 * (queries + keys) * width + mask_values)

    score_bytes = FLOAT32_BYTES
    if training.half:
        score_bytes += HALF_BYTES
    if training.model.attention_dropout:
        score_bytes += 1  # the mask
    scores = layers.heads * queries * keys
    return value_bytes * (queries + 2 * keys) * width + scores * score_bytes


def _logits_bytes(training: Training, tokens: float) -> float:
    model = training.model
    if model.labels:
        return 0
    if training.whole_logits:  # the log-softmax, its gradient and that of the logits
        return 3 * FLOAT32_BYTES * tokens * model.vocabulary
    tile_bytes = min(tokens, _TILE_TOKENS) * min(model.vocabulary, _TILE_WORDS) * training.value_bytes
    gradient_rows = tokens
    if not training.adapter or training.adapter.trains_head:
        gradient_rows += model.vocabulary
    return tile_bytes + FLOAT32_BYTES * model.hidden * gradient_rows  # gradients are summed in float32
