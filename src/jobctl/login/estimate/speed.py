"""The time of a step: arithmetic, memory traffic, Python's own pace, and what ranks and hosts exchange.

The constants were set with the published runs that docs/estimate.md marks as seen.
"""

from jobctl.login.estimate import activations, states
from jobctl.login.estimate.gpus import Gpu
from jobctl.login.estimate.training import Batch, Training

NETWORK_GBIT = 200  # for each node, unless the profile says
_PEAK_REACHED = 0.65  # by large matrix products
_FP32_REACHED = 0.85  # without tensor cores, which are harder to keep busy
_ATTENTION_SPEED = 0.77  # against such products
_MEMORY_REACHED = 0.75
_TRAFFIC = 4  # bytes moved in one pass through a layer, for each byte that the layer keeps
_LAUNCH_S = 0.001  # for a matrix's kernels and their neighbours', forward and back, however small the batch
_ZERO3_LAUNCH_S = 0.002  # more, for its hooks
_DECODE_S = 0.001  # for a layer and a token, in transformers' `generate`
_VLLM_DECODE_S = 0.0002
_OFFLOADED_S = 2e-9  # for a weight and a step: CPUAdam, and the copies to and from the host
_HIDDEN_SHARE = 0.5  # of the exchanges, behind computing
_NETWORK_REACHED = 0.8
_PCIE_GB_S = 12


def step_s(training: Training, usual: Batch, gpu: Gpu, network_gbit: float = NETWORK_GBIT) -> float:
    """One optimizer step, less any generating."""
    passes = 3 + training.checkpointing + bool(training.reference)  # a backward pass is two
    products = passes - bool(training.adapter)  # frozen weights need no gradient
    computing = _computing_s(training, usual, gpu, products, passes)
    matrices = sum(each.depth * len(each.linears) for each in training.model.stacks)
    hooked = training.engine == "deepspeed" and training.stage == 3
    launching = matrices * (_LAUNCH_S + _ZERO3_LAUNCH_S * hooked) * passes / 4
    micro, exchanged = max(computing, launching), _link_s(training, gpu, network_gbit)
    gradients, weights = training.trained * training.trained_bytes, states.weights_bytes(training)
    each_pass, each_step = 0.0, 0.0
    if training.stage == 3:
        each_pass = (2 + bool(training.reference)) * weights + gradients
    elif training.stage == 2:
        each_pass, each_step = gradients, gradients
    else:
        each_step = 2 * gradients
    fetching = 2 * weights / training.ranks / (_PCIE_GB_S * 1e9) * training.offloads_weights
    micro = _overlapped(micro, each_pass * exchanged) + fetching
    if training.offloads_optimizer:
        stepping = training.trained * _OFFLOADED_S / training.nodes
    else:
        stepping = 3 * states.of(training).optimizer / (gpu.memory_gb_s * 1e9 * _MEMORY_REACHED)
    return (training.accumulation - 1) * micro + _overlapped(micro, each_step * exchanged) + stepping


def forward_s(training: Training, usual: Batch, gpu: Gpu) -> float:
    """One batch of an evaluation."""
    passes = 1 + bool(training.reference)
    return max(_computing_s(training, usual, gpu, passes, passes), training.model.depth * _DECODE_S * passes)


def decode_s(training: Training, gpu: Gpu, *, vllm: bool = False) -> float:
    """One more token for each row of a batch, which reads all the weights."""
    reading = states.weights_bytes(training) / (gpu.memory_gb_s * 1e9 * _MEMORY_REACHED)
    return max(reading, training.model.depth * (_VLLM_DECODE_S if vllm else _DECODE_S))


def operations(training: Training, batch: Batch) -> tuple[float, float]:
    """Of one forward pass: in products with weights, and in attention."""
    model, products, attention = training.model, 0.0, 0.0
    for layers in model.stacks:
        length = batch.source_length if layers.on_source else batch.length
        for part in layers.linears:
            tokens = batch.source_length if part.reads == "source" else length
            products += 2 * layers.depth * tokens * part.inputs * part.outputs * part.chosen
        keys = length / (2 if layers.causal and not training.holds_scores else 1) + batch.source_length * layers.crosses
        attention += 4 * layers.depth * length * keys * layers.query_width
    products += 0 if model.labels else 2 * batch.length * model.hidden * model.vocabulary
    return training.rows * products, training.rows * attention


def _computing_s(training: Training, batch: Batch, gpu: Gpu, product_passes: int, passes: int) -> float:
    assert gpu.tflops
    tflops = _FP32_REACHED * gpu.fp32_tflops
    if training.half or (training.tf32 and gpu.has_bf16):
        tflops = _PEAK_REACHED * gpu.tflops / (1 if training.half else 2)
    products, attention = operations(training, batch)
    arithmetic = (products * product_passes + attention * passes / _ATTENTION_SPEED) / (tflops * 1e12)
    kept = sum(each.depth * activations.layer_bytes(training, each, batch) for each in training.model.stacks)
    # Weights that are cast or unpacked are written and read again in each pass.
    copies = 3 if training.autocasts or training.quantized_bits else 1
    moved = passes * (_TRAFFIC * kept + copies * training.model.parameters * training.value_bytes)
    moved += _TRAFFIC * activations.of(training, batch).logits
    return arithmetic + moved / (gpu.memory_gb_s * 1e9 * _MEMORY_REACHED)


def _link_s(training: Training, gpu: Gpu, network_gbit: float) -> float:
    """For each byte of a tensor that is gathered or scattered around a ring of all ranks."""
    slowest_gb_s = min(gpu.link_gb_s, network_gbit / 8 * _NETWORK_REACHED) if training.nodes > 1 else gpu.link_gb_s
    return (training.ranks - 1) / training.ranks / (slowest_gb_s * 1e9)


def _overlapped(computing_s: float, exchanging_s: float) -> float:
    return computing_s + exchanging_s - _HIDDEN_SHARE * min(computing_s, exchanging_s)
