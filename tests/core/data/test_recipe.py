import json

import pytest

from jobctl import InputError
from jobctl.core.data import conformed, expressions
from jobctl.core.data.recipe import Recipe

USER = {"role": "user", "content": "Why?"}
ASSISTANT = {"role": "assistant", "content": "So."}


def applied(record, task="sft", evaluating=False, source=None, **data):
    return Recipe(task, None, data, source or {}, evaluating=evaluating).apply(record, "a.jsonl:1")


def test_functions_nest_and_steps_chain():
    steps = [{"text": r"clean(join(title, `the body`, sep='\n'))"}, {"text": "truncate(lower(text), 9)"}]
    record = {"title": " A\u200b  B ", "the body": "C (d), e", "prompt": "p", "completion": "c"}
    assert applied(record, preprocess=steps) == {"text": "a b\nc (d)"}


def test_evaluation_and_a_source_may_each_have_their_own_steps():
    data = {"preprocess": [{"text": "lower(text)"}], "eval_preprocess": []}
    assert applied({"text": "A"}, **data)["text"] == "a"
    assert applied({"text": "A"}, evaluating=True, **data)["text"] == "A"
    assert applied({"text": "A"}, source={"preprocess": [{"text": "join(text, 7)"}]}, **data)["text"] == "A 7"


def test_own_functions_make_a_column_or_drop_a_record(tmp_path):
    file = tmp_path / "a (b), c" / "own.py"
    file.parent.mkdir()
    file.write_text("def twice(text): return 2 * text\ndef short(row): return row if len(row['text']) < 5 else None")
    text = expressions.with_functions("strip(own.py:twice(text))", lambda name: name.replace("own.py", str(file)))
    steps = [{"text": text}, f"{file}:short"]
    assert [applied({"text": each}, preprocess=steps) for each in ("ab", "abc", " ")] == [
        {"text": "abab"},
        None,
        {"text": ""},
    ]
    with pytest.raises(InputError, match=r"a\.jsonl:1: .* failed: TypeError"):
        applied({"text": None}, preprocess=steps)


@pytest.mark.parametrize("text", ["join(a", "join(a b)", "'a", "a)", "", "join(,)", "a = b"])
def test_a_broken_expression_is_refused(text):
    with pytest.raises(ValueError):
        expressions.parse(text)


def test_columns_are_mapped_and_may_swap():
    columns = {"prompt": "completion", "completion": "prompt"}
    assert applied({"prompt": "a", "completion": 4}, columns=columns) == {"prompt": "4", "completion": "a"}
    with pytest.raises(InputError, match="did you mean question"):
        applied({"question": "a"}, columns={"text": "questoin"})


def test_a_system_prompt_leads_each_form_but_yields_to_the_records_own():
    system = {"role": "system", "content": "Be brief."}
    own = {"role": "system", "content": "Own."}
    assert applied({"messages": [USER]}, system_prompt="Be brief.")["messages"] == [system, USER]
    assert applied({"messages": [own, USER]}, system_prompt="Be brief.")["messages"] == [own, USER]
    assert applied({"prompt": "a"}, "grpo", system_prompt="Be brief.")["prompt"] == "Be brief.\n\na"
    pair = applied(
        {"prompt": "Why?", "chosen": [USER, ASSISTANT], "rejected": [USER]}, "dpo", system_prompt="Be brief."
    )
    assert (pair["chosen"][0], pair["rejected"][0], conformed.prompt_of(pair)) == (system, system, [system, USER])


def test_rewards_get_the_other_columns_as_they_were_and_an_answer():
    record = applied({"messages": [USER, ASSISTANT], "id": "007"}, "grpo")
    assert (record["prompt"], json.loads(record["extras"])) == ([USER], {"id": "007", "answer": "So."})


def test_a_label_is_the_same_from_any_format():
    assert {applied({"text": "a", "label": each}, "classification")["label"] for each in (1, 1.0, " 1")} == {"1"}
    for label in (None, "", 0.5, [1]):
        with pytest.raises(InputError, match="label cannot be"):
            applied({"text": "a", "label": label}, "classification")
