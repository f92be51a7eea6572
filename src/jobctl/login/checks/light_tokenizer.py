"""A model's tokenizer without transformers. Where tokenizer.json is not at hand, each character is a token."""

from typing import Any

from jobctl.core.examples import Chat
from jobctl.core.store.files import Json
from jobctl.login.checks import jinja_chats
from jobctl.login.checks.jinja_chats import ANSWER_END, ANSWER_START
from jobctl.login.checks.tokenizer_files import TokenizerFiles


class LightTokenizer:
    def __init__(self, files: TokenizerFiles, model_config: Json) -> None:
        self._files = files
        self._real = _load(files)
        self._special_tokens = self._tokens_by_id(model_config) | files.special_tokens

    @property
    def counts_tokens(self) -> bool:
        return self._real is not None

    @property
    def chat_template(self) -> str | None:
        return self._files.chat_template

    @property
    def bos_token(self) -> str | None:
        return self._special_tokens.get("bos_token")

    @property
    def eos_token(self) -> str | None:
        return self._special_tokens.get("eos_token")

    def render(self, chat: Chat) -> str:
        return self._enclosed(chat).replace(ANSWER_START, "").replace(ANSWER_END, "")

    def encode(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=True)

    def encode_for_encoder(self, text: str, pair: str | None, limit: int | None) -> list[int]:
        """The tokenizer cuts it, since it knows which special tokens must stay."""
        if self._real is None:
            return self.encode(" ".join(filter(None, [text, pair])))
        if limit:
            self._real.enable_truncation(limit)
        ids: list[int] = self._real.encode(text, pair).ids
        self._real.no_truncation()
        return ids

    def encode_chat(self, chat: Chat) -> list[int]:
        return self._ids(self.render(chat), add_special_tokens=False)

    def token_starts(self, chat: Chat) -> list[int]:
        return [start for start, _ in self._offsets(self.render(chat))]

    def assistant_mask(self, chat: Chat) -> list[bool]:
        is_answer: list[bool] = []  # for each character
        for part in self._enclosed(chat).split(ANSWER_END):
            before, _, answer = part.partition(ANSWER_START)
            is_answer += [False] * len(before) + [True] * len(answer)
        return [any(is_answer[start:end]) for start, end in self._offsets(self.render(chat))]

    def decode(self, ids: list[int]) -> str:
        if self._real is None:
            return "".join(map(chr, ids))
        return str(self._real.decode(ids, skip_special_tokens=False))

    def _enclosed(self, chat: Chat) -> str:
        template = (chat.options.get("tools") and self._files.tool_template) or self._files.chat_template
        return jinja_chats.render_with_answers_enclosed(template or "", chat, self._special_tokens)

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._real is None:
            return list(map(ord, text))
        ids: list[int] = self._real.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        if self._real is None:
            return [(place, place + 1) for place in range(len(text))]
        offsets: list[tuple[int, int]] = self._real.encode(text, add_special_tokens=False).offsets
        return offsets

    def _tokens_by_id(self, model_config: Json) -> dict[str, str]:
        """Older tokenizers, such as GPT-2's, leave these to their class."""
        if self._real is None or "eos_token" in self._files.special_tokens:
            return {}
        ids = {role: model_config.get(f"{role}_id") for role in ("bos_token", "eos_token")}
        tokens = {role: self._real.id_to_token(id_) for role, id_ in ids.items() if isinstance(id_, int) and id_ >= 0}
        return {role: token for role, token in tokens.items() if token}


def _load(files: TokenizerFiles) -> Any:
    if files.json_path is None:
        return None
    import tokenizers

    try:
        real = tokenizers.Tokenizer.from_file(files.json_path)
    except Exception:  # the library has no error class, and the job's version of it may be newer
        return None
    real.no_truncation()
    real.no_padding()
    known = {token.content for token in real.get_added_tokens_decoder().values()}
    special_tokens = (*files.special_tokens.values(), *files.added_tokens)
    real.add_special_tokens([token for token in special_tokens if token not in known])
    return real
