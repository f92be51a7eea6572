"""From records to what the model sees. `plan` and the job use the same code, each with a tokenizer of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jobctl.core.data.turns import Turn


class Chat(NamedTuple):
    """What a chat template is given."""

    turns: list[Turn]
    options: dict[str, Any]  # tools, and the template's own variables
    awaits_answer: bool = False  # the text ends by opening the assistant's turn


class Tokenizer(Protocol):
    @property
    def chat_template(self) -> str | None: ...

    @property
    def bos_token(self) -> str | None: ...

    @property
    def eos_token(self) -> str | None: ...

    def render(self, chat: Chat) -> str: ...

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer adds by itself."""

    def encode_chat(self, chat: Chat) -> list[int]: ...

    def token_starts(self, chat: Chat) -> list[int]:
        """Where each token begins in the rendered text."""

    def assistant_mask(self, chat: Chat) -> list[bool]:
        """For each token, whether the template has it within `{% generation %}`."""

    def decode(self, ids: list[int]) -> str: ...


def shared_length(*sequences: Sequence[Any]) -> int:
    """The length of the start that all the sequences have."""
    for place, items in enumerate(zip(*sequences, strict=False)):
        if len(set(items)) > 1:
            return place
    return min(map(len, sequences))


def adds_bos(tokenizer: Tokenizer) -> bool:
    first = tokenizer.encode("a")[:1]
    return tokenizer.bos_token is not None and tokenizer.decode(first) == tokenizer.bos_token
