import json
import statistics

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score import rouge_scorer, tokenize

from jobctl.ranks.scores import rewards, text, weighing

PREDICTIONS = ["The cat sat on the mat, didn't it?", "A well-known 3.5% rise in U.S. prices was reported.", ""]
REFERENCES = ["The cat didn't sit on the mat.", "A rise of 3.5% in U.S. prices was reported today.", "Nothing at all."]


def test_bleu_and_rouge_equal_their_libraries_on_english():
    assert text.METRICS["bleu"](PREDICTIONS, REFERENCES) == sacrebleu.corpus_bleu(PREDICTIONS, [REFERENCES]).score > 10
    for kind in ("rouge1", "rouge2", "rougeL"):
        scores = map(rouge_scorer.RougeScorer([kind]).score, REFERENCES, PREDICTIONS)
        assert (
            text.METRICS[kind](PREDICTIONS, REFERENCES)
            == statistics.fmean(score[kind].fmeasure for score in scores)
            > 0
        )


@given(st.text(st.characters(codec="ascii")))
def test_words_are_rouges_own_tokens_on_any_ascii(sentence):
    assert text.words(sentence) == tokenize.tokenize(sentence, None)


@pytest.mark.parametrize(
    ("sentence", "other"),
    [
        ("Кошка сидит на тёплом коврике", "Кошка сидит на тёплом окне"),
        ("猫坐在温暖的垫子上", "猫坐在温暖的窗台上"),
        ("बिल्ली गरम चटाई पर बैठी", "बिल्ली गरम चटाई पर सोई"),
    ],
)
def test_scores_work_in_other_scripts(sentence, other):
    for name, best in {"rouge1": 1, "rouge2": 1, "rougeL": 1, "f1": 1, "bleu": 100}.items():
        assert text.METRICS[name]([sentence], [sentence]) == pytest.approx(best)
        assert 0.4 * best < text.METRICS[name]([other], [sentence]) < 0.9 * best


def test_macro_f1_counts_a_label_that_is_never_predicted():
    assert text.macro_f1(["a", "a", "a", "b"], ["a", "a", "c", "b"]) == pytest.approx((0.8 + 1 + 0) / 3)


def test_the_built_in_rewards_score_text_numbers_format_and_length():
    assert rewards.exact_match([" 4", "44"], [4, ["x", "4"]]) == [1, 0]
    assert rewards.number_match(["3 or 1,200.0.", "5-3", "none"], ["#### 1200", 3, "none"]) == [1, 1, 0]
    assert rewards.contains([[{"role": "assistant", "content": "a red hat"}], "blue"], text="red") == [1, 0]
    assert rewards.think_format(["<think>a\nb</think> c", "<think>a</think>", "c"]) == [1, 0, 0]
    assert rewards.length([[1] * 4, [1] * 6], target=4) == [0, -0.5]


def test_rewards_are_weighted_and_get_the_columns_that_they_ask_for(tmp_path):
    (tmp_path / "own.py").write_text("def by_level(level): return level")
    own = {"name": f"{tmp_path}/own.py:by_level", "weight": 2, "args": {}}
    rows = [{"prompt": "p", "extras": json.dumps(extras)} for extras in ({"answer": "a", "level": 3}, {"answer": "b"})]
    built_in = {"name": "exact_match", "weight": 0.5, "args": {}}
    assert weighing.totals([own, built_in], rows, ["x", "b"], [[], []]) == [6, 0.5]
