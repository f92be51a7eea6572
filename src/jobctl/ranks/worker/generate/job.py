"""The ranks take batches from one queue, and each finished batch is on disk before the next begins."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

from jobctl.core.data import Record
from jobctl.core.store import attempts, files, generations
from jobctl.core.store.spec import Generating
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import commits, devices, ranks, spreading
from jobctl.ranks.worker.data.store import DataStore
from jobctl.ranks.worker.failure import Failure
from jobctl.ranks.worker.generate.answerers import Answerer, base_settings, has_bf16

_NEXT_BATCH, _ROWS_DONE = "next batch", "rows done"


def generate(context: RankContext) -> None:
    spec = context.spec
    assert spec.generating is not None
    generating = spec.generating
    on_gpu = devices.set_up(context, spec.train.gpus_per_node, with_deepspeed=False)
    transformers.logging.disable_progress_bar()
    settings = commits.model_settings(context)
    device = torch.device("cuda" if on_gpu else "cpu")
    placement = spreading.claim_gpus(
        context, base_settings(settings), None, spec.train.gpus_per_node, computes_in_half=has_bf16(device)
    )
    answerer = Answerer(spec, settings, device, placement)
    prompts = _prepare(context, answerer)
    done = set(ranks.on_first(lambda: _begin(context)))
    context.journal.max_steps = len(prompts)
    _warn_of_long_inputs(context, prompts, answerer.input_limit)

    _work_through(context, answerer, prompts, done, generating)
    ranks.wait_for_all()
    rows_done = len(done) + ranks.add_to(_ROWS_DONE, 0)
    is_complete = rows_done == len(prompts)
    context.journal.reach(rows_done)
    context.leave(stopping=not is_complete)
    if is_complete:
        ranks.on_first(lambda: _write_output(context, prompts, generating))
    context.agreement.on_any_rank()  # rank 0 keeps the counters, so it must be the last to go
    devices.tear_down()


def _prepare(context: RankContext, answerer: Answerer) -> Any:
    """Every row as it came, with its record and that one's length."""
    store = DataStore(context, answerer.with_prompt_options(commits.spec_with_pinned_data(context)), answerer.fitting)

    def rows() -> Iterator[Record]:
        for source in store.spec.train_data:
            recipe = store.recipe(source, evaluating=False)
            for raw in store.raw(source):
                record = recipe.apply(*raw) if raw.lot("fraction") < source.fraction else None
                if record is not None:
                    length = answerer.length_of(record, raw.where)
                    yield {"row": json.dumps(raw.record, default=str), "record": json.dumps(record), "length": length}

    columns = {"row": "large_string", "record": "large_string", "length": "int64"}
    features = datasets.Features({name: datasets.Value(kind) for name, kind in columns.items()})
    prompts = store.cached_rows("prompts", context.spec.model, features, rows)
    if not len(prompts):
        raise Failure("bad_data", "data.prompts is left without a row; see to data.preprocess")
    return prompts


def _begin(context: RankContext) -> list[int]:
    """The rows that are done. Rank 0 makes every rank's file, since NFS is slow to show it a new name."""
    generations.batches_dir(context.run).mkdir(mode=0o700, exist_ok=True)
    for rank in range(context.world_size):
        generations.batches_path(context.run, context.attempt, rank).touch()
    return sorted(generations.rows_done(context.run))


def _batches(lengths: list[int], size: int, done: set[int]) -> list[list[int]]:
    """Longest first, so that a lack of memory shows at once. They are the same for any number of ranks."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    whole = [order[start : start + size] for start in range(0, len(order), size)]
    left = [[row for row in batch if row not in done] for batch in whole]
    return [batch for batch in left if batch]


def _work_through(context: RankContext, answerer: Answerer, prompts: Any, done: set[int], settings: Generating) -> None:
    journal = context.journal
    batches = _batches(prompts["length"][:], settings.batch_size, done)
    path = generations.batches_path(context.run, context.attempt, context.rank)
    if context.rank == 0:
        print(f"answering {len(prompts) - len(done)} of {len(prompts)} rows, in {len(batches)} batches")
    journal.beat.can_save = True
    journal.enter(attempts.TRAINING)
    while not context.is_asked_to_stop():
        index = ranks.add_to(_NEXT_BATCH, 1) - 1
        if index >= len(batches):
            return
        rows = batches[index]
        torch.manual_seed(settings.seed + rows[0])
        answers = answerer.answer([json.loads(text) for text in prompts[rows]["record"]], journal.pulse)
        generations.append_batch(path, dict(zip(rows, answers.values, strict=True)), answers.cut_off)
        journal.reach(len(done) + ranks.add_to(_ROWS_DONE, len(rows)))
    ranks.add_to(_NEXT_BATCH, len(batches))  # for the nodes that do not see the request yet


def _warn_of_long_inputs(context: RankContext, prompts: Any, limit: int | None) -> None:
    count = sum(length > limit for length in prompts["length"][:]) if limit else 0
    if count:
        context.journal.warn("rows", f"{count} of {len(prompts)} rows are cut to the model's {limit} tokens")


def _write_output(context: RankContext, prompts: Any, settings: Generating) -> None:
    run, journal = context.run, context.journal
    by_row: dict[int, Any] = {}
    cut_off = 0
    for batch, count in generations.read_batches(run):
        by_row |= batch
        cut_off += count
    if cut_off:
        remedy = "raise generation.max_new_tokens for longer ones"
        journal.warn("length", f"{cut_off} of {len(prompts)} generations were cut off before their end; {remedy}")
        journal.write_progress()
    path, mode = generations.output_path(run), context.spec.data_mode
    # JSON may hold half a surrogate pair, which only its own escape can write.
    with files.drafted(path, mode) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number, text in enumerate(prompts["row"]):
            row = json.loads(text) | {generations.COLUMN: by_row[number]}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    if settings.output:
        with files.drafted(Path(settings.output), mode) as draft:
            shutil.copyfile(path, draft)
    print(f"wrote {len(prompts)} rows to {settings.output or path}")
    attempts.mark_done(run, context.launch)
