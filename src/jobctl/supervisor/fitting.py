"""Making room after a run out of memory: smaller micro-batches, gradient checkpointing, or more of the node."""

import os
from typing import NamedTuple

from jobctl.core.backends import control
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import attempts, batching, fits
from jobctl.core.store.attempts import Attempt, Diagnosis
from jobctl.core.store.batching import Batching
from jobctl.supervisor.context import JobContext
from jobctl.supervisor.rank_reports import Rank

# A run that only just misses needs half. One that misses by more should not pay a restart for each halving.
_FIRST_DIVISOR = 2
_LATER_DIVISOR = 4


class Economy(NamedTuple):
    """What an attempt does to save GPU memory, beyond what its experiment says."""

    micro_batch: int | None = None
    recomputes: bool = False

    def __str__(self) -> str:
        parts = []
        if self.micro_batch:
            parts.append(f"a micro-batch of {self.micro_batch} and the same global batch")
        if self.recomputes:
            parts.append("gradient checkpointing")
        return ", and ".join(parts)


def economy_of(attempt: Attempt) -> Economy:
    return Economy(attempt.micro_batch, attempt.recomputes)


def next_economy(last: Economy, used: Batching) -> Economy | None:
    """The next thing to try. None when nothing is left that keeps the training the same."""
    if used.may_shrink and used.micro_batch > 1:
        divisor = _LATER_DIVISOR if last.micro_batch else _FIRST_DIVISOR
        most = max(1, used.micro_batch // divisor)
        micro_batch = max(size for size in range(1, most + 1) if used.rows_a_rank % size == 0)
        return last._replace(micro_batch=micro_batch)
    if used.may_recompute and not last.recomputes:
        return last._replace(recomputes=True)
    return None


def economy_to_start_with(context: JobContext, history: list[Attempt]) -> Economy:
    """`history` has this launch's earlier attempts."""
    if not context.spec.trains:
        return Economy()
    if not history:
        return _recalled(context)
    last = history[-1]
    used = batching.read(context.run, last.number)
    if used and last.diagnosis and last.diagnosis.cause == "gpu_oom":
        economy = next_economy(economy_of(last), used)
        if economy:
            context.say(f"trying again with {economy}")
            return economy
    return economy_of(last)


def _recalled(context: JobContext) -> Economy:
    fit = fits.recall(context.run, context.spec)
    if fit is None:
        return Economy()
    economy = Economy(fit.micro_batch, fit.recomputes)
    context.say(f"starting with {economy}, which run {fit.run_id} needed to fit in memory")
    return economy


def remember_what_fitted(context: JobContext, history: list[Attempt]) -> None:
    """Call after an attempt that has saved a checkpoint, and has not run out of memory."""
    has_found_it = any(attempt.diagnosis and attempt.diagnosis.cause == "gpu_oom" for attempt in history)
    if has_found_it:
        last = history[-1]
        fits.remember(context.run, context.spec, last.micro_batch, recomputes=last.recomputes)


def make_room(context: JobContext, history: list[Attempt], why: Diagnosis, ranks: list[Rank]) -> bool:
    """Whether the attempt after the last of `history` can have more room. It notes a larger request in the last."""
    attempt = history[-1]
    if why.cause == "gpu_oom":
        used = batching.read(context.run, attempt.number)
        if used is None or not any(_was_in_a_batch(rank) for rank in ranks):
            return False
        return next_economy(economy_of(attempt), used) is not None
    if why.cause == "host_oom":
        attempt.memory_wanted_mb = _more_host_memory_mb(context, history)
        return attempt.memory_wanted_mb is not None
    return False


def _was_in_a_batch(rank: Rank) -> bool:
    """Else it is the weights or the optimizer that do not fit, whatever the batch."""
    if rank.beat is None or not rank.code:
        return False
    return rank.beat.batch_marks % 2 == 1 or rank.beat.phase == attempts.EVALUATING


def memory_wanted_mb(history: list[Attempt]) -> int | None:
    """For each node of the launch's later jobs. None where the experiment's request stands."""
    return max((attempt.memory_wanted_mb for attempt in history if attempt.memory_wanted_mb), default=None)


def _more_host_memory_mb(context: JobContext, history: list[Attempt]) -> int | None:
    spec = context.spec
    can_go_on = history[-1].reports_progress and not spec.batch  # whose request is its own
    if not can_go_on or not context.is_own_slurm_job or spec.mode or "mem" not in context.shape.sbatch:
        return None
    granted_mb = int(os.environ.get("SLURM_MEM_PER_NODE") or 0)
    was_refused_more = granted_mb < (memory_wanted_mb(history[:-1]) or 0)
    if not granted_mb or was_refused_more:
        return None
    with passing_over(SchedulerError):
        wanted_mb = min(2 * granted_mb, control.least_memory_mb(context.clock.nodes))
        if wanted_mb > granted_mb:
            context.say(f"asking for {wanted_mb} MB on each node, in place of {granted_mb} MB")
            return wanted_mb
    return None
