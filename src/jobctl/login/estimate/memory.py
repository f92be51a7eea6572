"""The most that a GPU and a host hold at any moment of a step."""

from typing import NamedTuple

from jobctl.login.estimate import GIB, activations, states
from jobctl.login.estimate.training import Batch, Training

# Beyond the tensors: CUDA's context and NCCL's buffers, and blocks that torch's allocator cannot use again.
# Set by eye from Qwen's published figures, as docs/estimate.md says.
CONTEXT_GIB = 1.5
_SLACK_ON_STATES, _SLACK_ON_ACTIVATIONS = 0.04, 0.25
SAFE_SHARE = 0.92  # of a GPU: above it, whether a run fits is within the error of these figures
_PROCESS_GIB = 3  # a rank with torch, CUDA's libraries and its data loader
_CPU_PROCESS_GIB = 0.6
_OFFLOAD_BUFFERS = 1.5  # DeepSpeed's own allowance


class Memory(NamedTuple):
    """GiB on one GPU, at the moment when their sum is largest."""

    weights: float
    gradients: float
    optimizer: float
    reference: float
    activations: float
    logits: float
    generation: float
    buffers: float
    overhead: float

    @property
    def total_gib(self) -> float:
        return sum(self)

    @property
    def tensors_gib(self) -> float:
        """What torch.cuda.max_memory_allocated would say."""
        return sum(self) - self.overhead


def on_gpu(training: Training, longest: Batch, gpu_gib: float | None = None) -> Memory:
    """`gpu_gib` matters only to vLLM, which takes a share of it."""
    held, passing = states.of(training), activations.of(training, longest)
    # Without accumulation or DeepSpeed's buffers, gradients grow only as the activations go.
    early = held.gradients if training.accumulation > 1 or training.engine == "deepspeed" else 0
    casts = activations.cast_bytes(training)
    moments = [  # gradients, activations, logits, generation
        (early, passing.kept + casts, passing.logits, 0),
        (early, passing.kept + passing.working + casts * (not training.checkpointing), 0, 0),
        (held.gradients, passing.working, 0, 0),
        (held.gradients + held.stepping, 0, 0, 0),
        (early, 0, 0, _cache_bytes(training, longest)),
    ]
    gradients, kept, logits, cache = max(moments, key=lambda moment: sum(moment) + _slack(moment[0], sum(moment[1:])))
    buffers, vllm = _buffers_bytes(training), training.vllm_share * (gpu_gib or 0) * GIB
    slack = _slack(held.weights + held.optimizer + held.reference + gradients, kept + logits + cache)
    parts = (held.weights, gradients, held.optimizer, held.reference, kept, logits, cache + vllm, buffers)
    return Memory(*(part / GIB for part in (*parts, slack + CONTEXT_GIB * GIB)))


def on_host_gib(training: Training) -> float:
    """For one node: its ranks, and the larger of loading the model and of what stays offloaded."""
    ranks, whole = training.ranks_per_node, states.weights_bytes(training)
    if training.quantized_bits:  # straight to the GPU
        loading = 0.0
    elif training.engine == "deepspeed" and training.stage == 3:  # in shards; rank 0 gathers what it saves
        loading = max(training.trained * training.trained_bytes, 4 * ranks * training.model.largest_module)
    else:
        loading = ranks * whole * (1 + (training.reference == "copy"))
    if training.engine == "fsdp":  # rank 0 gathers the optimizer too
        loading = max(loading, states.checkpoint_bytes(training, resumable=True) - whole)
    offloaded = states.of(training).offloaded / training.nodes * _OFFLOAD_BUFFERS
    return ranks * _PROCESS_GIB + max(loading, offloaded) / GIB


def on_cpus_gib(training: Training, needed: Memory) -> float:
    """For one node, where its ranks train without GPUs."""
    offloaded_gib = states.of(training).offloaded / training.nodes / GIB
    return training.ranks_per_node * (_CPU_PROCESS_GIB + needed.tensors_gib) + offloaded_gib


def _slack(states_bytes: float, activations_bytes: float) -> float:
    return _SLACK_ON_STATES * states_bytes + _SLACK_ON_ACTIVATIONS * activations_bytes


def _buffers_bytes(training: Training) -> float:
    """For gradients on their way between ranks."""
    if training.engine == "ddp":  # its buckets are a second copy of them
        return training.trained * training.trained_bytes * (training.ranks > 1)
    if training.engine == "fsdp":
        return 0
    return 2 * training.value_bytes * (training.bucket or training.model.hidden**2)


def _cache_bytes(training: Training, longest: Batch) -> float:
    """Keys and values while transformers generates, for which ZeRO-3 gathers the whole model."""
    if training.vllm or not training.generation_rows:
        return 0
    width = sum(2 * each.depth * each.key_width for each in training.model.stacks)
    gathered = states.weights_bytes(training) * (training.stage == 3)
    return training.generation_rows * longest.length * width * training.value_bytes + gathered
