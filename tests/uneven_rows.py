"""Rows whose lengths vary as those of real instruction data do."""

import json
import math
import random
from pathlib import Path

# Each is one token of the tiny model.
WORDS = (" The", " is", " boat", " yellow", " red", " blue", " green", " colour")


def draw_length(draws, mean, spread, most):
    """From a log-normal distribution, of which `spread` is the sigma."""
    length = draws.lognormvariate(math.log(mean) - spread**2 / 2, spread)
    return max(2, min(most, round(length)))


def text_of(draws, words):
    return "".join(draws.choices(WORDS, k=words))


def write(path, task, count, mean=20, spread=0.7, most=100):
    draws = random.Random(0)

    def text():
        return text_of(draws, draw_length(draws, mean, spread, most))

    rows = []
    for _ in range(count):
        if task == "dpo":
            rows.append({"prompt": text(), "chosen": text(), "rejected": text() + " The"})
        elif task == "classification":
            rows.append({"text": text(), "label": draws.choice(["a", "b", "c"])})
        else:
            rows.append({"prompt": text(), "completion": text()})
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
