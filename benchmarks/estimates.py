"""The estimate against what others built and measured. Prints the tables of docs/estimate.md.

    python benchmarks/estimates.py [PART…] [--llm-analysis CHECKOUT]

It needs no GPU. `downloaded` and `tokens` fetch two small models and four tokenizers.
llm-analysis needs `pip install fire`.
"""

import argparse
import itertools
import json
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from harness import REPOSITORY, verdict

from jobctl.login.estimate import GIB, adapters, architectures, gpus, memory, sampling, speed, states
from jobctl.login.estimate.duration import Range
from jobctl.login.estimate.training import Batch, Training

PUBLISHED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
LORA = {"r": 8, "target_modules": "all-linear"}
DOWNLOADED = {"google/flan-t5-small": "Seq2SeqLM", "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM"}
TOKENIZERS = (
    "openai-community/gpt2",
    "google/flan-t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/xlm-roberta-base",
)
_AS_THEY_ARE = "batch_size accumulation attention half loaded_bytes fused checkpointing quantized_bits"


class Result(NamedTuple):
    what: str
    cases: int
    found: str
    target: str = ""
    met: bool = True


def compared(what: str, pairs: list[tuple[float, float]], within: float | None = None) -> Result:
    """Each pair is ours and theirs."""
    errors = [ours / theirs - 1 for ours, theirs in pairs]
    digits = 3 if within and within < 0.01 else 1
    found = f"{min(errors):+.{digits}%} to {max(errors):+.{digits}%}"
    if within is None:
        return Result(what, len(pairs), found)
    outside = sum(abs(error) > within for error in errors)
    return Result(what, len(pairs), found + f"; {outside} outside" * bool(outside), f"{within * 100:g}%", not outside)


def parameters() -> Iterator[Result]:
    from login.estimate import in_torch

    configs = [in_torch.usual_config(name) for name in architectures.KNOWN]
    configs += [config for config in PUBLISHED["models"].values() if config["model_type"] != "t5"]
    pairs = [(in_torch.ours(config).parameters, in_torch.count_parameters(config)) for config in configs]
    yield compared("parameters: transformers on the meta device", pairs, 0.001)
    small = [in_torch.small_config(name) for name in architectures.KNOWN]
    pairs = [
        (adapters.of(in_torch.ours(each), LORA).parameters, in_torch.count_parameters(each, LORA)) for each in small
    ]
    yield compared("LoRA's parameters: PEFT, on all linear layers of small models", pairs)


def downloaded() -> Iterator[Result]:
    """From a config alone, transformers ties T5's head to its embedding. It unties them on seeing the weights."""
    import transformers

    pairs = []
    for name, kind in DOWNLOADED.items():
        loaded = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
        config, _ = transformers.PreTrainedConfig.get_config_dict(name)
        pairs.append((architectures.read(config).parameters, loaded.num_parameters()))
    yield compared("parameters: FLAN-T5-small and SmolLM2-135M, loaded", pairs, 0.001)


def deepspeed() -> Iterator[Result]:
    import torch
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs as zero3
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs as zero2
    from login.estimate import in_torch

    on_gpu, on_host = [], []
    for name in ("llama-2-7b", "llama-3.1-8b", "llama-2-70b", "mixtral-8x7b", "dolly-12b"):
        with torch.device("meta"):
            built = in_torch.build(PUBLISHED["models"][name])
        total = sum(each.numel() for each in built.parameters())
        largest = max(sum(each.numel() for each in part.parameters(recurse=False)) for part in built.modules())
        for (nodes, per_node), offload in itertools.product(((1, 1), (1, 4), (1, 8), (4, 8)), (False, True)):
            base = Training(architectures.read(PUBLISHED["models"][name]), nodes=nodes, ranks_per_node=per_node)
            two, three = (
                states.for_training(base.with_preset(f"zero{stage}" + "_offload" * offload)) for stage in (2, 3)
            )
            host, gpu, _ = zero3(total, largest, per_node, nodes, offload, offload, additional_buffer_factor=1)
            on_gpu += [(two.on_gpu, zero2(total, per_node, nodes, offload)[1]), (three.on_gpu, gpu)]
            on_host += [(three.offloaded / nodes, host)] * offload
    yield compared(
        "model states on a GPU: DeepSpeed's estimators, ZeRO-2 and -3, with and without offload", on_gpu, 0.02
    )
    yield compared("offloaded states on a node: DeepSpeed's estimator for ZeRO-3", on_host, 0.02)


def llm_analysis(checkout: Path) -> Iterator[Result]:
    sys.path.append(str(checkout))
    from llm_analysis import analysis, config

    held, times = [], []
    for name, stage, ranks in itertools.product(("llama-2-7b", "llama-2-13b", "mistral-7b"), (1, 2, 3), (8, 32)):
        given = PUBLISHED["models"][name]
        sizes = (given[key] for key in ("num_hidden_layers", "num_attention_heads", "hidden_size", "vocab_size"))
        model = config.ModelConfig(
            name,
            *sizes,
            max_seq_len=2048,
            num_key_value_heads=given.get("num_key_value_heads"),
            ffn_embed_dim=given["intermediate_size"],
            model_type="llama",
            mlp_gated_linear_units=True,
        )
        gpu = config.get_gpu_config_by_name("a100-sxm-80gb")
        gpu.mem_per_GPU_in_GB = 1000  # it refuses what does not fit
        theirs = analysis.LLMAnalysis(
            model, gpu, parallelism_config=config.ParallelismConfig(dp_size=ranks), flops_efficiency=0.5
        ).training(
            batch_size_per_gpu=4,
            gradient_accumulation_steps=1,
            seq_len=2048,
            activation_recomputation=analysis.ActivationRecomputation.FULL,
            ds_zero=analysis.DSZeRO(stage),
            master_weights_dtype_bytes=2,  # which it uses for the gradients
        )
        training = Training(architectures.read(given), 4, nodes=ranks // 8, ranks_per_node=8).with_preset(
            f"zero{stage}"
        )
        ours = states.for_training(training)
        weights = states.weights_bytes(training) / (
            ranks if stage == 3 else 1
        )  # its figure leaves out what is gathered
        parts = (theirs[f"{part}_memory_per_gpu"] for part in ("weight", "gradient", "optimizer_state"))
        held.append((weights + ours.gradients + ours.optimizer, sum(parts)))
        times.append((speed.step_s(training, Batch(2048), gpus.KNOWN["a100-80"]), theirs["latency_per_iter"]))
    yield compared("model states between steps: llm-analysis, ZeRO-1, -2 and -3", held, 0.02)
    yield compared("time of a step: llm-analysis at half of the GPU's peak", times)


def torch_memory() -> Iterator[Result]:
    from login.estimate.in_torch import Case, small_config

    configs = [small_config(name) for name in architectures.KNOWN]
    kept = ({}, {"precision": "mixed"}, {"precision": "float32"}, {"lora": LORA}, {"attention": "eager"})
    pairs = [Case(config, **options).kept_bytes() for config in configs for options in kept]
    yield compared("activations: tensors saved by torch on a CPU", pairs, 0.15)
    steps = ({}, {"precision": "mixed", "checkpointing": True}, {"lora": LORA, "checkpointing": True})
    pairs = [Case(config, rows=4, **options).peak_bytes() for config in configs for options in steps]
    yield compared("peak of a whole step: live tensors in torch on a CPU", pairs)


def tokens() -> Iterator[Result]:
    import transformers

    texts = [
        (REPOSITORY / "jobs/samples/stories.txt").read_text(),
        "".join(path.read_text() for path in sorted((REPOSITORY / "docs").glob("[a-d]*.md"))),
        Path(json.__file__).read_text(),
    ]
    pairs = []
    for name, text in itertools.product(TOKENIZERS, texts):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        counted = len(tokenizer(text, verbose=False)["input_ids"])
        pairs.append((len(text.encode()) / sampling.bytes_per_token(len(tokenizer)), counted))
    yield compared("tokens from bytes: four tokenizers on stories, this manual and Python code", pairs)


def as_training(run: dict) -> tuple[Training, Batch]:
    """All these runs computed whole logits, which TRL no longer does."""
    model, count = architectures.read(PUBLISHED["models"][run["model"]]), run.get("gpus", 1)
    training = Training(
        model,
        nodes=math.ceil(count / 8),
        ranks_per_node=min(count, 8),
        adapter=adapters.of(model, run["lora"]) if run.get("lora") else None,
        whole_logits=True,
        **{name: run[name] for name in _AS_THEY_ARE.split() if name in run},
    )
    sharding = run.get("sharding", "none")
    training = training._replace(engine="fsdp", stage=3) if sharding == "fsdp" else training.with_preset(sharding)
    return training, Batch(run["length"], run.get("source_length", 0))


def peak_gib(run: dict, needed: memory.Memory) -> tuple[float, float] | None:
    """Ours and theirs. nvidia-smi counts MiB, and 81G on a GPU of 80 GiB shows that G means 1,000 of them."""
    if "smi_gb" in run:
        return needed.total_gib, run["smi_gb"] / run.get("gpus", 1) / 1.024
    theirs = run.get("allocated_gib") or run.get("allocated_gb", 0) * 1e9 / GIB
    return (needed.tensors_gib, theirs) if theirs else None


def gpu_hours(run: dict, training: Training, batch: Batch) -> tuple[Range, float] | None:
    """Ours and theirs. Where only a speed is published, for 1,000 steps."""
    size = training.global_batch_size
    steps = run["rows"] / size if "rows" in run else run["tokens"] / size / batch.length if "tokens" in run else 1000
    step_s = (
        size * batch.length / training.ranks / run["tokens_per_gpu_s"]
        if "tokens_per_gpu_s" in run
        else run.get("step_s", 0)
    )
    theirs = run.get("gpu_hours") or (run.get("hours") or steps * step_s / 3600) * training.ranks
    ours = steps * speed.step_s(training, batch, gpus.KNOWN[run["gpu"]]) * training.ranks / 3600
    return (Range.around(ours), theirs) if theirs else None


def published() -> Iterator[Result]:
    peaks, costs, verdicts = {"seen": [], "held out": []}, {"seen": [], "held out": []}, []
    print("| source | run | use | GiB: ours | theirs | error | GPU-hours: ours | theirs |\n" + "|---" * 8 + "|")
    for source in PUBLISHED["sources"]:
        for run in ({"use": source["use"]} | source["shared"] | own for own in source["runs"]):
            training, batch = as_training(run)
            needed = memory.on_gpu(training, batch)
            peak, cost, use = peak_gib(run, needed), gpu_hours(run, training, batch), run["use"]
            if use != "shown":
                peaks[use] += [peak] if peak else []
                costs[use] += [cost] if cost else []
                verdicts.append((needed.total_gib > gpus.KNOWN[run["gpu"]].memory_gib) == ("out_of_memory" in run))
            cells = [f"{needed.total_gib:.1f}", "out of memory" if "out_of_memory" in run else "", ""]
            cells = [f"{peak[0]:.1f}", f"{peak[1]:.1f}", f"{peak[0] / peak[1] - 1:+.0%}"] if peak else cells
            if "host_gb" in run:
                cells = [f"{memory.on_host_gib(training):.0f} on the host", f"{run['host_gb'] * 1e9 / GIB:.0f}", ""]
            cells += [f"{_figure(cost[0].low)} to {_figure(cost[0].high)}", _figure(cost[1])] if cost else ["", ""]
            print("|", " | ".join([source["name"], _label(run, training, batch), use, *cells]), "|")
    print()
    for use, pairs in peaks.items():
        yield compared(f"peak memory of published runs, {use}", pairs, 0.15)
    for use, pairs in costs.items():
        inside = sum(ours.low <= theirs <= ours.high for ours, theirs in pairs)
        width, ratios = (
            max(ours.high / ours.low for ours, _ in pairs),
            [ours.expected / theirs for ours, theirs in pairs],
        )
        found = f"{inside} inside a range of {width:.1f}×; expected is {min(ratios):.2f}× to {max(ratios):.2f}× theirs"
        yield Result(
            f"GPU-hours of published runs, {use}", len(pairs), found, "all, 3×", inside == len(pairs) and width <= 3
        )
    yield Result("whether a published run fitted", len(verdicts), f"{sum(verdicts)} right")


def _label(run: dict, training: Training, batch: Batch) -> str:
    method = "QLoRA" if training.quantized_bits else "LoRA" if training.adapter else "full"
    notes = [run.get("sharding"), "fp32" * (not training.half), "no checkpointing" * (not training.checkpointing)]
    size = f"{training.batch_size} × {sum(batch)}"
    return ", ".join(filter(None, [f"{run['model']} {method}", *notes, f"{training.ranks} {run['gpu']}", size]))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def main() -> None:
    parts = {each.__name__: each for each in (published, parameters, downloaded, deepspeed, torch_memory, tokens)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--llm-analysis", type=Path, help="a checkout of github.com/cli99/llm-analysis")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = [result for name in args.parts or parts for result in parts[name]()]
    results += llm_analysis(args.llm_analysis) if args.llm_analysis else []
    print("| against | cases | jobctl's error | target |\n|---|---|---|---|")
    for each in results:
        target = each.target and f"{each.target}: {verdict(each.met)}"
        print(f"| {each.what} | {each.cases} | {each.found} | {target} |")
    if not args.llm_analysis:
        print("\nllm-analysis was not compared: give --llm-analysis.")
    raise SystemExit(not all(each.met for each in results))


if __name__ == "__main__":
    main()
