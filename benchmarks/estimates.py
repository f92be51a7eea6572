"""The estimate against what others built and measured. Prints the tables of docs/benchmarks.md.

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
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from harness import REPOSITORY, verdict

import jobctl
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
# The keys of a published run that are fields of Training.
TRAINING_FIELDS = (
    "batch_size", "accumulation", "attention", "half", "loaded_bytes", "fused", "checkpointing", "quantized_bits",
)  # fmt: skip
# `jobctl estimate` has no options for these, and jobctl itself never trains in some of these ways.
KEYS_WITHOUT_OPTION = {"half", "loaded_bytes", "fused"}
STEPS_FOR_A_SPEED = 1000  # that are compared where only a speed is published


class Result(NamedTuple):
    what: str
    cases: int
    error: str
    target: str = ""
    met: bool = True


def compared(what: str, pairs: list[tuple[float, float]], within: float | None = None) -> Result:
    """The range of our errors. Each pair is our figure and theirs."""
    errors = [ours / theirs - 1 for ours, theirs in pairs]
    digits = 3 if within and within < 0.01 else 1
    error_range = f"{min(errors):+.{digits}%} to {max(errors):+.{digits}%}"
    if within is None:
        return Result(what, len(pairs), error_range)
    outside = [error for error in errors if abs(error) > within]
    if outside:
        error_range += f"; {len(outside)} outside"
    return Result(what, len(pairs), error_range, target=f"{within * 100:g}%", met=not outside)


def parameters() -> Iterator[Result]:
    from login.estimate import in_torch

    configs = [in_torch.usual_config(name) for name in architectures.KNOWN]
    configs += [config for config in PUBLISHED["models"].values() if config["model_type"] != "t5"]
    pairs = [(in_torch.ours(config).parameters, in_torch.count_parameters(config)) for config in configs]
    yield compared("parameters: transformers on the meta device", pairs, 0.001)
    pairs = []
    for name in architectures.KNOWN:
        config = in_torch.small_config(name)
        adapter = adapters.from_lora(in_torch.ours(config), LORA)
        pairs.append((adapter.parameters, in_torch.count_parameters(config, LORA)))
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

    on_gpu = []
    on_host = []
    for name in ("llama-2-7b", "llama-3.1-8b", "llama-2-70b", "mixtral-8x7b", "dolly-12b"):
        with torch.device("meta"):
            built = in_torch.build(PUBLISHED["models"][name])
        total = sum(tensor.numel() for tensor in built.parameters())
        largest = max(sum(tensor.numel() for tensor in part.parameters(recurse=False)) for part in built.modules())
        for (nodes, per_node), offload in itertools.product(((1, 1), (1, 4), (1, 8), (4, 8)), (False, True)):
            base = Training(architectures.read(PUBLISHED["models"][name]), nodes=nodes, ranks_per_node=per_node)
            suffix = "_offload" if offload else ""
            two = states.for_training(base.with_preset(f"zero2{suffix}"))
            three = states.for_training(base.with_preset(f"zero3{suffix}"))
            host, gpu, _ = zero3(total, largest, per_node, nodes, offload, offload, additional_buffer_factor=1)
            on_gpu.append((two.on_gpu, zero2(total, per_node, nodes, offload)[1]))
            on_gpu.append((three.on_gpu, gpu))
            if offload:
                on_host.append((three.offloaded / nodes, host))
    yield compared(
        "model states on a GPU: DeepSpeed's estimators, ZeRO-2 and -3, with and without offload", on_gpu, 0.02
    )
    yield compared("offloaded states on a node: DeepSpeed's estimator for ZeRO-3", on_host, 0.02)


def llm_analysis(checkout: Path) -> Iterator[Result]:
    sys.path.append(str(checkout))
    from llm_analysis import analysis, config

    held = []
    times = []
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
        weights = states.weights_bytes(training)  # its figure leaves out what is gathered
        if stage == 3:
            weights /= ranks
        parts = (theirs[f"{part}_memory_per_gpu"] for part in ("weight", "gradient", "optimizer_state"))
        held.append((weights + ours.gradients + ours.optimizer, sum(parts)))
        times.append((speed.step_s(training, Batch(2048), gpus.KNOWN["a100-80"]), theirs["latency_per_iter"]))
    yield compared("model states between steps: llm-analysis, ZeRO-1, -2 and -3", held, 0.02)
    yield compared("time of a step: llm-analysis at half of the GPU's peak", times)


def torch_memory() -> Iterator[Result]:
    from login.estimate.in_torch import Case, small_config

    configs = [small_config(name) for name in architectures.KNOWN]
    kept = ({}, {"precision": "mixed"}, {"precision": "float32"}, {"lora": LORA}, {"attention": "eager"})
    pairs = [Case(config, **options).kept_bytes() for config, options in itertools.product(configs, kept)]
    yield compared("activations: tensors saved by torch on a CPU", pairs, 0.15)
    steps = ({}, {"precision": "mixed", "checkpointing": True}, {"lora": LORA, "checkpointing": True})
    pairs = [Case(config, rows=4, **options).peak_bytes() for config, options in itertools.product(configs, steps)]
    yield compared("peak of a whole step: live tensors in torch on a CPU", pairs)


def tokens() -> Iterator[Result]:
    import transformers

    texts = [
        (REPOSITORY / "jobs/samples/stories.txt").read_text(),
        "".join(path.read_text() for path in sorted((REPOSITORY / "docs/topics").glob("[a-d]*.md"))),
        Path(json.__file__).read_text(),
    ]
    pairs = []
    for name, text in itertools.product(TOKENIZERS, texts):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        counted = len(tokenizer(text, verbose=False)["input_ids"])
        pairs.append((len(text.encode()) / sampling.bytes_per_token(len(tokenizer)), counted))
    yield compared("tokens from bytes: four tokenizers on stories, this manual and Python code", pairs)


def as_training(run: dict) -> tuple[Training, Batch]:
    model = architectures.read(PUBLISHED["models"][run["model"]])
    count = run.get("gpus", 1)
    training = Training(
        model,
        nodes=math.ceil(count / 8),
        ranks_per_node=min(count, 8),
        whole_logits=True,  # as all these runs computed them, and TRL no longer does
        has_float32_adapter=False,
        **{name: run[name] for name in TRAINING_FIELDS if name in run},
    )
    if run.get("lora"):
        training = training._replace(adapter=adapters.from_lora(model, run["lora"]))
    if run.get("sharding") == "fsdp":
        training = training._replace(engine="fsdp", stage=3)
    else:
        training = training.with_preset(run.get("sharding", "none"))
    return training, Batch(run["length"], run.get("source_length", 0))


def printed_row(run: dict, training: Training, batch: Batch, logits: str | None) -> dict | None:
    """The row of `jobctl estimate` for this run, or None if the command's options cannot describe it."""
    if run.keys() & KEYS_WITHOUT_OPTION or run.get("sharding") == "fsdp":
        return None
    lora = run.get("lora") or {}
    lengths = {"length": batch.length}
    if batch.source_length:
        lengths = {"length": batch.source_length, "target_length": batch.length}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PUBLISHED["models"][run["model"]]))
        estimate = jobctl.estimate_model(
            folder,
            gpu=run["gpu"],
            gpus=[training.ranks],
            gpus_per_node=8,
            batch_size=training.batch_size,
            global_batch_size=training.global_batch_size,
            deepspeed=training.sharding,
            checkpointing=training.checkpointing,
            lora=lora.get("r"),
            lora_dropout=lora.get("lora_dropout", 0),
            attention=training.attention,
            logits=logits,
            **lengths,
        )
    return estimate["rows"][0]


class Peak(NamedTuple):
    ours_gib: float
    theirs_gib: float


class GpuHours(NamedTuple):
    ours: Range
    theirs: float


class Case(NamedTuple):
    """A published run beside its estimate."""

    source: str
    run: dict
    training: Training
    batch: Batch
    needed_gib: float
    tiled_gib: float | None  # what the command prints without --logits whole; None where the command is not asked
    peak: Peak | None
    gpu_hours: GpuHours | None


def comparable_gib(run: dict, needed: memory.Memory) -> float:
    """Without the overhead, where the source gives what torch had allocated."""
    if run.keys() & {"allocated_gib", "allocated_gb"}:
        return needed.tensors_gib
    return needed.total_gib


def compare_peak(run: dict, needed: memory.Memory) -> Peak | None:
    ours_gib = comparable_gib(run, needed)
    if "smi_gb" in run:  # nvidia-smi counts MiB, and 81G on a GPU of 80 GiB shows that G means 1,000 of them
        return Peak(ours_gib, run["smi_gb"] / run.get("gpus", 1) / 1.024)
    if run.get("allocated_gib"):
        return Peak(ours_gib, run["allocated_gib"])
    if run.get("allocated_gb"):
        return Peak(ours_gib, run["allocated_gb"] * 1e9 / GIB)
    return None


def compare_gpu_hours(run: dict, training: Training, batch: Batch) -> GpuHours | None:
    if "rows" in run:
        steps = run["rows"] / training.global_batch_size
    elif "tokens" in run:
        steps = run["tokens"] / training.global_batch_size / batch.length
    else:
        steps = STEPS_FOR_A_SPEED
    their_step_s = run.get("step_s", 0)
    if "tokens_per_gpu_s" in run:
        their_step_s = training.global_batch_size * batch.length / training.ranks / run["tokens_per_gpu_s"]
    their_wall_hours = run.get("hours") or steps * their_step_s / 3600
    theirs = run.get("gpu_hours") or their_wall_hours * training.ranks
    if not theirs:
        return None
    ours = steps * speed.step_s(training, batch, gpus.KNOWN[run["gpu"]]) * training.ranks / 3600
    return GpuHours(Range.around(ours), theirs)


def published_cases() -> Iterator[Case]:
    for source in PUBLISHED["sources"]:
        for settings in source["runs"]:
            run = {"use": source["use"]} | source["shared"] | settings
            training, batch = as_training(run)
            row = printed_row(run, training, batch, "whole")
            if row:
                needed = memory.Memory(**row["gpu_memory_parts_gib"])
                tiled = memory.Memory(**printed_row(run, training, batch, None)["gpu_memory_parts_gib"])
                tiled_gib = comparable_gib(run, tiled)
            else:
                needed = memory.on_gpu(training, batch)
                tiled_gib = None
            peak = compare_peak(run, needed)
            gpu_hours = compare_gpu_hours(run, training, batch)
            yield Case(source["name"], run, training, batch, needed.total_gib, tiled_gib, peak, gpu_hours)


def published() -> Iterator[Result]:
    cases = list(published_cases())
    print("| source | run | use | GiB: ours | theirs | error | GiB as jobctl trains | GPU-hours: ours | theirs |")
    print("|---" * 9 + "|")
    for case in cases:
        tiled = f"{case.tiled_gib:.1f}" if case.tiled_gib else ""
        cells = [case.source, _label(case), case.run["use"], *_memory_cells(case), tiled, *_gpu_hours_cells(case)]
        print("|", " | ".join(cells), "|")
    print()

    uses = ("seen", "held out")
    for use in uses:
        peaks = [case.peak for case in cases if case.run["use"] == use and case.peak]
        yield compared(f"peak memory of published runs, {use}", peaks, 0.15)
    for use in uses:
        yield _judge_gpu_hours(use, [case.gpu_hours for case in cases if case.run["use"] == use and case.gpu_hours])
    # No target is set for these, and the summary would flatter without them.
    shown = [case for case in cases if case.run["use"] not in uses]
    yield compared("peak memory of published runs, shown", [case.peak for case in shown if case.peak], 0.15)._replace(
        target="", met=True
    )
    shown_hours = _judge_gpu_hours("shown", [case.gpu_hours for case in shown if case.gpu_hours])
    yield shown_hours._replace(target="", met=True)
    judged = [case for case in cases if case.run["use"] in uses]
    right = [case for case in judged if _has_right_verdict(case)]
    yield Result("whether a published run fitted", len(judged), f"{len(right)} right")


def _has_right_verdict(case: Case) -> bool:
    is_too_large = case.needed_gib > gpus.KNOWN[case.run["gpu"]].memory_gib
    return is_too_large == ("out_of_memory" in case.run)


def _judge_gpu_hours(use: str, pairs: list[GpuHours]) -> Result:
    inside = [theirs for ours, theirs in pairs if ours.low <= theirs <= ours.high]
    width = max(ours.high / ours.low for ours, _ in pairs)
    ratios = [ours.expected / theirs for ours, theirs in pairs]
    error = f"{len(inside)} inside a range of {width:.1f}×; expected is {min(ratios):.2f}× to {max(ratios):.2f}× theirs"
    met = len(inside) == len(pairs) and width <= 3
    return Result(f"GPU-hours of published runs, {use}", len(pairs), error, "all, 3×", met)


def _memory_cells(case: Case) -> list[str]:
    if "host_gb" in case.run:
        return [f"{memory.on_host_gib(case.training):.0f} on the host", f"{case.run['host_gb'] * 1e9 / GIB:.0f}", ""]
    if case.peak:
        ours_gib, theirs_gib = case.peak
        return [f"{ours_gib:.1f}", f"{theirs_gib:.1f}", f"{ours_gib / theirs_gib - 1:+.0%}"]
    if "out_of_memory" in case.run:
        return [f"{case.needed_gib:.1f}", "out of memory", ""]
    return [f"{case.needed_gib:.1f}", "", ""]


def _gpu_hours_cells(case: Case) -> list[str]:
    if case.gpu_hours is None:
        return ["", ""]
    ours, theirs = case.gpu_hours
    return [f"{_figure(ours.low)} to {_figure(ours.high)}", _figure(theirs)]


def _label(case: Case) -> str:
    training = case.training
    if training.quantized_bits:
        method = "QLoRA"
    elif training.adapter:
        method = "LoRA"
    else:
        method = "full"
    parts = [f"{case.run['model']} {method}"]
    if case.run.get("sharding"):
        parts.append(case.run["sharding"])
    if not training.half:
        parts.append("fp32")
    if not training.checkpointing:
        parts.append("no checkpointing")
    parts.append(f"{training.ranks} {case.run['gpu']}")
    parts.append(f"{training.batch_size} × {case.batch.total_length}")
    return ", ".join(parts)


def _figure(value: float) -> str:
    if value >= 10:
        return f"{value:,.0f}"
    return f"{value:.2g}"


def main() -> None:
    parts = {part.__name__: part for part in (published, parameters, downloaded, deepspeed, torch_memory, tokens)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--llm-analysis", type=Path, help="a checkout of github.com/cli99/llm-analysis")
    args = parser.parse_args()
    unknown = set(args.parts) - parts.keys()
    if unknown:
        parser.error(f"there is no part {unknown.pop()}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = []
    for name in args.parts or parts:
        results += parts[name]()
    if args.llm_analysis:
        results += llm_analysis(args.llm_analysis)
    print("| against | cases | jobctl's error | target |\n|---|---|---|---|")
    for result in results:
        target = f"{result.target}: {verdict(result.met)}" if result.target else ""
        print(f"| {result.what} | {result.cases} | {result.error} | {target} |")
    if not args.llm_analysis:
        print("\nllm-analysis was not compared: give --llm-analysis.")
    raise SystemExit(not all(result.met for result in results))


if __name__ == "__main__":
    main()
