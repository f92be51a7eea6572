"""Metrics that compare generations with references. A reference may be a list of alternatives."""

import functools
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

# Scripts without spaces between words: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002ffff"


def words(text: str) -> list[str]:
    """The text's words. On English, these are ROUGE's own tokens. Its tokenizer would drop every other script."""
    normalized = unicodedata.normalize("NFC", text.lower())
    kept = "".join(_word_character_or_space(character) for character in normalized)
    spaced = re.sub(f"[{_UNSPACED}]", r" \g<0> ", kept)
    return spaced.split()


def _word_character_or_space(character: str) -> str:
    # Letters, marks and numbers. \w lacks the marks, which carry the vowels of Indic scripts.
    if unicodedata.category(character)[0] in "LMN":
        return character
    return " "


def alternatives(reference: Any) -> list[str]:
    if not isinstance(reference, list):
        reference = [reference]
    return [str(alternative).strip() for alternative in reference]


def equals(prediction: str, reference: Any) -> float:
    return float(prediction.strip() in alternatives(reference))


def overlap_f1(prediction: str, reference: Any) -> float:
    """The F1 of the shared words, against the alternative that fits best."""
    return max(_f1(words(prediction), words(alternative)) for alternative in alternatives(reference))


def _f1(predicted_words: list[str], reference_words: list[str]) -> float:
    if not predicted_words and not reference_words:
        return 1.0
    shared = (Counter(predicted_words) & Counter(reference_words)).total()
    return 2 * shared / (len(predicted_words) + len(reference_words))


def macro_f1(predictions: list[str], references: list[str]) -> float:
    pairs = zip(predictions, references, strict=True)
    hits = Counter(prediction for prediction, reference in pairs if prediction == reference)
    mentions = Counter(predictions) + Counter(references)
    return statistics.fmean(2 * hits[label] / count for label, count in mentions.items())


def bleu(predictions: list[str], references: list[Any]) -> float:
    import sacrebleu  # slow to import

    # sacrebleu takes a stream of all first alternatives, one of all second alternatives, and so on.
    by_row = [alternatives(reference) for reference in references]
    streams = [list(stream) for stream in itertools.zip_longest(*by_row)]
    tokenize = "char" if _is_mostly_unspaced("".join(streams[0])) else "13a"
    return float(sacrebleu.corpus_bleu(predictions, streams, tokenize=tokenize).score)


def _is_mostly_unspaced(text: str) -> bool:
    return 2 * len(re.findall(f"[{_UNSPACED}]", text)) > len(text)


def _rouge(kind: str, predictions: list[str], references: list[Any]) -> float:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=words))

    def score(prediction: str, reference: Any) -> float:
        return float(scorer.score_multi(alternatives(reference), prediction)[kind].fmeasure)

    return _mean(score, predictions, references)


def _mean(score: Callable[[str, Any], float], predictions: list[str], references: list[Any]) -> float:
    pairs = zip(predictions, references, strict=True)
    return statistics.fmean(score(prediction, reference) for prediction, reference in pairs)


METRICS: dict[str, Callable[[list[str], list[Any]], float]] = {
    "exact_match": functools.partial(_mean, equals),
    "f1": functools.partial(_mean, overlap_f1),
    "bleu": bleu,
    "rouge1": functools.partial(_rouge, "rouge1"),
    "rouge2": functools.partial(_rouge, "rouge2"),
    "rougeL": functools.partial(_rouge, "rougeL"),
}
