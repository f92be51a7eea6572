"""Runs whose memory is capped at 40% of their peak, on a pretend GPU that counts the live tensors."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from harness import REPOSITORY, make_tiny_model, verdict, workplace
from uneven_rows import write
from weights import largest_difference

import jobctl

SHARE = 0.4
EXPERIMENT = {
    "model": {"name": "./model", "config": {"attention_dropout": 0.0}},
    "data": {"train": "rows.jsonl"},
    "training": {
        "max_steps": 4,
        "learning_rate": 1e-3,
        "global_batch_size": 32,
        "per_device_train_batch_size": 8,
        "train_sampling_strategy": "sequential",
    },
    "trainer": {"callbacks": "pretend_gpu.py:PretendGpu"},
    "resources": {"gpus": 2},
}


def train(*overrides: str) -> jobctl.RunDetails:
    return jobctl.wait(jobctl.submit("exp.yaml", overrides, local=True)[0].id)


def fits_unaided(deepspeed: str) -> bool:
    roomy = train(f"deepspeed={deepspeed}")
    log = "".join(piece.text for piece in jobctl.logs(roomy.id, all_ranks=True))
    peak_bytes = max(map(int, re.findall(r"peak of (\d+) bytes", log)))
    capped = train(f"deepspeed={deepspeed}", f"env.PRETEND_GPU_BYTES={SHARE * peak_bytes:.0f}")
    if capped.state != "completed":
        print(f"| {deepspeed} | {capped.state}: {capped.reason} | | | | {verdict(False)} |")
        return False
    restarts = len(capped.attempts) - 1
    logs = [Path(capped.dir, f"attempts/{number}/progress.json") for number in range(1, restarts + 1)]
    lost_steps = sum(json.loads(path.read_text())["step"] for path in logs)
    difference = largest_difference(capped.model, roomy.model)
    is_met = restarts <= 2 and difference <= 1e-4
    cells = [deepspeed, restarts, capped.attempts[-1].micro_batch, lost_steps, f"{difference:.0e}", verdict(is_met)]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return is_met


def main() -> bool:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with workplace():
        make_tiny_model("model")
        shutil.copy(REPOSITORY / "tests/programs/pretend_gpu.py", ".")
        write("rows.jsonl", "sft", 127, mean=80, spread=0.3, most=150)
        with open("rows.jsonl", "a") as rows:  # the last row of the last step
            rows.write(json.dumps({"prompt": " The" * 200, "completion": " boat" * 200}) + "\n")
        Path("exp.yaml").write_text(json.dumps(EXPERIMENT))
        print("| deepspeed | restarts | micro-batch | steps lost | weights differ by | |\n|---|---|---|---|---|---|")
        results = [fits_unaided(deepspeed) for deepspeed in ("none", "zero2", "zero3")]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
