"""The estimate for each of transformers' causal architectures. Prints the table of docs/benchmarks.md.

    python benchmarks/any_model.py [PART…] [--only ARCHITECTURE…]

It needs no GPU and no download, and uses one core.
"""

import argparse
import json
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from harness import JOBCTL, measure, verdict, workplace
from login.estimate import any_config, in_torch

from jobctl.login.estimate import NoEstimate
from jobctl.ranks.worker import tracer

CURRENT = ("gemma4", "qwen3_5", "qwen3_vl", "gpt_oss", "deepseek_v3")
LORA = {"r": 8, "target_modules": "all-linear"}
LENGTH = 768  # which the trace does not use
TOLERANCE = 0.15
LEAST_SHARE = 0.9
MOST_S = 30


class Result(NamedTuple):
    what: str
    figure: str
    target: str
    met: bool


def command(names: list[str]) -> Iterator[Result]:
    """`jobctl estimate` as a whole process, with nothing in jobctl's cache and then again."""
    first = []
    again = []
    with workplace():
        for name in names or CURRENT:
            Path("config.json").write_text(json.dumps(any_config.usual(name)))
            first.append(measure([JOBCTL, "estimate", "config.json"]))
            again.append(measure([JOBCTL, "estimate", "config.json"]))
            log(name, first[-1], again[-1])
    slowest_s = max(cost.wall_s for cost in first)
    figure = f"{min(cost.wall_s for cost in first):.0f} to {slowest_s:.0f} s"
    figure += f", with up to {max(cost.peak_mb for cost in first):.0f} MB"
    yield Result("five current models: `jobctl estimate`, the first time", figure, f"{MOST_S} s", slowest_s <= MOST_S)
    yield Result("the same, from the cache", f"up to {max(cost.wall_s for cost in again):.2f} s", "", True)


def current(names: list[str]) -> Iterator[Result]:
    ways = ({}, {"precision": "mixed"}, {"lora": LORA})
    errors = []
    for name in names or CURRENT:
        for way in ways:
            ours, real = in_torch.Case(any_config.narrow(name), length=LENGTH, **way).kept_bytes()
            errors.append(ours / real - 1)
            log(name, way, f"{errors[-1]:+.1%}")
    what = "five current models: saved activations in bfloat16, in mixed precision and with LoRA"
    is_near = max(map(abs, errors)) <= TOLERANCE
    yield Result(what, f"{min(errors):+.1%} to {max(errors):+.1%}", f"{TOLERANCE:.0%}", is_near)


def activations(names: list[str]) -> Iterator[Result]:
    near = []
    missed = []
    not_runnable = []
    for name in names or any_config.CAUSAL:
        try:
            config = any_config.narrow(name)
            ours, real = _kept_bytes(config)
        except Exception as error:  # the model's own code may raise anything
            log(name, repr(error)[:300])
            if isinstance(error, NoEstimate) and in_torch.runs_for_real(config):
                missed.append(f"{name} (no estimate)")
            else:
                not_runnable.append(name)
            continue
        log(name, f"{ours / real - 1:+.1%}")
        if abs(ours / real - 1) <= TOLERANCE:
            near.append(name)
        else:
            missed.append(f"{name} ({ours / real - 1:+.0%})")
    print(f"Missed: {', '.join(missed)}.\n\nNo real pass to compare with: {', '.join(not_runnable)}.\n")
    compared = len(near) + len(missed)
    yield _share(f"saved activations within {TOLERANCE:.0%}, of those that ran on real tensors", len(near), compared)
    of_all = _share("the same, of all", len(near), compared + len(not_runnable))
    yield of_all._replace(target="", met=True)


def _kept_bytes(config: dict) -> tuple[float, float]:
    """Only the way to train that is compared is traced, which takes a sixth of the time."""
    with mock.patch.multiple(tracer, _HALF_PRECISIONS=tracer._HALF_PRECISIONS[:1], _TUNINGS=("trained",)):
        in_torch.forget_traces()
        try:
            return in_torch.Case(config, rows=1, length=LENGTH).kept_bytes()
        finally:
            in_torch.forget_traces()


def usual_size(names: list[str]) -> Iterator[Result]:
    """Each architecture at its usual size. All share one process, so the time of the imports is added to each."""
    imports_s = measure([sys.executable, "-c", f"import {tracer.__name__}"]).wall_s
    names = names or list(any_config.CAUSAL)
    missed = []
    for name in names:
        began = time.perf_counter()
        try:
            in_torch.ours(any_config.usual(name))
        except Exception as error:  # transformers cannot make some configs from its own defaults
            log(name, repr(error)[:300])
            missed.append(name)
            continue
        elapsed_s = imports_s + time.perf_counter() - began
        log(name, f"{elapsed_s:.1f} s")
        if elapsed_s > MOST_S:
            missed.append(f"{name} ({elapsed_s:.0f} s)")
    print(f"No estimate in {MOST_S} s: {', '.join(missed)}.\n")
    yield _share(f"an estimate at the usual size within {MOST_S} s", len(names) - len(missed), len(names))


def _share(what: str, count: int, total: int) -> Result:
    return Result(what, f"{count} of {total}, {count / total:.1%}", f"{LEAST_SHARE:.0%}", count >= LEAST_SHARE * total)


def log(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (command, current, activations, usual_size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--only", nargs="+", default=[], metavar="ARCHITECTURE")
    args = parser.parse_args()
    unknown = set(args.parts) - parts.keys()
    if unknown:
        parser.error(f"there is no part {unknown.pop()}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    results = []
    for name in args.parts or parts:
        results += parts[name](args.only)
    print("| what | result | target |\n|---|---|---|")
    for result in results:
        target = f"{result.target}: {verdict(result.met)}" if result.target else ""
        print(f"| {result.what} | {result.figure} | {target} |")
    raise SystemExit(not all(result.met for result in results))


if __name__ == "__main__":
    main()
