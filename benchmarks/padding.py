"""Steps a second beside a plain TRL script, on rows of four kinds, and the share of real tokens by count."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harness import REPOSITORY, make_tiny_model, verdict, workplace
from uneven_rows import draw_length, text_of
from weights import largest_difference

import jobctl
from jobctl.ranks.worker.batching import dealing
from jobctl.ranks.worker.batching.dealing import Size

PEER = Path(__file__).resolve().parent / "padding_peer"
GLOBAL_BATCH = 128
MICRO_BATCH = 8
MAX_LENGTH = 1024
WARM_UP = 2  # steps, in which jobctl also tries its heaviest batch
MODEL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "head_dim": 64}
# What one more micro-batch is taken to cost, in positions, for a model of 7B weights on GPUs.
BATCH_COSTS = {"DDP": 76, "ZeRO-3": 1076}


class Kind(NamedTuple):
    mean: float  # tokens of a row, before it is cut
    spread: float
    steps: int
    target: float
    arguments: dict = {}  # noqa: RUF012


# The first two have the mean, and the share of padding, of LLaMA-Factory's demos of Alpaca and of chats.
KINDS = {
    "Alpaca-like": Kind(200, 0.6, 6, 2.0),
    "chats": Kind(684, 0.85, 4, 1.7),
    "uniform": Kind(64, 0, 22, 0.98),
    "packed": Kind(30, 0.6, 22, 0.98, {"packing": True, "max_length": 64}),
}


def make_model() -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, set_seed

    make_tiny_model("model")
    config = AutoConfig.from_pretrained("model", attention_dropout=0.0, max_position_embeddings=MAX_LENGTH, **MODEL)
    set_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")


def write_rows(kind: Kind) -> None:
    draws = random.Random(0)
    count = 4 * GLOBAL_BATCH * kind.steps  # so that no run reaches the end of an epoch
    texts = [text_of(draws, draw_length(draws, kind.mean, kind.spread, MAX_LENGTH) - 1) for _ in range(count)]
    Path("rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def steps_a_second() -> float:
    ends = json.loads(Path(os.environ["STEP_ENDS"]).read_text())[WARM_UP - 1 :]
    return (len(ends) - 1) / (ends[-1] - ends[0])


def compare_speeds(name: str, kind: Kind) -> bool:
    write_rows(kind)
    arguments = {
        "max_steps": kind.steps,
        "learning_rate": 1e-4,
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": GLOBAL_BATCH // MICRO_BATCH // 2,
        **kind.arguments,
    }
    experiment = {
        "model": {"name": "./model"},
        "data": {"train": "rows.jsonl"},
        "training": arguments,
        "trainer": {"callbacks": "step_ends.py:StepEnds"},
        "deepspeed": "zero2",
        "resources": {"gpus": 2},
    }
    Path("exp.yaml").write_text(json.dumps(experiment))
    details = jobctl.wait(jobctl.submit("exp.yaml", local=True)[0].id)
    if details.state != "completed":
        raise SystemExit(f"jobctl's run ended as {details.state}: {details.reason}")
    ours = steps_a_second()

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [PEER / "train.py", REPOSITORY / "deepspeed_configs/zero2.json", json.dumps(arguments)]
    subprocess.run([*torchrun, *script], check=True, capture_output=True)
    theirs = steps_a_second()

    difference = largest_difference(details.model, f"out/checkpoint-{kind.steps}")
    is_met = ours / theirs >= kind.target and difference <= 1e-4
    cells = [name, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f} ×", f"{kind.target} ×", f"{difference:.0e}"]
    print(f"| {' | '.join(cells)} | {verdict(is_met)} |", flush=True)
    return is_met


def draw_step(task: str, kind: Kind, draws: random.Random) -> tuple[list[Size], int]:
    """The rows' sizes, and their real tokens."""

    def length(share: float) -> int:
        return draw_length(draws, share * kind.mean, kind.spread, MAX_LENGTH)

    sizes = []
    real = 0
    for _ in range(GLOBAL_BATCH):
        if task == "DPO":  # the two answers' lengths are independent
            prompt = length(0.3)
            pair = [min(MAX_LENGTH, prompt + length(0.7)) for _ in range(2)]
            sizes.append(Size(sum(pair)))
            real += sum(pair)
            continue
        size = Size(length(0.7), length(0.3)) if task == "seq2seq" else Size(length(1))
        sizes.append(size)
        real += size.total
    return sizes, real


def real_share(task: str, kind: Kind, ranks: int, batch_cost: float) -> float:
    """The positions for which a rank waits for the slowest count as computed."""
    draws = random.Random(0)
    real = 0
    computed = 0
    for _ in range(100):
        sizes, tokens = draw_step(task, kind, draws)
        budget = dealing.longest(sizes).times(MICRO_BATCH)
        if task in ("SFT", "DPO"):
            deal = dealing.deal_flat(sizes, ranks, budget)
            size_of = dealing.flat_size
        else:
            deal = dealing.deal_padded(sizes, ranks, budget, batch_cost)
            size_of = dealing.padded_size
        real += tokens
        computed += ranks * max(sum(size_of(rows, sizes).total for rows in own) for own in deal)
    return real / computed


def count_real_tokens() -> bool:
    print("| task | batches as for | Alpaca-like, 2/8/16 ranks | chats | target | |\n|---|---|---|---|---|---|")
    are_all_met = True
    for task, target in {"SFT": 0.95, "classification": 0.75, "seq2seq": 0.75, "DPO": 0.75}.items():
        for sharding, batch_cost in BATCH_COSTS.items():
            shares = {
                name: [real_share(task, KINDS[name], ranks, batch_cost) for ranks in (2, 8, 16)]
                for name in ("Alpaca-like", "chats")
            }
            is_met = min(map(min, shares.values())) >= target
            cells = ["/".join(f"{100 * share:.0f}" for share in by_ranks) + "%" for by_ranks in shares.values()]
            print(f"| {task} | {sharding} | {' | '.join(cells)} | {target:.0%} | {verdict(is_met)} |")
            are_all_met &= is_met
    return are_all_met


def main(names: list[str]) -> bool:
    results = [count_real_tokens()]
    with workplace():
        make_model()
        Path("step_ends.py").write_text((PEER / "step_ends.py").read_text())
        os.environ |= {"STEP_ENDS": str(Path("../ends.json").resolve()), "GLOO_SOCKET_IFNAME": "lo"}
        os.environ["OMP_NUM_THREADS"] = "1"
        print("\n| rows | jobctl, steps a second | script | ratio | target | weights differ by | |")
        print("|---|---|---|---|---|---|---|")
        results += [compare_speeds(name, KINDS[name]) for name in names]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(KINDS)))
