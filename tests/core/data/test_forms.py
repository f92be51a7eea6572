"""The forms that people's data takes, for each task."""

import json

import pytest
import yaml
from data_forms import ANSWER, CALL, FORMS, QUESTION, STORY, SYSTEM, TOOL, WRONG, said, turn

from jobctl import InputError
from jobctl.core.data import conformed
from jobctl.core.data.forms import ModelTraits
from jobctl.core.data.labels import LabelSet
from jobctl.core.data.recipe import Recipe

CHAT_MODEL = ModelTraits("a template")
BASE_MODEL = ModelTraits()
ASKED = turn("user", f"{QUESTION}\n\n{STORY}")
ANSWERED = turn("assistant", ANSWER)
PLAIN = f"### Instruction:\n{QUESTION}\n\n{STORY}\n\n### Response:\n"


def conform(record, task="sft", model=CHAT_MODEL, **data):
    """`record` may be the name of one of FORMS."""
    if isinstance(record, str):
        record = FORMS[record].record
    found = Recipe(task, None, data, {}, evaluating=False, model=model).apply(record, "a.jsonl:1")
    return {column: value for column, value in found.items() if value not in ("null", {})}


@pytest.mark.parametrize(
    "record",
    [
        "alpaca",
        "dolly",
        {"question": QUESTION, "context": STORY, "answer": ANSWER},
        {"Instruction": QUESTION, "Input": STORY, "Output": ANSWER, "history": "[]", "system": float("nan")},
    ],
)
def test_an_instruction_is_a_chat_if_the_model_has_a_template_and_else_plain(record):
    assert conform(record) == {"prompt": [ASKED], "completion": [ANSWERED]}
    for task, model in (("sft", BASE_MODEL), ("seq2seq", CHAT_MODEL)):
        assert conform(record, task, model) == {"prompt": PLAIN, "completion": ANSWER}
    for task in ("grpo", "iterative_sft"):
        assert (conform(record, task)["prompt"], conformed.reference_of(conform(record, task))) == ([ASKED], ANSWER)
    assert conform(record, "generate") == {"prompt": [ASKED]}


def test_the_plain_layout_holds_a_system_prompt_and_earlier_rounds():
    rounds = f"### Instruction:\n{STORY}\n\n### Response:\nNoted.\n\n### Instruction:\n{QUESTION}\n\n### Response:\n"
    assert conform("alpaca with history", model=BASE_MODEL)["prompt"] == f"{SYSTEM}\n\n{rounds}"


def test_the_layout_can_be_chosen():
    texts = {"prompt": f"{QUESTION}\n\n{STORY}", "completion": ANSWER}
    assert conform(texts) == conform("alpaca", layout="text") == texts
    assert conform(texts, layout="chat") == conform("alpaca")
    assert conform({"messages": [ASKED, ANSWERED]}, layout="plain") == {"prompt": PLAIN, "completion": ANSWER}


def test_sharegpt_and_openai_give_the_same_turns():
    sharegpt = conform("sharegpt with tools")
    openai = conform("openai tools")
    assert json.loads(sharegpt["tools"]) == json.loads(openai["tools"]) == [{"type": "function", "function": TOOL}]
    for record in (sharegpt, openai):
        _, call, result, _ = record["messages"]
        assert [each["role"] for each in record["messages"]] == ["user", "assistant", "tool", "assistant"]
        assert (call["content"], call["tool_calls"][0]["function"]) == ("", CALL)
        assert result["tool_call_id"] == call["tool_calls"][0]["id"]


def test_a_conversation_serves_the_tasks_that_generate():
    for task in ("grpo", "generate"):
        assert conform("sharegpt", task)["prompt"] == [turn("user", QUESTION)]
    assert conform("sharegpt", "seq2seq")["completion"] == conformed.reference_of(conform("sharegpt", "grpo")) == ANSWER
    assert conform("sharegpt preference", "generate") == conform({"messages": [turn("user", QUESTION)]}, "generate")


def test_a_system_column_counts_over_the_system_prompt_and_a_turn_over_both():
    assert conform("openai system column", system_prompt="Other.")["messages"][0] == turn("system", SYSTEM)
    own = [turn("developer", "Own."), ASKED, ANSWERED]
    assert conform({"system": SYSTEM, "messages": own})["messages"] == [turn("system", "Own."), ASKED, ANSWERED]
    assert conform({"system": "mt-3", "text": "a", "label": 1}, "classification")["text"] == "a"


@pytest.mark.parametrize("name", ["preference with a text prompt", "sharegpt preference"])
def test_a_preference_keeps_its_prompt(name):
    rejected = turn("assistant", WRONG)
    assert conform(name, "dpo") == {"prompt": [turn("user", QUESTION)], "chosen": [ANSWERED], "rejected": [rejected]}


def test_a_prompt_that_both_conversations_repeat_is_taken_once():
    pair = {"chosen": [ASKED, ANSWERED], "rejected": [ASKED, turn("assistant", WRONG)]}
    for column in ({"prompt": ASKED["content"]}, {"prompt": [ASKED]}, {"messages": pair["chosen"]}):
        assert conform(pair | column, "dpo") == pair


def test_text_that_begins_with_bos_does_not_get_another():
    adding = ModelTraits(bos_token="<s>", adds_bos=True)
    assert conform({"text": "<s>a"}, model=adding) == conform({"text": "<s>a"}, "pretrain", adding) == {"text": "a"}
    assert conform({"prompt": "<s>a"}, "grpo", adding)["prompt"] == "a"
    assert conform({"chosen": "<s>ab", "rejected": "<s>ac"}, "dpo", adding) == {"chosen": "ab", "rejected": "ac"}
    assert conform({"text": "<s>a"}, model=ModelTraits(bos_token="<s>")) == {"text": "<s>a"}


@pytest.mark.parametrize(
    ("task", "record", "remedy", "prompt"),
    [
        ("seq2seq", {"translation": {"en": "red", "fr": "rouge"}}, "columns", "red"),
        ("sft", {"translation": {"en": "red", "fr": "rouge"}}, "columns", [turn("user", "red")]),
        ("sft", {"question": "Which?", "choices": ["a", "b"], "answer": 1}, "preprocess", [turn("user", "Which? a b")]),
    ],
)
def test_a_remedy_works_when_it_is_followed_to_the_letter(task, record, remedy, prompt):
    with pytest.raises(InputError) as caught:
        conform(record, task)
    setting = yaml.safe_load(caught.value.problems[0].remedy.partition(f"data.{remedy}: ")[2])
    if remedy == "preprocess":
        setting = [setting]
    assert conform(record, task, **{remedy: setting})["prompt"] == prompt


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"conversations": [said("function_call", "colour_of(boat)")]}, "a tool call cannot be"),
        ({"messages": [turn("assistant", None, tool_calls=[CALL | {"arguments": "{cut"}])]}, "not a JSON object"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}])]}, "would not see"),
        ({"messages": [turn("assistant", None)]}, "has no content"),
        ({"messages": [turn("assistant", "a", weight=0.5)]}, "write 0 for no loss"),
        ({"instruction": "a", "output": "b", "history": [["only one"]]}, "history cannot be"),
        ({"instruction": "a", "output": None}, "output cannot be null"),
        ({"text": "cut \ud83d"}, "half a character"),
    ],
)
def test_a_record_that_cannot_be_read_whole_is_refused(record, words):
    with pytest.raises(InputError, match=rf"(?s)a\.jsonl:1: .*{words}"):
        conform(record)


def test_only_sft_shows_a_vision_model_its_images():
    record = {"prompt": "a", "image": "a.png"}
    with pytest.raises(InputError, match="would not show the model this record's image"):
        conform(record, "grpo", ModelTraits(takes_images=True))
    assert conform(record, "grpo", ModelTraits(takes_images=True), columns={"unused": "image"})["prompt"] == "a"


@pytest.mark.parametrize(
    "labels", [["positive", "Positive"], ["<=50K", "<=50K."], ["spam", '"spam"'], ["1", "1.0"], ["0.31"], ["2,5"]]
)
def test_a_slip_or_a_score_is_no_new_class(labels):
    seen = LabelSet()
    with pytest.raises(InputError, match=rf"a\.csv:{len(labels)}: the label"):
        for line, label in enumerate(labels, 1):
            seen.add(label, f"a.csv:{line}")


def test_labels_whose_signs_mean_something_stay_apart():
    labels = ["C", "C++", "C#", "-1", "1", "2.0", "<=50K", ">50K", "A-", "A+", ".", ","]
    seen = LabelSet()
    for label in labels:
        seen.add(label, "a.csv")
    assert list(seen.first_seen_at) == labels
