"""Generating from prompts, with the same result on any number of ranks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import LogitsProcessorList

from jobctl.core.data import Record, conformed
from jobctl.core.examples.templates import chat_of
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import gathering, models, ranks
from jobctl.ranks.worker.tokenizing import JobTokenizer

if TYPE_CHECKING:
    from jobctl.ranks.worker.tasks.base import Task

_NEW_TOKENS = 256


class Generation(NamedTuple):
    text: str
    ids: list[int]
    has_ended: bool  # by itself, before the limit on new tokens


@contextlib.contextmanager
def evaluation_mode(trainer: Any) -> Iterator[None]:
    """No dropout and no gradients. Training draws the same random numbers afterwards as if it had not been left."""
    was_training = trainer.model.training
    gpus = []
    if trainer.args.device.type == "cuda":
        gpus.append(trainer.args.device)
    trainer.model_wrapped.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=gpus):
        yield
    trainer.model_wrapped.train(was_training)


def _prompt_text(task: "Task", row: Record) -> str:
    prompt = conformed.prompt_of(row)
    if not prompt:
        raise Failure("bad_data", "a metric needs generations, and a record has no prompt to generate from")
    if isinstance(prompt, str):
        return prompt
    if "images" in row:
        from trl.data_utils import prepare_multimodal_messages  # slow to import

        prompt = prepare_multimodal_messages(prompt, images=row["images"])
    chat = chat_of(row, prompt, task.template_options, awaits_answer=True)
    return JobTokenizer(task.processor).render(chat)


def merged_settings(defaults: Json, given: Json) -> Json:
    """The arguments of `generate`: the user's over the task's defaults, and greedy unless either says otherwise."""
    if "max_length" in given:
        defaults = {name: value for name, value in defaults.items() if name != "max_new_tokens"}
    return {"do_sample": False} | defaults | given


def generate(task: "Task", rows: Any, settings: Json, *, seed: int, batch_size: int) -> list[Generation]:
    """A generation for each row. Call on every rank, in `evaluation_mode`."""
    settings = merged_settings(task.generation_defaults(), settings)

    def work(part: range) -> list[Generation]:
        torch.manual_seed(seed + part.start)
        task.context.journal.pulse()
        return _generate_batch(task, [rows[index] for index in part], settings)

    with gathering.for_generation(task) as is_sharded:
        settings = {"synced_gpus": is_sharded} | settings
        batches = ranks.by_batch(len(rows), batch_size, work)
    return list(itertools.chain.from_iterable(batches))


def _generate_batch(task: "Task", rows: list[Record], settings: Json) -> list[Generation]:
    trainer = task.trainer
    model = trainer.accelerator.unwrap_model(trainer.model)
    is_conversation = isinstance(conformed.prompt_of(rows[0]), list)
    options: Json = {
        "padding": True,
        "return_tensors": "pt",
        "add_special_tokens": not is_conversation,  # a chat template writes them itself
    }
    if model.config.is_encoder_decoder:
        options["truncation"] = True
        options["max_length"] = task.input_limit
    else:
        options["padding_side"] = "left"
    if "images" in rows[0]:
        options["images"] = [row["images"] for row in rows]
    else:
        options["return_token_type_ids"] = False
    texts = [_prompt_text(task, row) for row in rows]
    inputs = task.private_processor(text=texts, **options).to(trainer.args.device)
    tokenizer = models.tokenizer_of(task.private_processor)
    with trainer.accelerator.autocast():
        return continue_batch(model, tokenizer, inputs, settings, task.context.journal.pulse)


def continue_batch(
    model: Any, tokenizer: Any, inputs: Any, settings: Json, pulse: Callable[[], None]
) -> list[Generation]:
    """A generation for each row of `inputs`. It calls `pulse` at each token, so that a long batch is no hang."""
    # The output begins with the prompt, or with a decoder's start token.
    if model.config.is_encoder_decoder:
        leading_tokens = 1
    else:
        leading_tokens = inputs["input_ids"].shape[1]
    end_ids = models.end_token_ids(model, tokenizer)
    defaults = {
        "synced_gpus": False,
        "eos_token_id": end_ids or None,
        "pad_token_id": tokenizer.pad_token_id,
        "use_cache": True,
    }
    settings = defaults | settings | {"num_return_sequences": 1}
    if "max_new_tokens" in settings or "max_length" not in settings:
        wanted = settings.get("max_new_tokens") or _NEW_TOKENS
        settings["max_new_tokens"] = _new_tokens_that_fit(model, leading_tokens, wanted)

    def pulsing(_: Any, scores: Any) -> Any:
        pulse()
        return scores

    output = model.generate(**inputs, **settings, tokenizer=tokenizer, logits_processor=LogitsProcessorList([pulsing]))
    limit = settings.get("max_new_tokens", 0)
    return [_as_generation(ids, tokenizer, end_ids, limit) for ids in output[:, leading_tokens:].tolist()]


def _new_tokens_that_fit(model: Any, leading_tokens: int, wanted: int) -> int:
    positions = positions_of(model)
    if positions is None:
        return wanted
    return max(1, min(wanted, positions - leading_tokens))


def _as_generation(ids: list[int], tokenizer: Any, end_ids: list[int], limit: int) -> Generation:
    """`ids` are one row's new tokens, padded to the longest row."""
    for index, token in enumerate(ids):
        if token in end_ids:
            text = tokenizer.decode(ids[:index], skip_special_tokens=True)
            return Generation(text, ids[: index + 1], has_ended=True)
    # Without an end token, something else may have stopped it before the limit, such as a stop string.
    was_stopped = ids[-1:] == [tokenizer.pad_token_id] or len(ids) < limit
    return Generation(tokenizer.decode(ids, skip_special_tokens=True), ids, has_ended=was_stopped)


def positions_of(model: Any) -> int | None:
    """The length of the model's context. None if it has no limit."""
    positions: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions is None or positions <= 0:
        return None
    return positions
