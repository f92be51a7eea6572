"""The time of a step: arithmetic, memory traffic, Python's own pace, and what ranks and hosts exchange.

The constants were set with the published runs that docs/benchmarks.md marks as seen.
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
    per_pass_bytes, per_step_bytes = _exchanged_bytes(training)
    link_s_per_byte = _link_s_per_byte(training, gpu, network_gbit)
    micro_batch_s = _overlapped_s(_micro_batch_s(training, usual, gpu), per_pass_bytes * link_s_per_byte)
    if training.offloads_weights:  # they are fetched for the forward pass, and again for the backward pass
        micro_batch_s += 2 * states.weights_bytes(training) / training.ranks / (_PCIE_GB_S * 1e9)
    last_micro_batch_s = _overlapped_s(micro_batch_s, per_step_bytes * link_s_per_byte)
    return (training.accumulation - 1) * micro_batch_s + last_micro_batch_s + _optimizer_s(training, gpu)


def forward_s(training: Training, usual: Batch, gpu: Gpu) -> float:
    """One batch of an evaluation."""
    passes = 1
    if training.reference:
        passes += 1
    launching_s = training.model.depth * _DECODE_S * passes
    return max(_computing_s(training, usual, gpu, passes, passes), launching_s)


def decode_s(training: Training, gpu: Gpu, *, vllm: bool = False) -> float:
    """One more token for each row of a batch, which reads all the weights."""
    reading_s = _traffic_s(states.weights_bytes(training), gpu)
    layer_s = _VLLM_DECODE_S if vllm else _DECODE_S
    return max(reading_s, training.model.depth * layer_s)


def operations(training: Training, batch: Batch) -> tuple[float, float]:
    """The floating-point operations of one forward pass: in products with weights, and in attention."""
    model = training.model
    product_flops = 0.0
    attention_flops = 0.0
    for layers in model.stacks:
        length = batch.length_in(layers)
        if layers.measured:
            product_flops += layers.runs * length * layers.measured.flops.per_token
            attention_flops += layers.runs * length**2 * layers.measured.flops.per_pair
            continue
        for linear in layers.linears:
            tokens = length
            if linear.reads == "source":
                tokens = batch.source_length
            product_flops += 2 * layers.depth * tokens * linear.inputs * linear.outputs * linear.chosen
        keys = length
        if layers.causal and not training.holds_scores:  # the masked half is skipped
            keys /= 2
        if layers.crosses:
            keys += batch.source_length
        attention_flops += 4 * layers.depth * length * keys * layers.query_width
    if not model.labels:
        product_flops += 2 * batch.length * model.hidden * model.vocabulary
    return training.rows * product_flops, training.rows * attention_flops


def _micro_batch_s(training: Training, usual: Batch, gpu: Gpu) -> float:
    """Forward and backward, at the pace of the GPU or of Python, whichever is slower."""
    passes = 3  # a backward pass is two
    if training.checkpointing:
        passes += 1
    if training.reference:
        passes += 1
    product_passes = passes
    if training.adapter:  # frozen weights need no gradient
        product_passes -= 1
    matrices = sum(layers.runs * len(layers.linears) for layers in training.model.stacks)
    matrix_launch_s = _LAUNCH_S
    if training.is_zero3:
        matrix_launch_s += _ZERO3_LAUNCH_S
    launching_s = matrices * matrix_launch_s * passes / 4
    return max(_computing_s(training, usual, gpu, product_passes, passes), launching_s)


def _exchanged_bytes(training: Training) -> tuple[float, float]:
    """The bytes that the ranks gather or scatter for each micro-batch, and once for each step."""
    gradients_bytes = training.all_trained_bytes
    if training.stage == 3:
        gathers = 2  # for the forward pass, and for the backward pass
        if training.reference:
            gathers += 1
        return gathers * states.weights_bytes(training) + gradients_bytes, 0
    if training.stage == 2:
        return gradients_bytes, gradients_bytes
    return 0, 2 * gradients_bytes


def _optimizer_s(training: Training, gpu: Gpu) -> float:
    if training.offloads_optimizer:
        return training.trained * _OFFLOADED_S / training.nodes
    return _traffic_s(3 * states.for_training(training).optimizer, gpu)


def _computing_s(training: Training, batch: Batch, gpu: Gpu, product_passes: int, passes: int) -> float:
    product_flops, attention_flops = operations(training, batch)
    flops = product_flops * product_passes + attention_flops * passes / _ATTENTION_SPEED
    arithmetic_s = flops / (_reached_tflops(training, gpu) * 1e12)

    model = training.model
    kept_bytes = sum(layers.runs * activations.layer_bytes(training, layers, batch) for layers in model.stacks)
    weights_bytes = model.parameters * training.value_bytes
    if training.autocasts or training.quantized_bits:  # weights that are cast or unpacked are written and read again
        weights_bytes *= 3
    moved_bytes = passes * (_TRAFFIC * kept_bytes + weights_bytes)
    moved_bytes += _TRAFFIC * activations.for_batch(training, batch).logits_bytes
    return arithmetic_s + _traffic_s(moved_bytes, gpu)


def _reached_tflops(training: Training, gpu: Gpu) -> float:
    assert gpu.tflops
    if training.half:
        return _PEAK_REACHED * gpu.tflops
    if training.tf32 and gpu.has_bf16:
        return _PEAK_REACHED * gpu.tflops / 2
    return _FP32_REACHED * gpu.fp32_tflops


def _traffic_s(moved_bytes: float, gpu: Gpu) -> float:
    return moved_bytes / (gpu.memory_gb_s * 1e9 * _MEMORY_REACHED)


def _link_s_per_byte(training: Training, gpu: Gpu, network_gbit: float) -> float:
    """The time for each byte of a tensor that is gathered or scattered around a ring of all ranks."""
    slowest_gb_s = gpu.link_gb_s
    if training.nodes > 1:
        slowest_gb_s = min(slowest_gb_s, network_gbit / 8 * _NETWORK_REACHED)
    return (training.ranks - 1) / training.ranks / (slowest_gb_s * 1e9)


def _overlapped_s(computing_s: float, exchanging_s: float) -> float:
    return computing_s + exchanging_s - _HIDDEN_SHARE * min(computing_s, exchanging_s)
