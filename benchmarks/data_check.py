"""What rendering and counting the data adds to `plan`, against loading the tokenizer with transformers."""

import json
import os
import random
import shutil
import statistics
import sys
from pathlib import Path

from harness import JOBCTL, REPOSITORY, measure, verdict, workplace
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ADDED_S = 1
ROUNDS = 5
PEER = "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1])"


def chats(count: int) -> str:
    """JSONL of chats with two rounds and about 1.5 kB each, in the manual's words."""
    words = (REPOSITORY / "docs/topics/recovery.md").read_text().split()
    draw = random.Random(0)
    lines = []
    for _ in range(count):
        turns = [{"from": speaker, "value": " ".join(draw.choices(words, k=60))} for speaker in ("human", "gpt") * 2]
        lines.append(json.dumps({"conversations": turns}))
    return "\n".join(lines)


def time_added_by_checks_s(cache: Path) -> tuple[float, float]:
    """The seconds that the checks add to `plan` at first, and once their result is cached."""
    plan = [JOBCTL, "plan", "exp.yaml"]
    first_s = []
    cached_s = []
    unchecked_s = []
    for _ in range(ROUNDS):
        for folder in cache.glob("data-*"):
            shutil.rmtree(folder)
        first_s.append(measure(plan).wall_s)
        cached_s.append(measure(plan).wall_s)
        unchecked_s.append(measure([*plan, "--no-check"]).wall_s)
    baseline_s = statistics.median(unchecked_s)
    return statistics.median(first_s) - baseline_s, statistics.median(cached_s) - baseline_s


def main() -> bool:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    folder = snapshot_download(MODEL, allow_patterns=["*.json"])
    met = True
    with workplace() as project:
        cache = project.parent / "home/cache"
        cache.mkdir(parents=True)
        experiment = {"model": {"name": folder}, "data": {"train": "rows.jsonl"}, "backend": "local"}
        experiment["training"] = {"save_total_limit": 1}  # or `plan` wants 57 GiB of free disk
        (project / "exp.yaml").write_text(json.dumps(experiment))
        peer_s = measure([sys.executable, "-c", PEER, folder]).wall_s
        for count in (200, 5_000, 50_000):
            (project / "rows.jsonl").write_text(chats(count))
            added_s, added_later_s = time_added_by_checks_s(cache)
            met &= added_s <= MOST_ADDED_S
            print(
                f"{count} chats: the checks add {added_s:.2f} s at first and {added_later_s:.2f} s later; "
                f"{added_s / peer_s:.2f} × AutoTokenizer's {peer_s:.1f} s; {verdict(added_s <= MOST_ADDED_S)}"
            )
    return met


if __name__ == "__main__":
    sys.exit(not main())
