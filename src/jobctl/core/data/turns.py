"""Conversations as ShareGPT and OpenAI write them → the turns that chat templates expect."""

import json
from typing import Any

from jobctl.core.data import Record, bad, excerpt, excess
from jobctl.core.errors import suggest

Turn = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
_ROLE_NAMED = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TURN_EXAMPLE = 'write [{"role": …, "content": …}]'
_CALL_EXAMPLE = 'write {"name": …, "arguments": {…}}'


def new_turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def has_no_loss(turn: Turn) -> bool:
    return turn.get("weight") == 0


def read_turns(value: Any, column: str, where: str, *, with_images: bool = False) -> list[Turn]:
    """`with_images` leaves lists of parts as they are, since they say where the images go."""
    written = value
    if isinstance(value, dict):  # a lone turn
        written = [value]
    if not isinstance(written, list) or not written:
        raise bad(where, f"{column} cannot be {excerpt(value)}", _TURN_EXAMPLE)
    turns = [_read_turn(turn, column, where, with_images) for turn in written]
    if turns[0]["role"] == "developer":  # OpenAI's newer name for it
        turns[0]["role"] = "system"
    if "from" in written[0]:
        _number_the_calls(turns)
    return turns


def read_history(value: Any, where: str) -> list[Turn]:
    """Alpaca's earlier rounds, each a pair of texts."""
    rounds = parsed_if_text(value)
    if not isinstance(rounds, list) or not all(map(_is_pair_of_texts, rounds)):
        raise bad(where, f"history cannot be {excerpt(value)}", 'write [["an earlier question", "its answer"], …]')
    turns = []
    for question, answer in rounds:
        turns += [new_turn("user", question), new_turn("assistant", answer)]
    return turns


def read_tools(value: Any, where: str) -> list[Record] | None:
    """Each as {"type": "function", "function": {…}}. ShareGPT leaves that wrapper out."""
    tools = parsed_if_text(value)
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise bad(where, f"tools cannot be {excerpt(value)}", "write a list of the functions' JSON schemas")
    return [_wrapped(tool) for tool in tools]


def parsed_if_text(value: Any) -> Any:
    """A table holds a list as JSON text. Other text is left for the caller to refuse."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return value
    if excess.is_too_deep(parsed):
        return value
    return parsed


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _wrapped(tool: Record) -> Record:
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _read_turn(written: Any, column: str, where: str, with_images: bool) -> Turn:
    if not isinstance(written, dict) or not isinstance(written.get("role") or written.get("from"), str):
        raise bad(where, f"{column} needs turns that each have a role", _TURN_EXAMPLE)
    # Parquet gives every turn each key that any turn has.
    others = {key: value for key, value in written.items() if value is not None}
    speaker = others.pop("role", None) or others.pop("from")
    content = others.pop("content", others.pop("value", None))
    calls = others.pop("tool_calls", others.pop("function_call", None))
    weight = others.pop("weight", 1)
    if speaker == "function_call":
        calls = content
        content = ""
    if content is None and not calls and not others.keys() & REASONING_KEYS:
        raise bad(where, f"a turn of {column} has no content", _remedy_for_no_content(others))
    role = _ROLE_NAMED.get(speaker.lower(), speaker)
    turn = {"role": role, "content": _read_content(content, role, where, with_images), **others}
    if calls:
        turn["tool_calls"] = _read_calls(calls, where)
    if weight not in (0, 1):
        raise bad(where, f"a turn's weight cannot be {excerpt(weight)}", "write 0 for no loss, or 1")
    if weight == 0:
        turn["weight"] = 0
    return turn


def _remedy_for_no_content(others: Record) -> str:
    if not others:
        return "give it some text, or remove the turn"
    return suggest(next(iter(others)), ["content"])


def _read_content(content: Any, role: str, where: str, with_images: bool) -> Any:
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_parts and with_images:
        return [{key: value for key, value in part.items() if value is not None} for part in content]
    if is_parts and all(part["type"] in _TEXT_PARTS for part in content):
        return "".join(str(part.get("text") or "") for part in content)
    if role == "tool" or not isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not is_parts:
        raise bad(where, f"a turn's content cannot be {excerpt(content)}", "write text, or a list of text parts")
    kind = next(part["type"] for part in content if part["type"] not in _TEXT_PARTS)
    remedy = "keep only the text parts; images need task: sft, a vision model and the column images"
    raise bad(where, f"a turn has a part of the type {kind}, which the model would not see", remedy)


def _read_calls(value: Any, where: str) -> list[Record]:
    calls = parsed_if_text(value)
    if not isinstance(calls, list):
        calls = [calls]
    return [_read_call(call, where) for call in calls]


def _read_call(call: Any, where: str) -> Record:
    function = None
    if isinstance(call, dict):
        function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise bad(where, f"a tool call cannot be {excerpt(call)}", _CALL_EXAMPLE)
    # OpenAI holds them as JSON text, which a template would encode a second time.
    arguments = parsed_if_text(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        cause = f"the arguments of {function['name']} are not a JSON object: {excerpt(arguments)}"
        raise bad(where, cause, _CALL_EXAMPLE)
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        read["id"] = call["id"]
    return read


def _number_the_calls(turns: list[Turn]) -> None:
    """ShareGPT ties a result to its call by order, and templates by id. Mistral's wants nine letters or digits."""
    count = 0
    unanswered: list[Record] = []
    for turn in turns:
        if "tool_calls" in turn:
            unanswered = list(turn["tool_calls"])
            for call in unanswered:
                count += 1
                call.setdefault("id", f"call{count:05}")
        elif turn["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            turn.setdefault("tool_call_id", call["id"])
            turn.setdefault("name", call["function"]["name"])
