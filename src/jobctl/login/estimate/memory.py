"""The most that a GPU and a host hold at any moment of a step."""

from typing import NamedTuple

from jobctl.login.estimate import GIB, activations, states
from jobctl.login.estimate.training import FLOAT32_BYTES, Batch, Training

# Beyond the tensors: CUDA's context and NCCL's buffers, and blocks that torch's allocator cannot use again.
# Set by eye from Qwen's published figures, as docs/benchmarks.md says.
CONTEXT_GIB = 1.5
_SLACK_ON_STATES = 0.04
_SLACK_ON_ACTIVATIONS = 0.25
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
        """The figure that torch.cuda.max_memory_allocated would give."""
        return sum(self) - self.overhead


class _Moment(NamedTuple):
    """The bytes that come and go during a step, at one moment of it."""

    gradients: float
    activations: float = 0
    logits: float = 0
    cache: float = 0

    @property
    def passing_bytes(self) -> float:
        return self.activations + self.logits + self.cache

    @property
    def reserved_bytes(self) -> float:
        return sum(self) + _slack_bytes(self.gradients, self.passing_bytes)


def on_gpu(training: Training, longest: Batch, gpu_gib: float | None = None) -> Memory:
    """The peak on one GPU. `gpu_gib` matters only to vLLM, which takes a share of it."""
    held = states.for_training(training)
    peak = max(_moments(training, longest, held), key=lambda moment: moment.reserved_bytes)
    vllm_bytes = training.vllm_share * (gpu_gib or 0) * GIB
    states_bytes = held.weights + held.optimizer + held.reference + peak.gradients
    overhead_bytes = _slack_bytes(states_bytes, peak.passing_bytes) + CONTEXT_GIB * GIB
    return Memory(
        weights=held.weights / GIB,
        gradients=peak.gradients / GIB,
        optimizer=held.optimizer / GIB,
        reference=held.reference / GIB,
        activations=peak.activations / GIB,
        logits=peak.logits / GIB,
        generation=(peak.cache + vllm_bytes) / GIB,
        buffers=_buffers_bytes(training) / GIB,
        overhead=overhead_bytes / GIB,
    )


def on_host_gib(training: Training) -> float:
    """The peak on one node: its ranks, and the larger of loading the model and of what stays offloaded."""
    loading_bytes = _loading_bytes(training)
    if training.engine == "fsdp":  # rank 0 gathers the optimizer too
        optimizer_bytes = states.checkpoint_bytes(training, resumable=True) - states.weights_bytes(training)
        loading_bytes = max(loading_bytes, optimizer_bytes)
    offloaded_bytes = states.for_training(training).offloaded / training.nodes * _OFFLOAD_BUFFERS
    return training.ranks_per_node * _PROCESS_GIB + max(loading_bytes, offloaded_bytes) / GIB


def on_cpus_gib(training: Training, needed: Memory) -> float:
    """The peak on one node whose ranks train without GPUs."""
    offloaded_gib = states.for_training(training).offloaded / training.nodes / GIB
    return training.ranks_per_node * (_CPU_PROCESS_GIB + needed.tensors_gib) + offloaded_gib


def _moments(training: Training, longest: Batch, held: states.States) -> list[_Moment]:
    """The moments of a step at which the peak can lie."""
    tensors = activations.for_batch(training, longest)
    cast_bytes = activations.cast_bytes(training)
    # Without accumulation or DeepSpeed's buffers, gradients grow only as the activations go.
    early_gradients = 0.0
    if training.accumulation > 1 or training.engine == "deepspeed":
        early_gradients = held.gradients
    backward_bytes = tensors.kept_bytes + tensors.working_bytes
    if not training.checkpointing:
        backward_bytes += cast_bytes

    end_of_forward = _Moment(early_gradients, activations=tensors.kept_bytes + cast_bytes, logits=tensors.logits_bytes)
    start_of_backward = _Moment(early_gradients, activations=backward_bytes)
    end_of_backward = _Moment(held.gradients, activations=tensors.working_bytes)
    optimizer_step = _Moment(held.gradients + held.stepping)
    generation = _Moment(early_gradients, cache=_cache_bytes(training, longest))
    return [end_of_forward, start_of_backward, end_of_backward, optimizer_step, generation]


def _loading_bytes(training: Training) -> float:
    """The weights that pass through one host's memory at once."""
    if training.quantized_bits:  # straight to the GPU
        return 0
    if training.is_zero3:  # in shards; rank 0 gathers what it saves
        shards_bytes = FLOAT32_BYTES * training.ranks_per_node * training.model.largest_module
        return max(training.all_trained_bytes, shards_bytes)
    models = training.ranks_per_node
    if training.reference == "copy":
        models *= 2
    return models * states.weights_bytes(training)


def _slack_bytes(states_bytes: float, activations_bytes: float) -> float:
    return _SLACK_ON_STATES * states_bytes + _SLACK_ON_ACTIVATIONS * activations_bytes


def _buffers_bytes(training: Training) -> float:
    """The buffers for gradients on their way between ranks."""
    if training.engine == "deepspeed":
        bucket_values = training.bucket or training.model.hidden**2
        return 2 * training.value_bytes * bucket_values
    if training.engine == "ddp" and training.ranks > 1:  # its buckets are a second copy of the gradients
        return training.all_trained_bytes
    return 0


def _cache_bytes(training: Training, longest: Batch) -> float:
    """Keys and values while transformers generates, for which ZeRO-3 gathers the whole model."""
    if training.vllm or not training.generation_rows:
        return 0
    values_per_token = sum(2 * layers.depth * layers.key_width for layers in training.model.stacks)
    cache_bytes = training.generation_rows * longest.length * values_per_token * training.value_bytes
    if training.stage == 3:
        cache_bytes += states.weights_bytes(training)
    return cache_bytes
