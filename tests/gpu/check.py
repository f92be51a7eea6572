"""Runs every CUDA path that one card allows, on the local backend and without a network. See docs/tested.md."""

import argparse
import json
import os
import runpy
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cases import CASES, EXPERIMENT, Result

import jobctl
from jobctl.core.store import packages

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
_LIMIT_S = 450  # which leaves time to cancel and report within eight minutes
_MOST_AT_ONCE = 6
_LIBRARIES = ("python", "torch", "triton", "transformers", "trl", "deepspeed", "accelerate", "peft", "bitsandbytes")
_GENERATE = "task: generate\nmodel: {name: ./tiny}\ndata: {prompts: prompts.txt}\ngeneration: {max_new_tokens: 4}"


def main():
    options = parse_arguments()
    deadline = time.monotonic() + options.limit_s
    results_path = options.output.resolve()
    folder = Path(tempfile.mkdtemp(prefix="jobctl-gpu-"))
    isolate(folder)
    import torch

    on_gpu = not options.rehearse
    if on_gpu and not torch.cuda.is_available():
        folder.rmdir()
        sys.exit(f"torch {torch.__version__} sees no GPU. Install a CUDA build, or add --rehearse to run on CPUs.")
    os.chdir(folder)
    write_project(on_gpu)
    checks = Checks(results_path, torch.cuda.get_device_name() if on_gpu else "cpu", options.cases, deadline)
    with ThreadPoolExecutor(min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(checks.run, options.cases))
    print(f"wrote {results_path}")
    if not checks.report["ok"]:
        sys.exit(f"The runs are kept: JOBCTL_HOME={folder / 'home'} jobctl status")
    shutil.rmtree(folder, ignore_errors=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="on CPUs, which tests only these checks themselves")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--limit-s", type=float, default=_LIMIT_S, help="after which what still runs has failed")
    options = parser.parse_args()
    for name in set(options.cases) - set(CASES):
        parser.error(f"there is no case {name}")
    options.cases = options.cases or list(CASES)
    return options


def isolate(folder):
    """Keeps the runs from the network, and from the user's own runs and profile."""
    for name in [name for name in os.environ if name.startswith(("JOBCTL_", "SLURM_"))]:
        del os.environ[name]
    os.environ.update(
        JOBCTL_HOME=str(folder / "home"),
        XDG_CONFIG_HOME=str(folder / "config"),
        TORCH_EXTENSIONS_DIR=str(folder / "extensions"),  # so that CPUAdam is compiled once
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )


def write_project(on_gpu):
    project = Path("project")
    shutil.copytree(REPOSITORY / "jobs/data", project / "data")
    os.chdir(project)
    shutil.copy(HERE / "witness.py", ".")
    Path("exp.yaml").write_text(EXPERIMENT)
    Path("generate.yaml").write_text(_GENERATE)
    Path("prompts.txt").write_text("The boat\nThe red\nA house\nThe sea\n")
    runpy.run_path(str(HERE.parent / "uneven_rows.py"))["write"]("uneven.jsonl", "sft", 96)
    Path("profile.yaml").write_text("device: cuda" if on_gpu else "device: cpu")
    for preset in ("zero2_offload", "zero3_offload"):  # on CPUs, jobctl would spare itself the real CPUAdam
        config = json.loads((REPOSITORY / f"src/jobctl/deepspeed_configs/{preset}.json").read_text())
        Path(f"{preset}.json").write_text(json.dumps(config | {"zero_force_ds_cpu_optimizer": True}))
    runpy.run_path(str(REPOSITORY / "jobs/make_tiny_model.py"))["main"]("tiny")
    if on_gpu:
        write_larger_model(width=1024, depth=16, tokens=1024)
    else:
        write_larger_model(width=64, depth=2, tokens=32)


def write_larger_model(width, depth, tokens):
    """On a GPU it has 330 million weights, so that its memory is more than the allocator's rounding."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained("tiny", attention_dropout=0.0, max_position_embeddings=tokens)
    config.update({"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth})
    config.update({"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "head_dim": 64})
    config.vocab_size = 32 * width
    AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained("larger")
    AutoTokenizer.from_pretrained("tiny").save_pretrained("larger")
    row = json.dumps({"input_ids": [2 + index % 300 for index in range(tokens)]})
    Path("long.jsonl").write_text(f"{row}\n" * 32)


class Checks:
    """The results file is written after each case, so that a check which is cut short leaves what it has found."""

    def __init__(self, path, device, names, deadline):
        self._path = path
        self._deadline = deadline
        self._on_gpu = device != "cpu"
        self._lock = threading.Lock()
        versions = packages.installed()
        self.report = {
            "ok": False,
            "device": device,
            "is_rehearsal": not self._on_gpu,
            "versions": {name: versions.get(name) for name in _LIBRARIES},
            "cases": {name: {"ok": False, "error": "it has not ended"} for name in names},
        }
        self._write()

    def run(self, name):
        began = time.monotonic()
        result = None
        try:
            result = self._result_of(name)
            outcome = {"ok": True, **CASES[name].judge(result)}
        except Exception as error:  # the other cases must still run
            outcome = {"ok": False, "error": f"{type(error).__name__}: {error}"}
            outcome["log"] = []
            if result:
                outcome["log"] = result.log.splitlines()[-60:]
        with self._lock:
            self.report["cases"][name] = outcome | {"elapsed_s": round(time.monotonic() - began)}
            self.report["ok"] = all(each["ok"] for each in self.report["cases"].values())
            self._write()
            print(f"{name}: {outcome.get('error', 'ok')}", flush=True)

    def _result_of(self, name):
        case = CASES[name]
        if time.monotonic() > self._deadline:
            raise TimeoutError("no time was left to start it")
        overrides = [f"name={name}", *case.overrides]
        if not self._on_gpu:
            overrides += case.on_cpus
        with self._lock:
            run = jobctl.submit(case.file, overrides, local=True, cluster="profile.yaml")[0]
        try:
            details = jobctl.wait(run.id, timeout_s=max(1, self._deadline - time.monotonic()))
        except jobctl.JobctlError:  # the time is up
            jobctl.cancel(run.id)
            details = jobctl.show(run.id)
        logs = sorted(Path(details.dir).glob("attempts/*/*.log")) + sorted(Path(details.dir).glob("evals/*/*/rank-*"))
        return Result(details, "".join(path.read_text(errors="replace") for path in logs), self._on_gpu)

    def _write(self):
        self._path.write_text(json.dumps(self.report, indent=1) + "\n")


if __name__ == "__main__":
    main()
