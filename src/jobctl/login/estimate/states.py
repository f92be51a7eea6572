"""Weights, gradients and optimizer states: their bytes on a GPU, on a host, and in a checkpoint."""

from typing import NamedTuple

from jobctl.login.estimate.training import Training

# With the constants that bitsandbytes keeps for each block.
_QUANTIZED_BYTES = {4: 0.516, 8: 1.0}


class States(NamedTuple):
    """On one GPU, but for the last."""

    weights: float
    gradients: float
    stepping: float  # only while the optimizer steps, such as DeepSpeed's float32 copy of the gradients
    optimizer: float
    reference: float
    offloaded: float  # over all hosts

    @property
    def on_gpu(self) -> float:
        return self.weights + self.gradients + self.stepping + self.optimizer + self.reference


def of(training: Training) -> States:
    model, ranks, stage, trained = training.model, training.ranks, training.stage, training.trained
    weights, gradients = weights_bytes(training), float(trained * training.trained_bytes)
    reference = float(model.parameters * training.weight_bytes * (training.reference == "copy"))
    optimizer, stepping, offloaded = _optimizer_bytes(training), 0.0, 0.0
    if training.engine == "deepspeed" and training.half:
        stepping = trained * (2 if stage == 3 else 4)  # ZeRO-3 converts a group at a time
    if not training.fused:
        stepping += trained * (4 if training.engine == "deepspeed" else training.trained_bytes)
    if training.offloads_optimizer:
        offloaded = optimizer + 4 * trained
        optimizer, stepping, gradients = 0, 0, 0 if stage >= 2 else gradients
    if training.offloads_weights:
        offloaded, weights, reference = offloaded + weights + reference, 0, 0
    if stage >= 1:
        optimizer, stepping = optimizer / ranks, stepping / ranks
    if stage >= 2:
        gradients /= ranks
    if stage == 3:
        weights, reference = weights / ranks + _gathered_bytes(training), reference / ranks
    return States(weights, gradients, stepping, optimizer, reference, offloaded)


def weights_bytes(training: Training) -> float:
    """Of the whole model and its adapter. bitsandbytes leaves embeddings and experts as they are."""
    model, size = training.model, training.weight_bytes
    total: float = model.parameters * size + (training.trained * training.trained_bytes if training.adapter else 0)
    if training.quantized_bits:
        linear = sum(each.depth * part.weights for each in model.stacks for part in each.linears if not part.experts)
        total -= linear * (size - _QUANTIZED_BYTES[training.quantized_bits])
    return total


def checkpoint_bytes(training: Training, *, resumable: bool) -> float:
    weights = float(training.trained * training.trained_bytes)
    if not resumable:
        return weights
    # FSDP, and DeepSpeed below stage 3, write the weights once more in their own format.
    again = training.engine == "fsdp" or (training.engine == "deepspeed" and training.stage < 3)
    return weights * (1 + again) + _optimizer_bytes(training, saved=True)


def _optimizer_bytes(training: Training, *, saved: bool = False) -> float:
    """DeepSpeed steps a float32 copy of the weights. torch keeps the moments in the weights' own type."""
    deepspeed = training.engine == "deepspeed"
    moments = training.moment_bytes
    if moments is None:
        moments = 8 if deepspeed else 2 * training.trained_bytes
    return training.trained * (moments + 4 * (deepspeed and (training.half or training.stage > 0 or not saved)))


def _gathered_bytes(training: Training) -> float:
    """Whole weights and their gradients: of a module under ZeRO-3; of two layers and the embeddings under FSDP."""
    model, size = training.model, training.value_bytes
    if training.engine == "deepspeed":
        return 2 * size * model.largest_module
    if training.ranks == 1:
        return 0
    layer = max(each.parameters for each in model.stacks)
    return size * (model.embedding + model.head + layer * (2 if training.adapter else 3))
