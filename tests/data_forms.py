"""One record of each form that people have, with the text that must and must not carry loss."""

import json
from typing import NamedTuple

STORY = "The tailor has a red boat."
QUESTION = "What colour is the boat?"
ANSWER = "It is red."
SYSTEM = "Answer briefly."
WRONG = "A wrong guess."
TOOL = {
    "name": "colour_of",
    "description": "Looks up a colour",
    "parameters": {"type": "object", "properties": {"thing": {"type": "string", "description": "What to look at"}}},
}
CALL = {"name": "colour_of", "arguments": {"thing": "dinghy"}}


class Form(NamedTuple):
    record: dict
    with_loss: list[str]
    without_loss: list[str] = ()
    task: str = "sft"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


OPENAI_CALL = {"id": "a1b2c3d4e", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
FORMS = {
    "alpaca": Form({"instruction": QUESTION, "input": STORY, "output": ANSWER}, [ANSWER], [QUESTION, STORY]),
    "alpaca with history": Form(
        {"instruction": QUESTION, "input": "", "output": ANSWER, "system": SYSTEM, "history": [[STORY, "Noted."]]},
        [ANSWER],
        [SYSTEM, STORY, "Noted.", QUESTION],
    ),
    "dolly": Form(
        {"instruction": QUESTION, "context": STORY, "response": ANSWER, "category": "closed_qa"},
        [ANSWER],
        [QUESTION, STORY],
    ),
    "question": Form({"question": QUESTION, "answer": ANSWER}, [ANSWER], [QUESTION]),
    "sharegpt": Form({"conversations": [said("human", QUESTION), said("gpt", ANSWER)]}, [QUESTION, ANSWER]),
    "sharegpt with weights": Form(
        {"conversations": [said("human", QUESTION, weight=0.0), said("gpt", ANSWER, weight=1.0)]}, [ANSWER], [QUESTION]
    ),
    "sharegpt with tools": Form(
        {
            "conversations": [
                said("human", QUESTION),
                said("function_call", json.dumps(CALL)),
                said("observation", "crimson"),
                said("gpt", ANSWER),
            ],
            "tools": json.dumps([TOOL]),
        },
        [QUESTION, "colour_of", "dinghy", "crimson", ANSWER],
    ),
    "openai parts": Form(
        {"messages": [turn("user", parts(STORY, f" {QUESTION}")), turn("assistant", parts(ANSWER))]},
        [f"{STORY} {QUESTION}", ANSWER],
    ),
    "openai system column": Form(
        {"system": SYSTEM, "messages": [turn("user", QUESTION), turn("assistant", ANSWER)]}, [SYSTEM, QUESTION, ANSWER]
    ),
    "openai weights": Form(
        {
            "messages": [
                turn("user", QUESTION),
                turn("assistant", WRONG, weight=0),
                turn("user", "Look again."),
                turn("assistant", ANSWER, weight=1),
            ]
        },
        [QUESTION, "Look again.", ANSWER],
        [WRONG],
    ),
    "openai tools": Form(
        {
            "messages": [
                turn("user", QUESTION),
                {"role": "assistant", "tool_calls": [OPENAI_CALL]},
                turn("tool", "crimson", tool_call_id="a1b2c3d4e"),
                turn("assistant", ANSWER),
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        [QUESTION, "colour_of", "dinghy", "crimson", ANSWER],
    ),
    "reasoning": Form(
        {"messages": [turn("user", QUESTION), turn("assistant", f"<think>\n{STORY}\n</think>\n\n{ANSWER}")]},
        [STORY, ANSWER],
    ),
    "preference with a text prompt": Form(
        {"prompt": QUESTION, "chosen": [turn("assistant", ANSWER)], "rejected": [turn("assistant", WRONG)]},
        [ANSWER, WRONG],
        [QUESTION],
        "dpo",
    ),
    "sharegpt preference": Form(
        {"conversations": [said("human", QUESTION)], "chosen": said("gpt", ANSWER), "rejected": said("gpt", WRONG)},
        [ANSWER, WRONG],
        [QUESTION],
        "dpo",
    ),
    "alpaca preference": Form(
        {"instruction": QUESTION, "input": STORY, "chosen": ANSWER, "rejected": WRONG},
        [ANSWER, WRONG],
        [QUESTION, STORY],
        "dpo",
    ),
}
