"""What rendering and counting the data adds to `plan`, against loading the tokenizer with transformers."""

import json
import os
import random
import shutil
import statistics
import sys

from harness import JOBCTL, REPOSITORY, measure, verdict, workplace
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ADDED_S = 1
ROUNDS = 5
PEER = "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1])"


def chats(count: int) -> str:
    """Of two rounds and about 1.5 kB each, in the manual's words."""
    words, draw = (REPOSITORY / "docs/recovery.md").read_text().split(), random.Random(0)
    speakers = ("human", "gpt") * 2
    rows = ([{"from": each, "value": " ".join(draw.choices(words, k=60))} for each in speakers] for _ in range(count))
    return "\n".join(json.dumps({"conversations": turns}) for turns in rows)


def main() -> bool:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    folder = snapshot_download(MODEL, allow_patterns=["*.json"])
    met = True
    with workplace() as project:
        cache = project.parent / "home/cache"
        cache.mkdir(parents=True)
        (project / "exp.yaml").write_text(f"model: {{name: {folder}}}\ndata: {{train: rows.jsonl}}\nbackend: local")
        peer_s = measure([sys.executable, "-c", PEER, folder]).wall_s
        for count in (200, 5_000, 50_000):
            (project / "rows.jsonl").write_text(chats(count))
            times = []
            for _ in range(ROUNDS):
                for known in cache.glob("data-*"):
                    shutil.rmtree(known)
                commands = [[JOBCTL, "plan", "exp.yaml", *flags] for flags in ([], [], ["--no-check"])]
                times.append([measure(command).wall_s for command in commands])
            first_s, cached_s, unchecked_s = map(statistics.median, zip(*times, strict=True))
            added_s = first_s - unchecked_s
            met &= added_s <= MOST_ADDED_S
            print(
                f"{count} chats: the checks add {added_s:.2f} s at first and {cached_s - unchecked_s:.2f} s later; "
                f"{added_s / peer_s:.2f} × AutoTokenizer's {peer_s:.1f} s; {verdict(added_s <= MOST_ADDED_S)}"
            )
    return met


if __name__ == "__main__":
    sys.exit(not main())
