"""transformers' tokenizers, as the code that makes examples wants them."""

import copy
import functools
import hashlib
import inspect
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import transformers

from jobctl.core.data import Record
from jobctl.core.data.forms import ModelTraits
from jobctl.core.examples import Chat, adds_bos
from jobctl.core.examples.templates import TemplateCheck
from jobctl.core.store.files import Json
from jobctl.ranks.failure import Failure
from jobctl.ranks.worker import models

_SETTINGS = ("truncation_side", "model_max_length", "model_input_names", "split_special_tokens", "special_tokens_map")
# What a saved tokenizer remembers of its last call, and of how it was loaded.
_PASSING_KEYS = {"tokenizer.json": ("truncation", "padding"), "tokenizer_config.json": ("is_local", "local_files_only")}


class JobTokenizer:
    def __init__(self, processor: Any, chat_template: str | None = None) -> None:
        """`chat_template` stands in for the processor's own."""
        self._processor = processor
        self._tokenizer = models.tokenizer_of(processor)
        self._other_template = chat_template

    @functools.cached_property
    def chat_template(self) -> str | None:
        template: str | dict[str, str] | None = self._other_template or self._processor.chat_template
        if isinstance(template, dict):  # several, by name
            return "\n".join(template.values())
        return template

    @property
    def bos_token(self) -> str | None:
        token: str | None = self._tokenizer.bos_token
        return token

    @property
    def eos_token(self) -> str | None:
        token: str | None = self._tokenizer.eos_token
        return token

    def render(self, chat: Chat) -> str:
        return str(self._apply(chat, tokenize=False))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, verbose=False)["input_ids"])

    def encode_chat(self, chat: Chat) -> list[int]:
        return list(self._tokenized(chat)["input_ids"])

    def token_starts(self, chat: Chat) -> list[int]:
        return [start for start, _ in self._tokenized(chat).encodings[0].offsets]

    def assistant_mask(self, chat: Chat) -> list[bool]:
        tokenized = self._tokenized(chat, return_assistant_tokens_mask=True)
        return [bool(flag) for flag in tokenized["assistant_masks"]]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _tokenized(self, chat: Chat, **options: Any) -> Any:
        return self._apply(chat, tokenize=True, return_dict=True, tokenizer_kwargs={"verbose": False}, **options)

    def _apply(self, chat: Chat, **options: Any) -> Any:
        options |= {"chat_template": self._other_template, "add_generation_prompt": chat.awaits_answer}
        return self._processor.apply_chat_template(chat.turns, **(options | chat.options))


class DataFitting:
    """Fits a run's records to its model: what decides their form, and the check of every conversation."""

    def __init__(self, settings: Json, checkpoint: Path | None, training: Json, **traits: bool) -> None:
        self._load = functools.partial(models.load_processor, settings, checkpoint)
        self._training = training
        self.tokenizer = self._load(with_images=False)
        self.chat_template = _template_for_training(self.tokenizer, training)
        tokenizer = JobTokenizer(self.tokenizer, self.chat_template)
        self._check = TemplateCheck(tokenizer, training.get("chat_template_kwargs"))
        self.traits = ModelTraits(tokenizer.chat_template, tokenizer.bos_token, adds_bos(tokenizer), **traits)

    @functools.cached_property
    def image_processor(self) -> Any:
        return self._load(with_images=True)

    def fit(self, record: Record, where: str) -> Record:
        if "images" in record:
            return self._check_with_images.fit(record, where)
        return self._check.fit(record, where)

    @functools.cached_property
    def _check_with_images(self) -> TemplateCheck:
        template = _template_for_training(self.image_processor, self._training)
        return TemplateCheck(JobTokenizer(self.image_processor, template))


def fingerprint(tokenizer: Any) -> str:
    """A hash of the tokenizer as it is now, with its added tokens and its template, wherever it came from."""
    digest = hashlib.sha256(type(tokenizer).__qualname__.encode())
    # It does not save all that can be set on it.
    settings = [getattr(tokenizer, name, None) for name in _SETTINGS]
    digest.update(repr(settings).encode())
    is_remote_code = not type(tokenizer).__module__.startswith("transformers.")
    if is_remote_code:
        digest.update(Path(inspect.getfile(type(tokenizer))).read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                digest.update(os.fsencode(path.relative_to(folder)))
                digest.update(hashlib.sha256(_lasting_content(path)).digest())
    return digest.hexdigest()


def _lasting_content(path: Path) -> bytes:
    if path.name not in _PASSING_KEYS:
        return path.read_bytes()
    stored = json.loads(path.read_bytes())
    lasting = {key: value for key, value in stored.items() if key not in _PASSING_KEYS[path.name]}
    return json.dumps(lasting).encode()


def _template_for_training(processor: Any, training: Json) -> str | None:
    """The template that TRL would put in place of the processor's own. It is needed before there is a trainer."""
    template = None
    place = training.get("chat_template_path")
    if place and os.path.isfile(place):
        template = Path(place).read_text(encoding="utf-8")
    elif place:
        template = transformers.AutoTokenizer.from_pretrained(place).get_chat_template()
    if not training.get("assistant_only_loss"):
        return template
    processor = copy.copy(processor)
    processor.chat_template = template or processor.chat_template
    return _with_assistant_marks(processor) or template


def _with_assistant_marks(processor: Any) -> str | None:
    """TRL's version of the template, with the assistant's turns marked. None if the processor's own has marks."""
    from trl.chat_template_utils import get_training_chat_template, has_generation_markers  # slow to import

    if processor.chat_template is None:
        return None
    try:
        if "require_prefix_preservation" in inspect.signature(get_training_chat_template).parameters:
            marked: str | None = get_training_chat_template(processor, require_prefix_preservation=False)
        elif has_generation_markers(processor.chat_template):  # an older TRL does not look for itself
            marked = None
        else:
            marked = get_training_chat_template(processor)
    except ValueError as error:
        raise Failure("config_mismatch", f"training.assistant_only_loss cannot be used: {error}") from error
    return marked
