"""The cheapest way to train that fits in a GPU."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from jobctl.login.estimate import adapters, memory
from jobctl.login.estimate.training import Training

LORA = {"r": 16, "target_modules": "all-linear"}
_PRESETS = ("zero2", "zero3", "zero2_offload", "zero3_offload")
_MOST_RANKS = 512
_LARGEST_HOST_GIB = 1000  # few nodes have more
# A change must save this much to be worth making, and twice the GPUs are a longer wait.
_PENALTY_PER_CHANGE = 1.05
_PENALTY_PER_DOUBLING = 1.15
_SIZES_COMPARED = 5  # numbers of GPUs, from the first on which anything fits

Fits = Callable[[Training], bool]
Cost = Callable[[Training], float]


def remedy(start: Training, node_size: int, fits: Fits, step_s: Cost) -> Training | None:
    """The cheapest training that fits, with the same global batch wherever the ranks divide it."""

    def cost(option: Training) -> float:
        gpu_s_per_example = step_s(option) * option.ranks / option.global_batch_size
        return gpu_s_per_example * _penalty(start, option)

    for method in _methods(start):
        options = _options_on_fewest_gpus(method, node_size, fits)
        if options:
            with_same_batch = [option for option in options if option.global_batch_size == start.global_batch_size]
            return min(with_same_batch or options, key=cost)
    return None


def presets_for(training: Training) -> list[str | None]:
    """The presets worth trying. None leaves the sharding as it is."""
    presets: list[str | None] = [None]
    if training.engine == "fsdp":
        return presets
    for preset in _PRESETS:
        shards_quantized_weights = training.quantized_bits and preset.startswith("zero3")
        if preset != training.sharding and not shards_quantized_weights:
            presets.append(preset)
    return presets


def fitting(base: Training, presets: Iterable[str | None], checkpointing: list[bool], fits: Fits) -> Iterator[Training]:
    """For each preset and choice of checkpointing, the largest batch that fits, up to that of `base`."""
    rows = base.batch_size * base.accumulation
    sizes = [size for size in range(base.batch_size, 0, -1) if rows % size == 0]
    for preset, recomputes in itertools.product(presets, checkpointing):
        method = base._replace(checkpointing=recomputes)
        if preset:
            method = method.with_preset(preset)
        options = [method._replace(batch_size=size, accumulation=rows // size) for size in sizes]
        smallest = options[-1]
        if fits(smallest) and memory.on_host_gib(method) <= _LARGEST_HOST_GIB:
            yield next(option for option in options if fits(option))


def largest_divisor(number: int, *, at_most: int) -> int:
    return max(divisor for divisor in range(1, at_most + 1) if number % divisor == 0)


def _penalty(start: Training, option: Training) -> float:
    is_changed = [
        option.sharding != start.sharding,
        option.checkpointing != start.checkpointing,
        option.batch_size != start.batch_size,
    ]
    doublings = (option.ranks // start.ranks).bit_length() - 1
    return _PENALTY_PER_CHANGE ** is_changed.count(True) * _PENALTY_PER_DOUBLING**doublings


def _methods(start: Training) -> Iterator[Training]:
    """The user's own method, and then LoRA, which trains another model and so comes last."""
    yield start
    if start.adapter:
        return
    with_lora = start._replace(adapter=adapters.from_lora(start.model, LORA))
    if start.reference:
        with_lora = with_lora._replace(reference="pass")
    yield with_lora


def _options_on_fewest_gpus(method: Training, node_size: int, fits: Fits) -> list[Training]:
    checkpointing = [True]
    if not method.checkpointing:
        checkpointing = [False, True]
    options: list[Training] = []
    sizes_compared = 0
    for base in _on_more_gpus(method, node_size):
        options += fitting(base, presets_for(base), checkpointing, fits)
        if options:
            sizes_compared += 1
        if sizes_compared == _SIZES_COMPARED:
            break
    return options


def _on_more_gpus(start: Training, node_size: int) -> Iterator[Training]:
    """`start`, then on twice the GPUs again and again, filling a node first."""
    training = start
    while training.ranks <= max(_MOST_RANKS, start.ranks):
        yield training
        if training.ranks_per_node < node_size:
            training = training._replace(ranks_per_node=min(node_size, 2 * training.ranks_per_node))
        else:
            training = training._replace(nodes=2 * training.nodes)
        rows = max(1, start.global_batch_size // training.ranks)
        batch_size = largest_divisor(rows, at_most=start.batch_size)
        training = training._replace(batch_size=batch_size, accumulation=rows // batch_size)
        if start.generation_rows:
            training = training._replace(generation_rows=max(1, start.generation_rows * start.ranks // training.ranks))
