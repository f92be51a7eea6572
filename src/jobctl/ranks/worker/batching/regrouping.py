"""A run's regrouped batches: from each step's rows to this rank's micro-batches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import pyarrow.compute
import torch
from torch.utils.data import DataLoader

from jobctl.core.data import Record
from jobctl.core.store.files import Json
from jobctl.ranks.worker import compat
from jobctl.ranks.worker.batching import dealing, flat, unpadding
from jobctl.ranks.worker.batching.dealing import Rows, Size
from jobctl.ranks.worker.batching.steps import StepSampler
from jobctl.ranks.worker.batching.task import BatchedTask, LengthsOf

_EPOCHS_SEARCHED = 3  # for the heaviest step
_ROWS_READ_AT_ONCE = 10_000
# What one more micro-batch costs, as positions. On a GPU, Python launches a layer in about a millisecond, in which
# the GPU could do this many operations. Sharded weights or gradients also travel once for each micro-batch.
_CPU_BATCH_COST = 32
_OPERATIONS_A_LAUNCH = 1e11
_SHARDED_BATCH_COST = 1000


class MicroBatch(NamedTuple):
    inputs: Json
    items: int  # that its loss is the mean of: tokens, pairs or rows. 0 if it only keeps this rank in step
    flat_lengths: list[int] | None = None
    flat_inputs: Json | None = None  # what the models get, where the trainer must have `inputs` padded


class Regrouping:
    def __init__(self, task: BatchedTask) -> None:
        self.kernel: flat.Kernel | None = None  # None: rows of similar length are padded
        self.sampler: StepSampler | None = None  # None for a stream
        self.trial: list[MicroBatch] = []  # the heaviest that the run will meet
        self._task = task
        self._ranks = task.context.world_size
        self._rows_a_step = task.global_batch_size
        self._users_batch_size = task.spec.training["per_device_train_batch_size"]
        self._batch_size = task.micro_batch  # smaller, after a run out of memory
        self._batch_cost = _batch_cost(task)
        self._ceiling: Size | None = None
        self._examples: Any = None
        self._sizes: Any = None  # of all examples, as a numpy array with a row for each

    def loader(self, examples: Any) -> Any:
        """A data loader that gives a whole step at a time."""
        args = self._task.args
        self._examples = examples
        self.sampler = StepSampler(len(examples), self._rows_a_step, self._users_batch_size * self._ranks, args)
        return DataLoader(
            _Steps(len(examples), self._step_of),
            batch_sampler=self.sampler,
            collate_fn=_as_it_is,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            pin_memory=args.dataloader_pin_memory,
            # jobctl's ranks are never spawned, and the task cannot be pickled.
            multiprocessing_context="fork" if args.dataloader_num_workers else None,
        )

    def stream_steps(self, take: Callable[[int], list[Record]]) -> Iterator[list[MicroBatch]]:
        """Each rank takes its rows from its own stream, and all of them are dealt anew."""
        while True:
            rows_by_rank: list[Any] = [None] * self._ranks
            torch.distributed.all_gather_object(rows_by_rank, take(self._rows_a_step // self._ranks))
            rows = list(itertools.chain(*rows_by_rank))
            sizes = self._sizes_by(_lengths_in_records(rows))
            own = self._deal(_as_sizes(sizes))[self._task.context.rank]
            yield [self._micro_batch([rows[place] for place in places], filler=rows[0]) for places in own]

    def begin(self, max_steps: int) -> None:
        """Call on every rank, once the model is on its device and before the first batch is read."""
        self.kernel = self._kernel_that_keeps_rows_apart()
        if self.sampler is None:
            return
        self._sizes = self._sizes_of_dataset(self._examples)
        heaviest_step = self._heaviest_step(self.sampler, max_steps)
        sizes = _as_sizes(self._sizes[heaviest_step])
        if self._batch_size < self._users_batch_size:
            self._ceiling = self._lowered_ceiling(sizes)
        deal = self._deal(sizes)
        by_weight = sorted(itertools.chain(*deal), key=lambda rows: self._size_of(rows, sizes).total, reverse=True)
        # From a step's second micro-batch on, the gradients take memory too.
        count = min(2, len(deal[0]))
        heaviest = [self._examples[int(heaviest_step[place])] for place in by_weight[0]]
        self.trial = [self._micro_batch(heaviest, filler=heaviest[0])._replace(items=0)] * count

    def set_epoch(self, epoch: int) -> None:
        if self.sampler:
            self.sampler.epoch = epoch

    @property
    def description(self) -> str:
        if self.kernel:
            return f"each step's rows are dealt by length, and computed without padding ({self.kernel.value})"
        return "each step's rows are dealt by length, and padded in groups of similar length"

    def _kernel_that_keeps_rows_apart(self) -> flat.Kernel | None:
        task = self._task
        if not task.can_flatten:
            return None
        for kernel in flat.kernels_to_try(task.trainer.model, task.args):
            is_sound = flat.keeps_rows_apart(task.trainer, kernel)
            compat.forget_zero3_trace(task.trainer)
            if not task.context.agreement.is_true_on_any_rank(not is_sound):
                return kernel
        return None

    def _sizes_of_dataset(self, examples: Any) -> Any:
        parts = []
        for table in examples.with_format("arrow").iter(_ROWS_READ_AT_ONCE):
            parts.append(self._sizes_by(_lengths_in_table(table)))
        return numpy.concatenate(parts)

    def _sizes_by(self, lengths_of: LengthsOf) -> Any:
        parts = self._task.sizes(lengths_of, are_flat=self.kernel is not None)
        return numpy.column_stack(parts).astype(numpy.int32)

    def _heaviest_step(self, sampler: StepSampler, max_steps: int) -> Any:
        """The rows of the step that allows the largest micro-batch."""
        totals = self._sizes.sum(axis=1)

        def weight(rows: Any) -> tuple[float, int]:
            lengths = totals[rows]
            longest = lengths.max()
            ranks_share = max(longest, lengths.sum() / self._ranks)
            return min(ranks_share, longest * self._users_batch_size), longest

        steps = itertools.chain.from_iterable(map(sampler.steps_of, range(_EPOCHS_SEARCHED)))
        return max(itertools.islice(steps, max_steps), key=weight)

    def _lowered_ceiling(self, heaviest_step: list[Size]) -> Size:
        """The heaviest micro-batch, shrunk as the batch size was. Lighter steps stay as they are."""
        batches = itertools.chain(*self._deal(heaviest_step))
        heaviest = dealing.longest([self._size_of(rows, heaviest_step) for rows in batches])
        return heaviest.times(self._batch_size / self._users_batch_size)

    def _deal(self, sizes: Sequence[Size]) -> dealing.Deal:
        # The user's micro-batch with the step's longest row in it would have been this large.
        batch_size = self._users_batch_size if self.sampler else self._batch_size
        budget = dealing.longest(sizes).times(batch_size)
        if self._ceiling:
            budget = budget.at_most(self._ceiling)
        if self.kernel:
            return dealing.deal_flat(sizes, self._ranks, budget)
        return dealing.deal_padded(sizes, self._ranks, budget, self._batch_cost)

    def _size_of(self, rows: Rows, sizes: Sequence[Size]) -> Size:
        if self.kernel:
            return dealing.flat_size(rows, sizes)
        return dealing.padded_size(rows, sizes)

    def _step_of(self, numbers: list[int]) -> list[MicroBatch]:
        sizes = _as_sizes(self._sizes[numbers])
        shortest = min(range(len(sizes)), key=lambda place: sizes[place].total)
        filler = self._examples[numbers[shortest]]
        step = []
        for places in self._deal(sizes)[self._task.context.rank]:
            rows = []
            if places:  # in one read, as torch's loader would
                rows = self._examples.__getitems__([numbers[place] for place in places])
            step.append(self._micro_batch(rows, filler))
        return step

    def _micro_batch(self, rows: list[Record], filler: Record) -> MicroBatch:
        """A rank without rows computes the filler, since sharded weights need every rank in every pass."""
        if not rows:
            return self._micro_batch([filler], filler)._replace(items=0)
        task = self._task
        if self.kernel and task.takes_flat_batches:
            inputs = flat.collate(rows, task.args.pad_to_multiple_of)
            return MicroBatch(inputs, task.loss_items(inputs), flat.lengths_in(inputs))
        inputs = dict(task.trainer.data_collator(rows))
        if self.kernel is None:
            return MicroBatch(inputs, task.loss_items(inputs))
        flat_inputs = flat.collate(unpadding.rows_of(inputs))
        return MicroBatch(inputs, task.loss_items(inputs), flat.lengths_in(flat_inputs), flat_inputs)


@dataclasses.dataclass(frozen=True)
class _Steps:
    """A dataset that is asked for all the rows of a step at once."""

    rows: int
    step_of: Callable[[list[int]], list[MicroBatch]]

    def __len__(self) -> int:
        return self.rows

    def __getitems__(self, numbers: list[int]) -> list[MicroBatch]:
        return self.step_of(numbers)


def _as_it_is(step: list[MicroBatch]) -> list[MicroBatch]:
    return step


def _lengths_in_records(records: list[Record]) -> LengthsOf:
    return lambda column: numpy.array([len(record[column]) for record in records])


def _lengths_in_table(table: Any) -> LengthsOf:
    return lambda column: pyarrow.compute.list_value_length(table[column]).to_numpy()


def _as_sizes(array: Any) -> list[Size]:
    return [Size(*row) for row in array.tolist()]


def _batch_cost(task: BatchedTask) -> float:
    if not task.on_gpu:
        return _CPU_BATCH_COST
    model = task.trainer.model
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    operations_a_position = 6 * sum(compat.parameter_count(weight) for weight in model.parameters())
    cost = layers * _OPERATIONS_A_LAUNCH / operations_a_position
    if task.args.fsdp or task.spec.zero_stage >= 2:
        cost += _SHARDED_BATCH_COST
    return float(cost)
