"""Two costs that grow with a run: resuming a stream late against early, and checkpoints in the page cache."""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

from harness import REPOSITORY, make_tiny_model, verdict, workplace

import jobctl

EARLY_STEP = 100
LATE_STEP = 10_000
ROUNDS = 5
MOST_RATIO = 1.1  # which allows for noise
PLAIN = """
import datasets, transformers, trl
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("model.json"))
args = trl.SFTConfig("out", use_cpu=True, bf16=False, max_steps=1, max_length=128, per_device_train_batch_size=2)
rows = datasets.Dataset.from_dict({"text": ["The boat is red."] * 2})
tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer).train()
"""


def pretrain(width: int, layers: int, steps: int) -> jobctl.RunDetails:
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}
    Path("model.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 384, **sizes}))
    training = {"max_steps": steps, "max_length": 128, "per_device_train_batch_size": 2, "logging_steps": 1000}
    experiment = {
        "task": "pretrain",
        "model": {"name": "model.json", "tokenizer_path": "./tiny"},
        "data": {"train": "../corpus.txt"},
        "training": training | {"save_steps": EARLY_STEP, "activation_checkpointing": False},
    }
    Path("exp.yaml").write_text(json.dumps(experiment))
    return jobctl.wait(jobctl.submit("exp.yaml", local=True)[0].id)


def resuming_s(run: jobctl.RunDetails, step: int) -> float:
    """The time of a whole attempt that takes one step."""
    jobctl.resume(run.id, [f"training.max_steps={step + 1}"], from_step=step)
    details = jobctl.wait(run.id)
    if details.state != "completed":
        raise SystemExit(details.reason)
    return details.attempts[-1].elapsed_s


def cached_mb(folder: str) -> tuple[float, float]:
    """The megabytes of the folder's files that are in the page cache, and their size."""
    files = json.loads(subprocess.check_output(["fincore", "--json", "--bytes", *Path(folder).iterdir()]))["fincore"]
    return sum(int(file["res"]) for file in files) / 1e6, sum(int(file["size"]) for file in files) / 1e6


def resuming_is_flat() -> bool:
    runs = {step: pretrain(width=8, layers=1, steps=step) for step in (EARLY_STEP, LATE_STEP)}
    times_s = {step: [] for step in runs}
    # They take turns, so that a change in the machine's load falls on both.
    for _ in range(ROUNDS):
        for step, run in runs.items():
            times_s[step].append(resuming_s(run, step))
    late_s = statistics.median(times_s[LATE_STEP])
    early_s = statistics.median(times_s[EARLY_STEP])
    met = late_s <= MOST_RATIO * early_s
    print(f"resuming late {late_s:.1f} s, early {early_s:.1f} s, ratio {late_s / early_s:.2f}; {verdict(met)}")
    return met


def checkpoint_leaves_the_cache() -> bool:
    ours_mb, size_mb = cached_mb(pretrain(width=1024, layers=4, steps=1).latest.path)
    subprocess.run([sys.executable, "-c", PLAIN], check=True, capture_output=True)
    theirs_mb, _ = cached_mb("out/checkpoint-1")
    met = ours_mb < 0.01 * size_mb
    print(f"cached, of a {size_mb:.0f} MB checkpoint: {ours_mb:.1f} MB against {theirs_mb:.0f} MB; {verdict(met)}")
    return met


def main() -> bool:
    with workplace():
        make_tiny_model("tiny")
        lines = (REPOSITORY / "jobs/samples/stories.txt").read_text().splitlines()
        Path("../corpus.txt").write_text("\n".join(random.Random(0).choices(lines, k=200_000)))
        met = resuming_is_flat()
        met &= checkpoint_leaves_the_cache()
    return met


if __name__ == "__main__":
    sys.exit(not main())
