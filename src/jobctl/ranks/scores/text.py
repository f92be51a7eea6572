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
    """On English, these are ROUGE's own tokens. Its tokenizer would drop every other script."""
    # \w lacks the marks, which carry the vowels of Indic scripts.
    kept = "".join(
        c if unicodedata.category(c)[0] in "LMN" else " " for c in unicodedata.normalize("NFC", text.lower())
    )
    return re.sub(f"[{_UNSPACED}]", r" \g<0> ", kept).split()


def alternatives(reference: Any) -> list[str]:
    return [str(each).strip() for each in (reference if isinstance(reference, list) else [reference])]


def equals(prediction: str, reference: Any) -> float:
    return float(prediction.strip() in alternatives(reference))


def overlap_f1(prediction: str, reference: Any) -> float:
    def f1(found: list[str], wanted: list[str]) -> float:
        shared = (Counter(found) & Counter(wanted)).total()
        return 2 * shared / (len(found) + len(wanted)) if found or wanted else 1.0

    return max(f1(words(prediction), words(each)) for each in alternatives(reference))


def macro_f1(predictions: list[str], references: list[str]) -> float:
    right = Counter(found for found, wanted in zip(predictions, references, strict=True) if found == wanted)
    named = Counter(predictions) + Counter(references)
    return statistics.fmean(2 * right[label] / count for label, count in named.items())


def bleu(predictions: list[str], references: list[Any]) -> float:
    import sacrebleu

    streams = [list(stream) for stream in itertools.zip_longest(*map(alternatives, references))]
    text = "".join(streams[0])
    tokenize = "char" if 2 * len(re.findall(f"[{_UNSPACED}]", text)) > len(text) else "13a"
    return float(sacrebleu.corpus_bleu(predictions, streams, tokenize=tokenize).score)


def _rouge(kind: str, predictions: list[str], references: list[Any]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=words))
    return _mean(
        lambda found, wanted: scorer.score_multi(alternatives(wanted), found)[kind].fmeasure, predictions, references
    )


def _mean(score: Callable[[str, Any], float], predictions: list[str], references: list[Any]) -> float:
    return statistics.fmean(itertools.starmap(score, zip(predictions, references, strict=True)))


METRICS: dict[str, Callable[[list[str], list[Any]], float]] = {
    "exact_match": functools.partial(_mean, equals),
    "f1": functools.partial(_mean, overlap_f1),
    "bleu": bleu,
    **{kind: functools.partial(_rouge, kind) for kind in ("rouge1", "rouge2", "rougeL")},
}
