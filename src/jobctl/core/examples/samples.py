"""Examples as text, with ⟦…⟧ around what carries loss, for the user to check by eye."""

import itertools

from jobctl.core.data.forms import PREFERENCE
from jobctl.core.examples import Tokenizer
from jobctl.core.examples.encoding import IGNORED, Example

SHOWN = 10  # unless data.show_samples says
GENERATED = {
    "grpo": "what the model generates",
    "iterative_sft": "the best of what the model generates",
}
_LONGEST = 3000


def bracketed(text: str) -> str:
    return f"⟦{text}⟧"


def render_example(example: Example, tokenizer: Tokenizer) -> str:
    pieces = []
    end = 0
    before = ""
    for carries_loss, labels in itertools.groupby(example.labels, key=lambda label: label != IGNORED):
        end += len(list(labels))
        so_far = tokenizer.decode(example.input_ids[:end])  # a piece decoded alone may lose its leading space
        piece = so_far[len(before) :]
        before = so_far
        if carries_loss:
            piece = bracketed(piece)
        pieces.append(piece)
    return "".join(pieces)


def render_pair(examples: list[Example], tokenizer: Tokenizer) -> str:
    lines = [
        f"{name}: {render_example(example, tokenizer)}" for name, example in zip(PREFERENCE, examples, strict=True)
    ]
    return "\n".join(lines)


def render_prompt(ids: list[int], tokenizer: Tokenizer, task: str) -> str:
    """`generate` trains nothing, so nothing of its prompt is in brackets."""
    prompt = tokenizer.decode(ids)
    if task not in GENERATED:
        return prompt
    return prompt + bracketed(GENERATED[task])


def render_target(source: str, target: str) -> str:
    return f"{source} → {bracketed(target)}"


def shortened(text: str, longest: int = _LONGEST) -> str:
    if len(text) <= longest:
        return text
    start = longest // 3  # the end has the answer
    return f"{text[:start]} … {text[start - longest :]}"


def print_to_log(texts: list[str]) -> None:
    if texts:
        print(f"the first {len(texts)} examples; {bracketed('…')} carries loss")
    for number, text in enumerate(texts, 1):
        # On lines that `jobctl why` passes over, since data may well hold an error message.
        for line in shortened(text).splitlines() or [""]:
            print(f"  sample {number} | {line}")
