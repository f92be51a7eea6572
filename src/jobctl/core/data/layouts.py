"""How a prompt is given to the model: through its chat template, in the plain layout, or as the text that it is."""

from jobctl.core.data import bad
from jobctl.core.data.turns import Turn, has_no_loss

CHAT = "chat"
PLAIN = "plain"
TEXT = "text"
LAYOUTS = (CHAT, PLAIN, TEXT)
_ANSWER_HEADING = "### Response:\n"
_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": _ANSWER_HEADING}


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


def plain_prompt(turns: list[Turn], where: str) -> str:
    """The turns under headings, up to where the answer begins."""
    sections = []
    for turn in turns:
        text = _plain_text(turn, where)
        sections.append(_HEADINGS[turn["role"]] + text)
    return paragraphs(*sections, _ANSWER_HEADING)


def plain_answer(turns: list[Turn], where: str) -> str:
    if [turn["role"] for turn in turns] != ["assistant"] or has_no_loss(turns[0]):
        cause = "the plain layout needs the answer as one last turn of the assistant"
        raise bad(where, cause, "end the conversation with it, or use a model with a chat template")
    return _plain_text(turns[0], where)


def _plain_text(turn: Turn, where: str) -> str:
    if turn["role"] not in _HEADINGS or "tool_calls" in turn or not isinstance(turn["content"], str):
        cause = "the plain layout holds only the text of system, user and assistant turns"
        raise bad(where, cause, "use a chat template that writes this conversation")
    return turn["content"]


def layout_of(prompt: str | list[Turn]) -> str:
    """The layout that a finished prompt is in."""
    if isinstance(prompt, list):
        return CHAT
    if prompt.endswith(_ANSWER_HEADING) and _HEADINGS["user"] in prompt:
        return PLAIN
    return TEXT
