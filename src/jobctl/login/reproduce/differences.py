"""What differs between two runs."""

import difflib
import filecmp
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobctl.core.catalog import input_key
from jobctl.core.state.run_state import RunState
from jobctl.core.store import hub_commits, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataFile, DataSource, JobSpec
from jobctl.login.report import details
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
    run_states = (first, second)
    a, b = map(details.of, run_states)
    code = [_code(run_state) for run_state in run_states]
    changed, patch = None, None
    if first.facts.spec.code.snapshot == second.facts.spec.code.snapshot:
        changed, patch = [], ""
    elif code[0] is not None and code[1] is not None:
        changed = [
            ChangedFile(each.name, "added" if each.a is None else "removed" if each.b is None else "changed")
            for each in changes(code[0], code[1])
        ]
        patch = "".join(map(_patch, changes(code[0], code[1]))) if with_patch else None
    return Diff(
        a={"id": a.id, "name": a.name},
        b={"id": b.id, "name": b.name},
        settings=changes(_settings(first, a), _settings(second, b)),
        code=changed,
        packages=changes(_packages(first, a), _packages(second, b)),
        data=changes(_data(first, a), _data(second, b)),
        results=changes(_results(a), _results(b)),
        same_weights=_same_weights(Path(a.model), Path(b.model)) if a.model and b.model else None,
        patch=patch if with_patch else None,
    )


def changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Change]:
    return [Change(name, a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)]


def flat(data: Json, prefix: str = "") -> Json:
    """By dotted keys, as overrides name them."""
    found: Json = {}
    for key, value in data.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return found


def jobctl_of(version: str, runtime: str) -> str:
    """With the snapshot's hash, since a checkout of jobctl changes while its version stays."""
    return f"{version} ({runtime.removeprefix('jobctl-')[:7]})"


def _settings(run_state: RunState, shown: RunDetails) -> Json:
    spec = run_state.facts.spec
    # As stored, so that ${run.dir} is the same in both. A file that the experiment names counts by its content.
    stored = run_state.facts.launch_record["experiment"]
    found = flat(placeholders.from_stored(stored, {}))
    found.pop("cluster", None)
    found |= {
        "model.revision": shown.model_revision or found.get("model.revision"),
        "model.chat_template": spec.model.get("chat_template"),
        "resumed from steps": _resumed_from(run_state) or None,
    }
    for key, config in (("deepspeed", spec.deepspeed), ("accelerate", spec.accelerate)):
        if os.path.isabs(str(stored.get(key))):
            found |= flat({key: config or {}})
    for key, name in (("model", "model.name"), ("start_from", "start_from")):
        if parent := shown.origin.get(key):  # what @best stood for
            found[name] = f"{'run:' * (key == 'model')}{parent['run']}@{parent['step']}"
    return found | flat({"env": spec.train.env} if spec.train.env else {}) | {"device": spec.device}


def _resumed_from(run_state: RunState) -> list[int]:
    firsts = {
        each.launch: each.resumed_from_step or 0 for each in reversed(run_state.facts.attempts) if each.launch > 1
    }
    return [firsts[launch] for launch in sorted(firsts)]


def _code(run_state: RunState) -> dict[str, bytes] | None:
    name = run_state.facts.spec.code.snapshot
    try:
        with zipfile.ZipFile(run_state.facts.run.snapshot(name or "-")) as archive:
            return {member: archive.read(member) for member in archive.namelist()}
    except (FileNotFoundError, zipfile.BadZipFile):
        return None


def _patch(change: Change) -> str:
    names = [
        "/dev/null" if content is None else f"{side}/{change.name}"
        for side, content in (("a", change.a), ("b", change.b))
    ]
    if any(b"\0" in (content or b"") for content in (change.a, change.b)):
        return f"Binary files {names[0]} and {names[1]} differ\n"
    old, new = (list(_lines((content or b"").decode(errors="replace"))) for content in (change.a, change.b))
    lines = difflib.unified_diff(old, new, names[0], names[1])
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _lines(text: str) -> Iterator[str]:
    """As `patch` sees them; splitlines would also break at a form feed."""
    *whole, last = text.split("\n")
    yield from (f"{line}\n" for line in whole)
    yield from filter(None, [last])


def _packages(run_state: RunState, shown: RunDetails) -> Json:
    launch = run_state.facts.launch_record
    return dict(sorted(shown.packages.items())) | {
        "jobctl": jobctl_of(launch["jobctl_version"], run_state.facts.spec.runtime)
    }


def _data(run_state: RunState, shown: RunDetails) -> Json:
    """By content and place in the set, so that a file which has only moved is the same."""
    hashes, found = {each["path"]: each["sha256"] for each in shown.data}, dict[str, str]()

    def described(file: DataFile) -> str:
        digest = hashes[file.path]
        return f"{file.size_bytes} bytes, " + (f"sha256 {digest[:12]}" if digest else f"dated {file.modified_at:.0f}")

    for key, sources in sets_of(run_state.facts.spec).items():
        parts: list[str] = []
        for source in sources:
            on_hub = "/".join(filter(None, [source.name, source.config, source.split]))
            commit = run_state.facts.commit_of(hub_commits.of_source(source)) or source.revision
            parts += map(described, source.files) if source.files else [f"{on_hub}@{commit or 'unknown'}"]
        found |= {key if number == 1 else f"{key}, file {number}": part for number, part in enumerate(parts, 1)}
    return found


def sets_of(spec: JobSpec) -> dict[str, list[DataSource]]:
    """By their keys in the experiment."""
    named = {f"data.eval.{name}" if name else "data.eval": sources for name, sources in spec.eval_data.items()}
    return {f"data.{input_key(spec.task)}": spec.train_data} | named


def _results(shown: RunDetails) -> Json:
    found: Json = {"state": shown.state, "step": shown.step, "training loss": shown.loss}
    scored = {each.step: each.metrics for each in shown.evaluations if each.metrics}
    if shown.best:
        found |= {"best step": shown.best.step} | flat(scored[shown.best.step], "best ")
    if scored:
        found |= flat(scored[max(scored)], "last ")
    return found | {"gpu_hours": shown.gpu_hours.total}


def _same_weights(first: Path, second: Path) -> bool:
    """Byte for byte. A program's model with no file of a known kind counts whole."""

    def weights(folder: Path) -> set[Path]:
        found = {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
        return {name for name in found if name.suffix in WEIGHT_SUFFIXES and name.stem != "training_args"} or found

    names = weights(first)
    return names == weights(second) and all(filecmp.cmp(first / name, second / name, shallow=False) for name in names)
