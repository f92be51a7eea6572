"""The optional packages and the hardware that an experiment asks for, and lm-eval's tasks."""

import re
from collections.abc import Iterator
from pathlib import Path

from jobctl.core.catalog import METRICS
from jobctl.core.data import compression
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import suggest
from jobctl.core.store import packages
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import dotted
from jobctl.login.config.inputs import report_missing
from jobctl.login.config.load import LoadedExperiment

# The lowest and the highest, as in pyproject.toml.
TESTED_VERSIONS = {
    "accelerate": ((1, 16), (1, 16)),
    "datasets": ((4, 8), (5, 2)),
    "deepspeed": ((0, 20), (0, 20)),
    "peft": ((0, 22), (0, 22)),
    "transformers": ((5, 17), (5, 27)),
    "trl": ((1, 14), (1, 20)),
}
_INSTALLS = {
    "bitsandbytes": "'jobctl[qlora]'",
    "liger_kernel": "'jobctl[liger]'",
    "unsloth": "'jobctl[unsloth]', in an environment of its own",
    "lm_eval": "'jobctl[lm-eval]'",
}
_PROVIDERS = {"backports.zstd": ["backports.zstd", "compression.zstd"]}  # Python has its own from 3.14
_VERIFIES = re.compile(r"trl\.rewards\S*:\w*accuracy_reward")
_NEED_A_GPU = ("liger_kernel", "unsloth", "flash_attn")
_TASK_NAMES = re.compile(r"""^[ -]*(?:task|group|tag): *["']?([\w.+-]+)|^ *- +["']?([\w.+-]+)["']? *$""", re.M)


def check(loaded: LoadedExperiment, python: JobPython) -> None:
    experiment, findings = loaded.experiment, loaded.findings
    has_gpus = loaded.profile.device != "cpu" and 0 not in (
        experiment.resources.gpus_per_node,
        experiment.resources.gpus,
    )
    for_evaluation = python.other(experiment.evaluation.python)
    for path, package in _wanted(loaded):
        own = for_evaluation if path[0] == "evaluation" else python
        if package in _NEED_A_GPU and not has_gpus:
            findings.add(path, f"{dotted(path)} needs an NVIDIA GPU, and this run is on CPUs", "remove it")
            continue
        with passing_over(Unreadable):
            # Without transformers this is not the job's environment, which a profile's setup may provide.
            if not any(map(own.has, _PROVIDERS.get(package, [package]))) and own.has("transformers"):
                cause = f"{dotted(path)} needs {package}, which {own.executable} lacks"
                findings.add(path, cause, f"pip install {_INSTALLS.get(package, package.replace('_', '-'))}")
    if not loaded.is_script:
        _note_untested_versions(loaded, python)
    if experiment.evaluation.lm_eval and not findings.spoils("evaluation", "lm_eval"):
        with passing_over(Unreadable):
            _check_lm_eval_tasks(loaded, for_evaluation)


def _note_untested_versions(loaded: LoadedExperiment, python: JobPython) -> None:
    """The worker patches these libraries, and a patch can go wrong where its target has changed."""
    try:
        installed = packages.installed(python.search)
    except Unreadable:  # the check of the trainer's arguments has said so
        return
    for name, (lowest, highest) in TESTED_VERSIONS.items():
        numbers = re.match(r"(\d+)\.(\d+)", installed.get(name, ""))
        if not numbers or lowest <= (int(numbers[1]), int(numbers[2])) <= highest:
            continue
        if name == "deepspeed" and loaded.inputs.deepspeed is None:
            continue
        loaded.findings.notes.append(
            f"{python.executable} has {name} {installed[name]}, which jobctl was not tested with; "
            f"try `jobctl smoke` first, or pip install '{requirement_for(name)}'"
        )


def requirement_for(name: str) -> str:
    lowest, highest = TESTED_VERSIONS[name]
    return f"{name}>={lowest[0]}.{lowest[1]},<{highest[0]}.{highest[1] + 1}"


def _wanted(loaded: LoadedExperiment) -> Iterator[tuple[KeyPath, str]]:
    model, training, evaluation = loaded.experiment.model, loaded.experiment.training, loaded.experiment.evaluation
    if evaluation.lm_eval:
        yield ("evaluation", "lm_eval"), "lm_eval"
    if loaded.is_script:
        return
    trackers = training.get("report_to")
    wishes = [
        (model.lora is not None, ("model", "lora"), "peft"),
        (model.quantization, ("model", "quantization"), "bitsandbytes"),
        (model.unsloth, ("model", "unsloth"), "unsloth"),
        (model.attn_implementation == "flash_attention_2", ("model", "attn_implementation"), "flash_attn"),
        (training.get("use_liger_kernel"), ("training", "use_liger_kernel"), "liger_kernel"),
        (training.get("use_vllm"), ("training", "use_vllm"), "vllm"),
        (any(_VERIFIES.match(each["name"]) for each in loaded.experiment.rewards), ("rewards",), "math_verify"),
        *((name in str(trackers), ("training", "report_to"), name) for name in ("tensorboard", "wandb")),
    ]
    suffixes = {compression.suffix_of(file.path) for source in loaded.inputs.sources() for file in source.files}
    if compression.ZSTD in map(compression.MODULES.get, suffixes):
        yield ("data",), "backports.zstd"
    yield from ((path, package) for wished, path, package in wishes if wished)
    needed = (METRICS[name].package for name in evaluation.metrics if name in METRICS)
    yield from ((("evaluation", "metrics"), package) for package in dict.fromkeys(filter(None, needed)))


def _check_lm_eval_tasks(loaded: LoadedExperiment, python: JobPython) -> None:
    settings, path = loaded.experiment.evaluation.lm_eval or {}, ("evaluation", "lm_eval")
    own = settings.get("include_path")
    if own and not Path(own).is_dir():
        report_missing((*path, "include_path"), own, loaded.findings)
        return
    known = set(_task_names(Path(own))) if own else set()
    if not known.issuperset(settings["tasks"]) and (folder := python.find("lm_eval.tasks")):
        known.update(python.remembered("lm-eval", [folder], lambda: _task_names(folder)))
        for task in sorted(set(settings["tasks"]) - known):
            hint = suggest(task, known)
            loaded.findings.add(
                path, f"lm-eval has no task {task}", hint if hint.endswith("?") else "see `lm-eval ls tasks`"
            )


def _task_names(folder: Path) -> list[str]:
    """By their text: lm-eval itself takes 17 seconds to list them."""
    configs = (path for path in folder.rglob("*") if "yaml" in path.name and path.is_file())
    return sorted(
        {"".join(names) for path in configs for names in _TASK_NAMES.findall(path.read_text("utf-8", "replace"))}
    )
