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
_FOR_A_CHANGE, _FOR_A_DOUBLING = 1.05, 1.15

Fits = Callable[[Training], bool]
Cost = Callable[[Training], float]


def remedy(start: Training, node_size: int, fits: Fits, step_s: Cost) -> Training | None:
    """With the same global batch wherever the ranks divide it. LoRA trains another model, and so comes last."""

    def cost(each: Training) -> float:
        changes = (each.sharding != start.sharding, each.checkpointing != start.checkpointing)
        penalty = _FOR_A_CHANGE ** (sum(changes) + (each.batch_size != start.batch_size))
        penalty *= _FOR_A_DOUBLING ** ((each.ranks // start.ranks).bit_length() - 1)
        return step_s(each) * each.ranks / each.global_batch_size * penalty

    for base in _methods(start):
        by_size = (
            list(fitting(each, presets_for(each), [start.checkpointing, True], fits))
            for each in _larger(base, node_size)
        )
        nearest = itertools.islice(itertools.dropwhile(lambda found: not found, by_size), 5)
        if found := [each for options in nearest for each in options]:
            return min([each for each in found if each.global_batch_size == start.global_batch_size] or found, key=cost)
    return None


def presets_for(training: Training) -> list[str | None]:
    """None leaves the sharding as it is."""
    if training.engine == "fsdp":
        return [None]
    usable = [name for name in _PRESETS if not (training.quantized_bits and "3" in name)]
    return [None, *(name for name in usable if name != training.sharding)]


def fitting(base: Training, presets: Iterable[str | None], checkpointing: list[bool], fits: Fits) -> Iterator[Training]:
    """For each method, the largest batch that fits, up to that of `base`."""
    rows = base.batch_size * base.accumulation
    for preset, recomputes in itertools.product(presets, dict.fromkeys(checkpointing)):
        method = (base.under(preset) if preset else base)._replace(checkpointing=recomputes)
        sizes = [size for size in range(base.batch_size, 0, -1) if rows % size == 0]
        options = [method._replace(batch_size=size, accumulation=rows // size) for size in sizes]
        if fits(options[-1]) and memory.on_host_gib(method) <= _LARGEST_HOST_GIB:
            yield next(filter(fits, options))


def _methods(start: Training) -> Iterator[Training]:
    yield start
    if not start.adapter:
        reference = start.reference and "pass"
        yield start._replace(adapter=adapters.of(start.model, LORA), reference=reference)


def _larger(start: Training, node_size: int) -> Iterator[Training]:
    """`start`, then on twice the GPUs again and again, filling a node first."""
    each = start
    while each.ranks <= max(_MOST_RANKS, start.ranks):
        yield each
        if each.ranks_per_node < node_size:
            each = each._replace(ranks_per_node=min(node_size, 2 * each.ranks_per_node))
        else:
            each = each._replace(nodes=2 * each.nodes)
        rows = max(1, start.global_batch_size // each.ranks)
        size = max(size for size in range(1, start.batch_size + 1) if rows % size == 0)
        generating = start.generation_rows * start.ranks // each.ranks or min(1, start.generation_rows)
        each = each._replace(batch_size=size, accumulation=rows // size, generation_rows=generating)
