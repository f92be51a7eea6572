"""Following each turn's text through a chat template, by marks that are put around it."""

import re
from typing import Any, NamedTuple

from jobctl.core.data import Record
from jobctl.core.data.turns import REASONING_KEYS, Turn
from jobctl.core.examples import Chat, Tokenizer, shared_length

# The kinds of piece, as an error names them.
TEXT = "text"
REASONING = "reasoning"
CALL = "tool call"
ARGUMENTS = "tool call's arguments"

# No filter of a template changes these characters, whether it escapes, encodes or changes case.
_MARK = re.compile(r"@~(\d+)~@")
_THINK_TAG = re.compile(r"(</?think>)")
_WITHOUT_MARGINS = re.compile(r"\S(.*\S)?", re.S)


class Piece(NamedTuple):
    turn: int  # its index
    kind: str


class Trace:
    """A conversation with a numbered mark before and after each of its pieces."""

    def __init__(self, chat: Chat) -> None:
        self._pieces: list[Piece] = []  # one for each mark
        self.chat = chat._replace(turns=[self._marked_turn(index, turn) for index, turn in enumerate(chat.turns)])

    def lost_in(self, rendered: str) -> list[Piece]:
        rendered_marks = {int(number) for number in _MARK.findall(rendered)}
        return [piece for number, piece in enumerate(self._pieces) if number not in rendered_marks]

    def span_of_turn(self, index: int, rendered: str, tokenizer: Tokenizer) -> range:
        """Where a turn's header, text and end token lie in the text without marks."""
        marks = self._marks_of(index, rendered)
        if not marks:
            return range(0)
        start = min(self._end_of_turn(index - 1, rendered, tokenizer), marks[0].start())
        end = self._end_of_turn(index, rendered, tokenizer)
        return range(len(without_marks(rendered[:start])), len(without_marks(rendered[:end])))

    def _end_of_turn(self, index: int, rendered: str, tokenizer: Tokenizer) -> int:
        """A conversation that stops at this turn shows what closes it. It may differ earlier, in its reasoning."""
        if index < 0:
            return 0
        marks = self._marks_of(index, rendered)
        if not marks:
            return self._end_of_turn(index - 1, rendered, tokenizer)
        last = marks[-1]
        try:
            so_far = tokenizer.render(self.chat._replace(turns=self.chat.turns[: index + 1]))
        except Exception:  # some templates take no conversation that stops here
            return last.end()
        closing = so_far.partition(last[0])[2]
        return last.end() + shared_length(closing, rendered[last.end() :])

    def _marks_of(self, index: int, rendered: str) -> list[re.Match[str]]:
        numbers = {str(number) for number, piece in enumerate(self._pieces) if piece.turn == index}
        return [mark for mark in _MARK.finditer(rendered) if mark[1] in numbers]

    def _marked_turn(self, index: int, turn: Turn) -> Turn:
        marked = turn | {"content": self._marked_content(index, turn["content"], turn["role"])}
        for key in REASONING_KEYS:
            if isinstance(turn.get(key), str):
                marked[key] = self._marked_text(turn[key], Piece(index, REASONING))
                break
        if "tool_calls" in turn:
            marked["tool_calls"] = [self._marked_call(index, call) for call in turn["tool_calls"]]
        return marked

    def _marked_content(self, index: int, content: Any, role: str) -> Any:
        if isinstance(content, list):
            return [self._marked_part(index, part, role) for part in content]
        if role != "assistant":
            return self._marked_text(content, Piece(index, TEXT))
        # Templates cut an answer at these tags, and write the parts anew.
        reasoning, tag, answer = content.rpartition("</think>")
        parts = _THINK_TAG.split(reasoning)
        parts[::2] = [self._marked_text(part, Piece(index, REASONING)) for part in parts[::2]]
        return "".join(parts) + tag + self._marked_text(answer, Piece(index, TEXT))

    def _marked_part(self, index: int, part: Record, role: str) -> Record:
        if "text" not in part:
            return part
        return part | {"text": self._marked_content(index, part["text"], role)}

    def _marked_call(self, index: int, call: Record) -> Record:
        arguments = call["function"]["arguments"]
        piece = Piece(index, ARGUMENTS)
        if isinstance(arguments, str):
            arguments = self._marked_text(arguments, piece)
        else:
            arguments = {name + self._mark(piece): value for name, value in arguments.items()}
        name = call["function"]["name"] + self._mark(Piece(index, CALL))
        return call | {"function": {"name": name, "arguments": arguments}}

    def _marked_text(self, text: str, piece: Piece) -> str:
        """The text with marks inside its margins, which a template may trim."""
        return _WITHOUT_MARGINS.sub(lambda core: self._mark(piece) + core[0] + self._mark(piece), text)

    def _mark(self, piece: Piece) -> str:
        self._pieces.append(piece)
        return f"@~{len(self._pieces) - 1}~@"


def without_marks(text: str) -> str:
    return _MARK.sub("", text)
