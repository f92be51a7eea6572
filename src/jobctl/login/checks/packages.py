"""The job's environment: the optional packages and the hardware that an experiment needs, and lm-eval's tasks."""

import os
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
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.missing import report_missing
from jobctl.login.jobspec import site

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
    experiment = loaded.experiment
    findings = loaded.findings
    asks_for_none = 0 in (experiment.resources.gpus_per_node, experiment.resources.gpus)
    has_gpus = loaded.profile.device != "cpu" and not asks_for_none
    for_evaluation = python.other(experiment.evaluation.python)
    for path, package in _needed(loaded):
        if package in _NEED_A_GPU and not has_gpus:
            findings.add(path, f"{dotted(path)} needs an NVIDIA GPU, and this run is on CPUs", "remove it")
        elif path[0] == "evaluation":
            _require(package, for_evaluation, path, loaded)
        else:
            _require(package, python, path, loaded)
    if not loaded.is_script:
        _note_untested_versions(loaded, python)
    if experiment.evaluation.lm_eval and not findings.has_problem("evaluation", "lm_eval"):
        with passing_over(Unreadable):
            _check_lm_eval_tasks(loaded, for_evaluation)


def check_environment(loaded: LoadedExperiment) -> None:
    profile = loaded.profile
    findings = loaded.profile_findings
    folder = site.virtual_environment(profile)
    if folder and not os.path.exists(os.path.join(folder, "bin", "activate")):
        cause = f"{folder} is not a virtual environment"
        if profile.uv:
            findings.add(("uv",), cause, f"run `uv sync` in {profile.uv}")
        else:
            findings.add(("venv",), cause, "name the folder that holds bin/activate")
    image = profile.container and profile.container.image
    if image and os.path.isabs(image) and not os.path.exists(image):
        findings.add(("container", "image"), f"the image {image} does not exist", "correct its path, or build it")


def _require(package: str, python: JobPython, path: KeyPath, loaded: LoadedExperiment) -> None:
    with passing_over(Unreadable):
        if any(map(python.has, _PROVIDERS.get(package, [package]))):
            return
        # Without transformers this is not the job's environment, which a profile's setup may provide.
        if python.has("transformers"):
            cause = f"{dotted(path)} needs {package}, which {python.executable} lacks"
            loaded.findings.add(path, cause, f"pip install {_INSTALLS.get(package, package.replace('_', '-'))}")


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


def _needed(loaded: LoadedExperiment) -> Iterator[tuple[KeyPath, str]]:
    """Each package, with the key that needs it."""
    experiment = loaded.experiment
    model = experiment.model
    if experiment.evaluation.lm_eval:
        yield ("evaluation", "lm_eval"), "lm_eval"
    if loaded.is_script:
        return
    suffixes = {compression.suffix_of(file.path) for file in loaded.inputs.data_files()}
    if compression.ZSTD in map(compression.MODULES.get, suffixes):
        yield ("data",), "backports.zstd"
    trackers = str(experiment.training.get("report_to"))
    wishes = [
        (model.lora is not None, ("model", "lora"), "peft"),
        (model.quantization, ("model", "quantization"), "bitsandbytes"),
        (model.unsloth, ("model", "unsloth"), "unsloth"),
        (model.attn_implementation == "flash_attention_2", ("model", "attn_implementation"), "flash_attn"),
        (experiment.training.get("use_liger_kernel"), ("training", "use_liger_kernel"), "liger_kernel"),
        (experiment.training.get("use_vllm"), ("training", "use_vllm"), "vllm"),
        (any(_VERIFIES.match(reward["name"]) for reward in experiment.rewards), ("rewards",), "math_verify"),
        ("tensorboard" in trackers, ("training", "report_to"), "tensorboard"),
        ("wandb" in trackers, ("training", "report_to"), "wandb"),
        ("mlflow" in trackers, ("training", "report_to"), "mlflow"),
    ]
    for is_wished, path, package in wishes:
        if is_wished:
            yield path, package
    for name, metric in METRICS.items():
        if metric.package and name in experiment.evaluation.metrics:
            yield ("evaluation", "metrics"), metric.package


def _check_lm_eval_tasks(loaded: LoadedExperiment, python: JobPython) -> None:
    settings = loaded.experiment.evaluation.lm_eval or {}
    path = ("evaluation", "lm_eval")
    known: set[str] = set()
    own_folder = settings.get("include_path")
    if own_folder:
        if not Path(own_folder).is_dir():
            report_missing((*path, "include_path"), own_folder, loaded.findings)
            return
        known.update(_task_names(Path(own_folder)))
    if known.issuperset(settings["tasks"]):
        return
    folder = python.find("lm_eval.tasks")
    if folder is None:
        return
    known.update(python.remembered("lm-eval", [folder], lambda: _task_names(folder)))
    for task in sorted(set(settings["tasks"]) - known):
        loaded.findings.add(
            path, f"lm-eval has no task {task}", suggest(task, known, otherwise="see `lm-eval ls tasks`")
        )


def _task_names(folder: Path) -> list[str]:
    """By their text: lm-eval itself takes 17 seconds to list them."""
    names: set[str] = set()
    for path in folder.rglob("*"):
        if "yaml" in path.name and path.is_file():
            names.update(map("".join, _TASK_NAMES.findall(path.read_text("utf-8", "replace"))))
    return sorted(names)
