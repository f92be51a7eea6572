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
from jobctl.ranks.failure import Failure
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import commits, devices, ranks, spreading
from jobctl.ranks.worker.data.store import DataStore
from jobctl.ranks.worker.generate.answerers import Answerer, base_settings, has_bf16

# Counters that all ranks share.
_NEXT_BATCH = "next batch"
_ROWS_DONE = "rows done"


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
    prompts = _prepare_prompts(context, answerer)
    done = set(ranks.on_first(lambda: _begin_attempt(context)))
    context.journal.max_steps = len(prompts)
    _warn_of_long_inputs(context, prompts, answerer.input_limit)

    _answer_batches(context, answerer, prompts, done, generating)
    ranks.wait_for_all()
    rows_done = len(done) + ranks.add_to(_ROWS_DONE, 0)
    is_complete = rows_done == len(prompts)
    context.journal.reach(rows_done)
    context.leave(stopping=not is_complete)
    if is_complete:
        ranks.on_first(lambda: _write_output(context, prompts, generating))
    context.agreement.barrier()  # rank 0 keeps the counters, so it must be the last to go
    devices.tear_down()


def _prepare_prompts(context: RankContext, answerer: Answerer) -> Any:
    """Every row as it came, with its record and that one's length."""
    spec = answerer.with_prompt_options(commits.spec_with_pinned_data(context))
    store = DataStore(context, spec, answerer.fitting)

    def rows() -> Iterator[Record]:
        for source in store.spec.train_data:
            recipe = store.recipe(source, evaluating=False)
            for raw in store.raw_records(source):
                if raw.lot("fraction") >= source.fraction:
                    continue
                record = recipe.apply(*raw)
                if record is not None:
                    length = answerer.length_of(record, raw.where)
                    yield {"row": json.dumps(raw.record, default=str), "record": json.dumps(record), "length": length}

    columns = {"row": "large_string", "record": "large_string", "length": "int64"}
    features = datasets.Features({name: datasets.Value(kind) for name, kind in columns.items()})
    prompts = store.cached_rows("prompts", context.spec.model, features, rows)
    if len(prompts) == 0:
        raise Failure("bad_data", "data.prompts is left without a row; see to data.preprocess")
    return prompts


def _begin_attempt(context: RankContext) -> list[int]:
    """Returns the rows that are done. Rank 0 makes every rank's file here, since NFS is slow to show it a new name."""
    generations.batches_dir(context.run).mkdir(mode=0o700, exist_ok=True)
    for rank in range(context.world_size):
        generations.batches_path(context.run, context.attempt, rank).touch()
    return sorted(generations.rows_done(context.run))


def _batches(lengths: list[int], size: int, done: set[int]) -> list[list[int]]:
    """The row numbers of each batch that is left. The batches are the same for any number of ranks."""
    # Longest first, so that a lack of memory shows at once.
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    batches = []
    for start in range(0, len(order), size):
        rows_left = [row for row in order[start : start + size] if row not in done]
        if rows_left:
            batches.append(rows_left)
    return batches


def _answer_batches(
    context: RankContext, answerer: Answerer, prompts: Any, done: set[int], settings: Generating
) -> None:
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
        records = [json.loads(text) for text in prompts[rows]["record"]]
        answers = answerer.answer(records, journal.pulse)
        generations.append_batch(path, dict(zip(rows, answers.values, strict=True)), answers.cut_off)
        journal.reach(len(done) + ranks.add_to(_ROWS_DONE, len(rows)))
    ranks.add_to(_NEXT_BATCH, len(batches))  # for the nodes that do not see the request yet


def _warn_of_long_inputs(context: RankContext, prompts: Any, limit: int | None) -> None:
    if not limit:
        return
    count = sum(length > limit for length in prompts["length"][:])
    if count:
        context.journal.warn("rows", f"{count} of {len(prompts)} rows are cut to the model's {limit} tokens")


def _write_output(context: RankContext, prompts: Any, settings: Generating) -> None:
    run = context.run
    journal = context.journal
    by_row: dict[int, Any] = {}
    cut_off = 0
    for batch, count in generations.read_batches(run):
        by_row |= batch
        cut_off += count
    if cut_off:
        remedy = "raise generation.max_new_tokens for longer ones"
        journal.warn("length", f"{cut_off} of {len(prompts)} generations were cut off before their end; {remedy}")
        journal.write_progress()
    path = generations.output_path(run)
    mode = context.spec.data_mode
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
