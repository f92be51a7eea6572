"""What differs between two runs."""

import difflib
import filecmp
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobctl.core.catalog import input_key
from jobctl.core.state.run_state import RunState
from jobctl.core.store import hub_commits, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataFile, DataSource, JobSpec
from jobctl.login.report import details
from jobctl.login.report.comparison import flatten
from jobctl.login.report.details import RunDetails

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Change:
    name: str
    a: Any  # None where that run lacks it
    b: Any


@dataclass(frozen=True)
class ChangedFile:
    path: str
    change: str  # added | removed | changed, from a to b


@dataclass(frozen=True)
class Diff:
    a: Json  # {id, name}
    b: Json
    settings: list[Change]
    code: list[ChangedFile] | None  # None if a snapshot is gone
    packages: list[Change]
    data: list[Change]
    results: list[Change]
    same_weights: bool | None  # None unless both have a model
    patch: str | None = None


def between(first: RunState, second: RunState, *, with_patch: bool) -> Diff:
    a = details.describe(first)
    b = details.describe(second)
    code_changes = _code_changes(first, second)
    changed_files = None
    patch = None
    if code_changes is not None:
        changed_files = [_changed_file(change) for change in code_changes]
        if with_patch:
            patch = "".join(_patch(change) for change in code_changes)
    same_weights = None
    if a.model and b.model:
        same_weights = _same_weights(Path(a.model), Path(b.model))
    return Diff(
        a={"id": a.id, "name": a.name},
        b={"id": b.id, "name": b.name},
        settings=changes(_settings(first, a), _settings(second, b)),
        code=changed_files,
        packages=changes(_packages(first, a), _packages(second, b)),
        data=changes(_data(first, a), _data(second, b)),
        results=changes(_results(a), _results(b)),
        same_weights=same_weights,
        patch=patch,
    )


def changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Change]:
    return [Change(name, a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)]


def jobctl_version(version: str, runtime: str) -> str:
    """The version with the snapshot's hash, since a checkout of jobctl changes while its version stays."""
    return f"{version} ({runtime.removeprefix('jobctl-')[:7]})"


def sources_by_key(
    task: str, train_data: list[DataSource], eval_data: Mapping[str, list[DataSource]]
) -> dict[str, list[DataSource]]:
    """The sets of data by their keys in the experiment."""
    sets = {f"data.{input_key(task)}": train_data}
    for name, sources in eval_data.items():
        key = f"data.eval.{name}" if name else "data.eval"
        sets[key] = sources
    return sets


def data_sets(spec: JobSpec) -> dict[str, list[DataSource]]:
    return sources_by_key(spec.task, spec.train_data, spec.eval_data)


def _settings(run_state: RunState, run: RunDetails) -> Json:
    spec = run_state.facts.spec
    stored = run_state.facts.launch_record["experiment"]  # as stored, so that ${run.dir} is the same in both runs
    settings = flatten(placeholders.from_stored(stored, {}))
    settings.pop("cluster", None)
    settings["model.revision"] = run.model_revision or settings.get("model.revision")
    settings["model.chat_template"] = spec.model.get("chat_template")
    settings["resumed from steps"] = _resumed_from_steps(run_state) or None
    for key, config in (("deepspeed", spec.deepspeed), ("accelerate", spec.accelerate)):
        if os.path.isabs(str(stored.get(key))):  # a file that the experiment names counts by its content
            settings |= flatten({key: config or {}})
    # The steps that @best stood for.
    parent = run.origin.get("model")
    if parent:
        settings["model.name"] = f"run:{parent['run']}@{parent['step']}"
    parent = run.origin.get("start_from")
    if parent:
        settings["start_from"] = f"{parent['run']}@{parent['step']}"
    settings |= flatten(spec.train.env, "env.")
    settings["device"] = spec.device
    return settings


def _resumed_from_steps(run_state: RunState) -> list[int]:
    """The step at which each resume began."""
    step_by_launch: dict[int, int] = {}
    for attempt in run_state.facts.attempts:
        if attempt.launch > 1:
            step_by_launch.setdefault(attempt.launch, attempt.resumed_from_step or 0)
    return [step_by_launch[launch] for launch in sorted(step_by_launch)]


def _code_changes(first: RunState, second: RunState) -> list[Change] | None:
    """The files whose content differs, or None if a snapshot is gone."""
    if first.facts.spec.code.snapshot == second.facts.spec.code.snapshot:
        return []
    first_files = _read_code(first)
    second_files = _read_code(second)
    if first_files is None or second_files is None:
        return None
    return changes(first_files, second_files)


def _read_code(run_state: RunState) -> dict[str, bytes] | None:
    name = run_state.facts.spec.code.snapshot
    if not name:
        return None
    try:
        with zipfile.ZipFile(run_state.facts.run.snapshot(name)) as archive:
            return {member: archive.read(member) for member in archive.namelist()}
    except (FileNotFoundError, zipfile.BadZipFile):
        return None


def _changed_file(change: Change) -> ChangedFile:
    if change.a is None:
        return ChangedFile(change.name, "added")
    if change.b is None:
        return ChangedFile(change.name, "removed")
    return ChangedFile(change.name, "changed")


def _patch(change: Change) -> str:
    old_name = "/dev/null" if change.a is None else f"a/{change.name}"
    new_name = "/dev/null" if change.b is None else f"b/{change.name}"
    old = change.a or b""
    new = change.b or b""
    if b"\0" in old or b"\0" in new:
        return f"Binary files {old_name} and {new_name} differ\n"
    patch = []
    for line in difflib.unified_diff(_lines(old), _lines(new), old_name, new_name):
        patch.append(line)
        if not line.endswith("\n"):
            patch.append("\n\\ No newline at end of file\n")
    return "".join(patch)


def _lines(content: bytes) -> list[str]:
    """The lines as `patch` sees them; splitlines would also break at a form feed."""
    *whole, last = content.decode(errors="replace").split("\n")
    lines = [f"{line}\n" for line in whole]
    if last:
        lines.append(last)
    return lines


def _packages(run_state: RunState, run: RunDetails) -> Json:
    facts = run_state.facts
    packages = dict(sorted(run.packages.items()))
    packages["jobctl"] = jobctl_version(facts.launch_record["jobctl_version"], facts.spec.runtime)
    return packages


def _data(run_state: RunState, run: RunDetails) -> Json:
    """The data by content and by place in its set, so that a file which has only moved is the same."""
    hashes = {file["path"]: file["sha256"] for file in run.data}
    data = {}
    for key, sources in data_sets(run_state.facts.spec).items():
        parts = []
        for source in sources:
            if source.files:
                parts += [_describe_file(file, hashes[file.path]) for file in source.files]
            else:
                parts.append(_describe_hub_source(run_state, source))
        for number, part in enumerate(parts, 1):
            name = key if number == 1 else f"{key}, file {number}"
            data[name] = part
    return data


def _describe_file(file: DataFile, sha256: str | None) -> str:
    if sha256:
        return f"{file.size_bytes} bytes, sha256 {sha256[:12]}"
    return f"{file.size_bytes} bytes, dated {file.modified_at:.0f}"


def _describe_hub_source(run_state: RunState, source: DataSource) -> str:
    name = "/".join(part for part in (source.name, source.config, source.split) if part)
    commit = run_state.facts.commit_of(hub_commits.source_repository(source)) or source.revision
    return f"{name}@{commit or 'unknown'}"


def _results(run: RunDetails) -> Json:
    results: Json = {"state": run.state, "step": run.step, "training loss": run.loss}
    metrics_by_step = {evaluation.step: evaluation.metrics for evaluation in run.evaluations if evaluation.metrics}
    if run.best:
        results["best step"] = run.best.step
        results |= flatten(metrics_by_step[run.best.step], "best ")
    if metrics_by_step:
        results |= flatten(metrics_by_step[max(metrics_by_step)], "last ")
    results["gpu_hours"] = run.gpu_hours.total
    return results


def _same_weights(first: Path, second: Path) -> bool:
    """Whether two models' weights are the same, byte for byte."""
    names = _weight_files(first)
    if names != _weight_files(second):
        return False
    return all(filecmp.cmp(first / name, second / name, shallow=False) for name in names)


def _weight_files(folder: Path) -> set[Path]:
    """The names of a model's weights. A program's model with no file of a known kind counts whole."""
    names = {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
    weights = {name for name in names if name.suffix in WEIGHT_SUFFIXES and name.stem != "training_args"}
    return weights or names
