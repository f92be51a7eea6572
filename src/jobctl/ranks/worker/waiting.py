"""How long the ranks wait for their data and for one another, and which rank is slow."""

import collections
import statistics
import time
from typing import Any, NamedTuple

import torch

from jobctl.ranks.session.context import RankContext

_COMPARED_EVERY_STEPS = 5
_JUDGED_STEPS = 15
_SLOW = 1.15  # times the others' time for a position
_SLOW_STEPS = 12  # of those judged, so that no passing hiccup counts
_LEAST_LOSS_S = 0.05  # of a step; below that, the clock measures the machine's other work
_TIMED_LAYERS = 16


class StepTimes(NamedTuple):
    """One rank's figures for one step."""

    step_s: float
    data_wait_s: float
    forward_s: float
    positions: float


class ForwardClock:
    """Times the forward passes. A backward pass would not do, since ranks wait for one another within it."""

    def __init__(self, model: Any, device: Any, *, has_sharded_weights: bool) -> None:
        self._on_gpu = device.type == "cuda"
        self._began: Any = None
        self._spans: list[tuple[Any, Any]] = []
        timed = [model]
        if has_sharded_weights:  # whose ranks also meet before each layer
            layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
            timed = layers[:: max(1, len(layers) // _TIMED_LAYERS)]
        self.hooks = []
        for module in timed:  # inside the hooks that gather and release the weights
            self.hooks.append(module.register_forward_pre_hook(self._begin))
            self.hooks.append(module.register_forward_hook(self._end, prepend=True))

    def take_s(self) -> float:
        """The time since the last call."""
        spans = self._spans
        self._spans = []
        if not self._on_gpu:
            return float(sum(ended - began for began, ended in spans))
        torch.cuda.current_stream().synchronize()
        return float(sum(began.elapsed_time(ended) for began, ended in spans)) / 1000

    def _begin(self, module: Any, *_: Any) -> None:
        if _is_learning(module):
            self._began = self._now()

    def _end(self, module: Any, *_: Any) -> None:
        if _is_learning(module):
            self._spans.append((self._began, self._now()))

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _is_learning(module: Any) -> bool:
    return not torch.compiler.is_compiling() and module.training and torch.is_grad_enabled()


class Waits:
    """The totals over an attempt. Call its methods on every rank."""

    def __init__(self, context: RankContext, device: Any) -> None:
        self.for_data_s = 0.0
        self.for_slowest_s = 0.0
        self._context = context
        self._device = device
        self._uncompared: list[StepTimes] = []
        self._recent: collections.deque[list[StepTimes]] = collections.deque(maxlen=_JUDGED_STEPS)

    def add(self, times: StepTimes) -> None:
        self._uncompared.append(times)
        if len(self._uncompared) == _COMPARED_EVERY_STEPS:
            self.compare()

    def compare(self) -> None:
        if not self._uncompared:
            return
        by_rank = gathered(self._uncompared, self._context.world_size, self._device)
        self._uncompared = []
        for rows in zip(*by_rank, strict=True):
            step = [StepTimes(*row) for row in rows]
            self.for_data_s += max(rank.data_wait_s for rank in step)  # one rank's wait holds up all
            self.for_slowest_s += _wait_for_slowest_s(step)
            self._recent.append(step)
        if self._context.rank == 0:
            self._context.journal.warn("straggler", slow_rank_warning(list(self._recent)))


def gathered(values: Any, ranks: int, device: Any) -> list[Any]:
    """Every rank's nested lists of numbers, which must be of one shape."""
    own = torch.tensor(values, dtype=torch.float64, device=device)
    by_rank = [own.clone() for _ in range(ranks)]
    if torch.distributed.is_initialized():
        torch.distributed.all_gather(by_rank, own)
    return list(torch.stack(by_rank).tolist())


def _wait_for_slowest_s(step: list[StepTimes]) -> float:
    """It takes the whole step's work to be as unequal as its forward passes."""
    slowest = max(step, key=lambda rank: rank.forward_s)
    if not slowest.forward_s:
        return 0
    idle_share = 1 - statistics.fmean(rank.forward_s for rank in step) / slowest.forward_s
    computing_s = max(0, slowest.step_s - max(rank.data_wait_s for rank in step))
    return idle_share * computing_s


def slow_rank_warning(steps: list[list[StepTimes]]) -> str | None:
    """Of the rank that takes longer than the others over each position, in nearly every one of the steps."""
    steps = [step for step in steps if all(rank.forward_s and rank.positions for rank in step)]
    if len(steps) < _JUDGED_STEPS or len(steps[0]) < 2:
        return None
    slowness_by_rank = list(zip(*map(_slowness, steps), strict=True))
    rank = max(range(len(slowness_by_rank)), key=lambda number: statistics.median(slowness_by_rank[number]))
    slow_steps = sum(slowness >= _SLOW for slowness in slowness_by_rank[rank])
    usual_slowness = statistics.median(slowness_by_rank[rank])
    lost_s = statistics.median(step[rank].step_s for step in steps) * (1 - 1 / usual_slowness)
    if slow_steps < _SLOW_STEPS or lost_s < _LEAST_LOSS_S:
        return None
    return (
        f"rank {rank} takes {usual_slowness - 1:.0%} longer than the others, which wait for it; "
        "`jobctl show --json` names its node, to put in resources.exclude"
    )


def _slowness(step: list[StepTimes]) -> list[float]:
    """Each rank's time for a position, as a multiple of the usual."""
    paces = [rank.forward_s / rank.positions for rank in step]
    usual = statistics.median_low(paces)
    return [pace / usual for pace in paces]
