"""Weights, gradients and optimizer states: their bytes on a GPU, on a host, and in a checkpoint."""

from typing import NamedTuple

from jobctl.login.estimate.training import FLOAT32_BYTES, HALF_BYTES, Training

# With the constants that bitsandbytes keeps for each block.
_QUANTIZED_BYTES = {4: 0.516, 8: 1.0}


class States(NamedTuple):
    """Bytes on one GPU, except for `offloaded`."""

    weights: float
    gradients: float
    stepping: float  # only while the optimizer steps, such as DeepSpeed's float32 copy of the gradients
    optimizer: float
    reference: float
    offloaded: float  # over all hosts

    @property
    def on_gpu(self) -> float:
        return self.weights + self.gradients + self.stepping + self.optimizer + self.reference


def for_training(training: Training) -> States:
    return _shard(_offload(_unsharded(training), training), training)


def weights_bytes(training: Training) -> float:
    """The whole model and its adapter. bitsandbytes leaves embeddings and experts as they are."""
    model = training.model
    total_bytes: float = model.parameters * training.weight_bytes
    if training.adapter:
        total_bytes += training.all_trained_bytes
    if training.quantized_bits:
        saved_per_weight = training.weight_bytes - _QUANTIZED_BYTES[training.quantized_bits]
        total_bytes -= model.dense_weights * saved_per_weight
    return total_bytes


def checkpoint_bytes(training: Training, *, resumable: bool) -> float:
    trained_bytes = float(training.all_trained_bytes)
    if not resumable:
        return trained_bytes
    # FSDP, and DeepSpeed below stage 3, write the weights once more in their own format.
    if training.engine == "fsdp" or (training.engine == "deepspeed" and training.stage < 3):
        trained_bytes *= 2
    return trained_bytes + _optimizer_bytes(training, saved=True)


def _unsharded(training: Training) -> States:
    reference_bytes = 0.0
    if training.reference == "copy":
        reference_bytes = training.model.parameters * training.weight_bytes
    return States(
        weights=weights_bytes(training),
        gradients=training.all_trained_bytes,
        stepping=_stepping_bytes(training),
        optimizer=_optimizer_bytes(training),
        reference=reference_bytes,
        offloaded=0,
    )


def _offload(held: States, training: Training) -> States:
    if training.offloads_optimizer:
        host_gradients_bytes = FLOAT32_BYTES * training.trained
        held = held._replace(offloaded=held.optimizer + host_gradients_bytes, optimizer=0, stepping=0)
        if training.stage >= 2:
            held = held._replace(gradients=0)
    if training.offloads_weights:
        held = held._replace(offloaded=held.offloaded + held.weights + held.reference, weights=0, reference=0)
    return held


def _shard(held: States, training: Training) -> States:
    ranks = training.ranks
    if training.stage >= 1:
        held = held._replace(optimizer=held.optimizer / ranks, stepping=held.stepping / ranks)
    if training.stage >= 2:
        held = held._replace(gradients=held.gradients / ranks)
    if training.stage == 3:
        held = held._replace(weights=held.weights / ranks + _gathered_bytes(training), reference=held.reference / ranks)
    return held


def _stepping_bytes(training: Training) -> float:
    is_deepspeed = training.engine == "deepspeed"
    per_weight_bytes = 0
    if training.is_zero3 and training.half:  # it converts the gradients a group at a time
        per_weight_bytes += HALF_BYTES
    elif is_deepspeed and training.half:
        per_weight_bytes += FLOAT32_BYTES
    if not training.fused:  # a copy of one moment
        per_weight_bytes += _optimizer_value_bytes(training)
    return training.trained * per_weight_bytes


def _optimizer_value_bytes(training: Training) -> int:
    """The size of one moment. DeepSpeed steps in float32, and torch in the weights' own type."""
    if training.engine == "deepspeed":
        return FLOAT32_BYTES
    return training.trained_bytes


def _optimizer_bytes(training: Training, *, saved: bool = False) -> float:
    """The moments and DeepSpeed's float32 copy of the weights, in memory or, if `saved`, in a checkpoint."""
    per_weight_bytes = training.moment_bytes
    if per_weight_bytes is None:  # AdamW's two moments
        per_weight_bytes = 2 * _optimizer_value_bytes(training)
    copy_is_saved = training.half or training.stage > 0
    if training.engine == "deepspeed" and (copy_is_saved or not saved):
        per_weight_bytes += FLOAT32_BYTES
    return training.trained * per_weight_bytes


def _gathered_bytes(training: Training) -> float:
    """Whole weights and their gradients: of a module under ZeRO-3; of two layers and the embeddings under FSDP."""
    model = training.model
    if training.engine == "deepspeed":
        return 2 * training.value_bytes * model.largest_module
    if training.ranks == 1:
        return 0
    layer_parameters = max(layers.parameters for layers in model.stacks)
    values = model.embedding + model.head + 2 * layer_parameters
    if not training.adapter:
        values += layer_parameters  # one layer's gradients
    return training.value_bytes * values
