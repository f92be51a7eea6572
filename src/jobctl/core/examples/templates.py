"""Whether a chat template writes all of a conversation. Many drop what they do not know, without a word."""

import functools
import json

from jobctl.core.data import Record, bad
from jobctl.core.data.conformed import TURN_COLUMNS
from jobctl.core.data.turns import ROLES, Turn, has_no_loss, new_turn
from jobctl.core.examples import Chat, Tokenizer, tracing
from jobctl.core.examples.tracing import Piece, Trace

_OTHER_TEMPLATE = "set model.chat_template to a Jinja file that"


def chat_of(record: Record, turns: list[Turn], defaults: Record, *, awaits_answer: bool = False) -> Chat:
    """`defaults` are the experiment's own chat_template_kwargs."""
    options = {"tools": json.loads(record.get("tools") or "null")}
    return Chat(turns, options | defaults | (record.get("chat_template_kwargs") or {}), awaits_answer)


class TemplateCheck:
    def __init__(self, tokenizer: Tokenizer, defaults: Record | None = None) -> None:
        self._tokenizer = tokenizer
        self._defaults = defaults or {}

    def fit(self, record: Record, where: str) -> Record:
        self.require_whole(record, where)
        return self.adapted(record)

    def adapted(self, record: Record) -> Record:
        """A conversational record as this template wants it."""
        adapted = dict(record)
        for column in TURN_COLUMNS:
            if column in record:
                adapted[column] = [self._adapted_turn(turn) for turn in record[column]]
        return adapted

    def require_whole(self, record: Record, where: str) -> None:
        """Raises InputError unless the template writes all of a conversational record."""
        if not self._tokenizer.chat_template:
            cause = "this is a conversation, but the tokenizer has no chat template"
            raise bad(where, cause, "set model.chat_template to a Jinja file, or data.layout to plain")
        for chat in self._chats_in(self.adapted(record)):
            self._check_roles(chat, where)
            if "images" in record:
                chat = self._as_processors_give_it(chat, where)
            self._check_text(chat, where)

    def ignores_tools(self, record: Record) -> bool:
        """Whether the descriptions of the record's tools leave no trace."""
        chat = self._chats_in(self.adapted(record))[0]
        if not chat.options["tools"] or "images" in record:
            return False
        without = chat._replace(options=chat.options | {"tools": None})
        try:
            return self._tokenizer.render(chat) == self._tokenizer.render(without)
        except Exception:  # it cannot do without them
            return False

    def _chats_in(self, record: Record) -> list[Chat]:
        prompt = record.get("prompt", [])
        whole = [prompt + record[column] for column in TURN_COLUMNS if column in record and column != "prompt"]
        chats = [chat_of(record, turns, self._defaults) for turns in whole]
        if prompt:
            chats.append(chat_of(record, prompt, self._defaults, awaits_answer=True))
        return chats

    def _check_roles(self, chat: Chat, where: str) -> None:
        """Many templates write any name as a role, and the model has never seen that one."""
        template = self._tokenizer.chat_template or ""
        for number, turn in enumerate(chat.turns, 1):
            role = turn["role"]
            if role not in ROLES and f"'{role}'" not in template and f'"{role}"' not in template:
                cause = f"turn {number} has the role {role}, which the chat template does not know"
                raise bad(where, cause, f"write one of {', '.join(ROLES)}, or {_OTHER_TEMPLATE} names it")

    def _check_text(self, chat: Chat, where: str) -> None:
        trace = Trace(chat)
        try:
            rendered = self._tokenizer.render(trace.chat)
        except Exception as error:  # a template is a program, and may raise anything
            roles = ", ".join(turn["role"] for turn in chat.turns[:8])
            cause = f"the chat template refuses this conversation ({roles}): {tracing.without_marks(str(error))}"
            raise bad(where, cause, f"change the conversation, or {_OTHER_TEMPLATE} takes it") from None
        lost = [piece for piece in trace.lost_in(rendered) if not _may_be_dropped(piece, chat)]
        if lost:
            raise bad(where, *_explain(lost, chat))

    def _as_processors_give_it(self, chat: Chat, where: str) -> Chat:
        if any(map(has_no_loss, chat.turns)):
            raise bad(where, "a turn has weight 0, which does not go with images", "write prompt and completion")
        return chat._replace(turns=[turn | {"content": _as_parts(turn["content"])} for turn in chat.turns])

    def _adapted_turn(self, turn: Turn) -> Turn:
        if "tool_calls" not in turn or self._takes_arguments_as_objects:
            return turn
        return turn | {"tool_calls": [_with_arguments_as_text(call) for call in turn["tool_calls"]]}

    @functools.cached_property
    def _takes_arguments_as_objects(self) -> bool:
        """Most do. The others raise, or write Python's own spelling of the object."""
        function = {"name": "look", "arguments": {"at": "it"}}
        call = {"type": "function", "id": "call00001", "function": function}
        turns = [new_turn("user", "Look."), new_turn("assistant", "") | {"tool_calls": [call]}]
        try:
            return str(function["arguments"]) not in self._tokenizer.render(Chat(turns, {}))
        except TypeError:
            return False
        except Exception:  # for another reason, which the record's own check will name
            return True


def _with_arguments_as_text(call: Record) -> Record:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def _as_parts(content: str | list[Record]) -> list[Record]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


def _may_be_dropped(piece: Piece, chat: Chat) -> bool:
    """Reasoning models never see their earlier reasoning, in use either."""
    is_last_answer = piece.turn == len(chat.turns) - 1 and not chat.awaits_answer
    return piece.kind == tracing.REASONING and not is_last_answer


def _explain(lost: list[Piece], chat: Chat) -> tuple[str, str]:
    """The cause and the remedy."""
    first = lost[0]
    place = f"turn {first.turn + 1} ({chat.turns[first.turn]['role']})"
    if Piece(first.turn, tracing.CALL) in lost:
        return f"the chat template ignores the tool call of {place}", f"{_OTHER_TEMPLATE} writes tool calls"
    cause = f"the chat template drops the {first.kind} of {place}"
    return cause, f"{_OTHER_TEMPLATE} writes it, or take it out of the data"
