"""`jobctl why` on logs of 1 GB, against one pass of grep over the same file."""

import json
import random
import subprocess
import sys
from pathlib import Path

from harness import JOBCTL, measure, verdict, workplace

SIZE_BYTES = 10**9
MOST_S = 5
MOST_MB = 100
CAUSE = b"[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
WORDS = ("train", "valid", "test", "warm-up", "replay")
LINES = {
    "training lines": "[rank{r}]: {{'loss': {x:.4f}, 'grad_norm': {x:.6f}, 'learning_rate': 2e-05, 'step': {n}}}\n",
    "'error' in every line": "[rank{r}]: step {n} | word error rate {x:.4f} | reconstruction error: {x:.6f}\n",
    "the same, irregular": "[rank{r}]: step {n} | {word} | rate {x:.1e} | reconstruction error: {x:.6f}\n",
    "echoes in every line": "[rank{r}]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer {n}\n",
}


def write_log(log: Path, line: str, draw: random.Random) -> None:
    """Writes SIZE_BYTES of such lines, with the cause in the middle."""
    lines = [line.format(r=n % 8, n=n, x=draw.random(), word=draw.choice(WORDS)) for n in range(50_000)]
    block = "".join(lines).encode()
    half = [block] * (SIZE_BYTES // 2 // len(block) + 1)
    with log.open("wb") as file:
        file.writelines([*half, CAUSE, *half])


def main() -> bool:
    met = True
    draw = random.Random(0)
    with workplace() as project:
        log = project / "slurm-1.out"
        for name, line in LINES.items():
            write_log(log, line, draw)
            cause = json.loads(subprocess.check_output([JOBCTL, "why", log, "--json"]))["cause"]
            ours = measure([JOBCTL, "why", str(log)])
            grep = measure(["sh", "-c", 'grep -cE "Error|Exception|DUE TO|Xid" "$0" | cat', str(log)])
            good = cause == "gpu_oom" and ours.wall_s < MOST_S and ours.peak_mb < MOST_MB
            met &= good
            print(
                f"{name}: {cause} in {ours.wall_s:.1f} s and {ours.peak_mb:.0f} MB; grep {grep.wall_s:.1f} s, "
                f"ratio {ours.wall_s / grep.wall_s:.1f}; {verdict(good)}"
            )
    return met


if __name__ == "__main__":
    sys.exit(not main())
