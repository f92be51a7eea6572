"""Generating from prompts, with the same result on any number of ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import LogitsProcessorList

from jobctl.core.data import Record, conformed
from jobctl.core.examples.templates import chat_of
from jobctl.core.store.files import Json
from jobctl.ranks.worker import gathering, models, ranks
from jobctl.ranks.worker.failure import Failure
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
    """Training must draw the same random numbers whether or not it was evaluated."""
    device, was_training = trainer.args.device, trainer.model.training
    trainer.model_wrapped.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield
    trainer.model_wrapped.train(was_training)


def _prompt_text(task: "Task", row: Record) -> str:
    prompt = conformed.prompt_of(row)
    if not prompt:
        raise Failure("bad_data", "a metric needs generations, and a record has no prompt to generate from")
    if isinstance(prompt, str):
        return prompt
    if "images" in row:
        from trl.data_utils import prepare_multimodal_messages

        prompt = prepare_multimodal_messages(prompt, images=row["images"])
    return JobTokenizer(task.processor).render(chat_of(row, prompt, task.template_options, awaits_answer=True))


def merged_settings(defaults: Json, given: Json) -> Json:
    """Greedy, unless they say otherwise."""
    if "max_length" in given:
        defaults = {name: value for name, value in defaults.items() if name != "max_new_tokens"}
    return {"do_sample": False} | defaults | given


def generate(task: "Task", rows: Any, settings: Json, *, seed: int, batch_size: int) -> list[Generation]:
    """Call on every rank, `evaluation_mode`."""
    settings = merged_settings(task.generation_defaults(), settings)

    def work(part: range) -> list[Generation]:
        torch.manual_seed(seed + part.start)
        task.context.journal.pulse()
        return _generate_batch(task, [rows[index] for index in part], settings)

    with gathering.for_generation(task) as is_sharded:
        settings = {"synced_gpus": is_sharded} | settings
        batches = ranks.by_batch(len(rows), batch_size, work)
    return [each for batch in batches for each in batch]


def _generate_batch(task: "Task", rows: list[Record], settings: Json) -> list[Generation]:
    trainer, tokenizer = task.trainer, models.tokenizer_of(task.private_processor)
    model = trainer.accelerator.unwrap_model(trainer.model)
    has_encoder = model.config.is_encoder_decoder
    options: Json = (
        {"truncation": True, "max_length": getattr(task, "max_length", None)}
        if has_encoder
        else {"padding_side": "left"}
    )
    if "images" in rows[0]:
        options["images"] = [row["images"] for row in rows]
    else:
        options["return_token_type_ids"] = False
    plain = not isinstance(conformed.prompt_of(rows[0]), list)  # a chat template writes the special tokens itself
    texts = [_prompt_text(task, row) for row in rows]
    inputs = task.private_processor(
        text=texts, padding=True, add_special_tokens=plain, return_tensors="pt", **options
    ).to(trainer.args.device)
    with trainer.accelerator.autocast():
        return continue_batch(model, tokenizer, inputs, settings, task.context.journal.pulse)


def continue_batch(
    model: Any, tokenizer: Any, inputs: Any, settings: Json, pulse: Callable[[], None]
) -> list[Generation]:
    """`pulse` is called at each token, so that a long batch is not taken for a hang."""
    skipped = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    ends = models.end_token_ids(model, tokenizer)
    ours = {"eos_token_id": ends or None, "pad_token_id": tokenizer.pad_token_id, "use_cache": True}
    settings = {"synced_gpus": False} | ours | settings | {"num_return_sequences": 1}
    if "max_new_tokens" in settings or "max_length" not in settings:
        wanted = settings.get("max_new_tokens") or _NEW_TOKENS
        positions = positions_of(model)
        settings["max_new_tokens"] = max(1, min(wanted, positions - skipped)) if positions else wanted

    def pulsing(_: Any, scores: Any) -> Any:
        pulse()
        return scores

    made = model.generate(**inputs, **settings, tokenizer=tokenizer, logits_processor=LogitsProcessorList([pulsing]))
    found = []
    for ids in made[:, skipped:].tolist():
        length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        text = tokenizer.decode(ids[:length], skip_special_tokens=True)
        was_stopped = ids[-1:] == [tokenizer.pad_token_id] or len(ids) < settings.get("max_new_tokens", 0)
        found.append(Generation(text, ids[: length + 1], has_ended=length < len(ids) or was_stopped))
    return found


def positions_of(model: Any) -> int | None:
    positions: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None
