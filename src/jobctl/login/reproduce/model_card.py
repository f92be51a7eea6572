"""A run's model card, in Markdown with the hub's metadata."""

import json
import re
from collections.abc import Iterator

from jobctl.core.locations import is_on_hub
from jobctl.core.state.run_state import RunState
from jobctl.core.store import hub_commits
from jobctl.core.store.facts import Facts
from jobctl.core.store.spec import JobSpec, all_sources
from jobctl.core.units import counted, short_duration, short_size
from jobctl.login.config import dump
from jobctl.login.report import details, status
from jobctl.login.report.details import RunDetails
from jobctl.login.report.masking import Mask

_LIBRARIES = ("python", "torch", "transformers", "trl", "deepspeed", "accelerate", "peft", "datasets", "tokenizers")
_SOURCES = {"slurm": "SLURM's accounts", "clock": "jobctl's own clock", "mixed": "SLURM's accounts and jobctl's clock"}


def render(run_state: RunState) -> str:
    mask = Mask([run_state])
    run_state = mask.run_state(run_state)
    run = details.describe(run_state)
    spec = run_state.facts.spec
    launch = run_state.facts.launch_record
    commands = [launch["command"] for launch in [*run.launches, *run.amendments]]
    sections = {
        "Origin": _table(["", ""], list(_origin(run, spec))),
        "Launch": _block("\n".join(commands), "bash"),
        "Hardware and cost": _table(["", ""], [*_hardware(run, spec), *_cost(run)]),
        "Data": _data(run, run_state.facts),
        "Results": _results(run),
        "Software": _software(run, launch["jobctl_version"]),
        "Experiment": _block(dump.to_yaml(launch["experiment"]).rstrip(), "yaml"),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items() if text)
    return mask.text(f"---\n{_metadata(spec)}---\n\n# {_text(mask.text(run.name))}\n{body}")


def _metadata(spec: JobSpec) -> str:
    metadata = {}
    name = spec.model.get("name")
    if is_on_hub(name) and not spec.model.get("from_scratch"):
        metadata["base_model"] = name
    hub_datasets = list(dict.fromkeys(source.name for source in spec.train_data if not source.files))
    if hub_datasets:
        metadata["datasets"] = hub_datasets
    metadata["tags"] = ["jobctl", spec.task]
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())


def _origin(run: RunDetails, spec: JobSpec) -> Iterator[list[str]]:
    yield ["run", f"{_code(run.id)}, by {_text(run.user)}, {(run.created_at or '')[:10]}"]
    yield ["task", spec.task]
    if run.step is None:
        yield ["state", run.state]
    else:
        yield ["state", f"{run.state}, at step {run.step}"]
    base_model = run.experiment.get("model", {}).get("name")
    if base_model and run.model_revision:
        yield ["base model", f"{_code(base_model)} at {_code(run.model_revision)}"]
    elif base_model:
        yield ["base model", _code(base_model)]
    for key, label in (("model", "weights from"), ("start_from", "weights and optimizer from")):
        parent = run.origin.get(key)
        if parent:
            yield [label, f"run {_code(parent['run'])}, step {parent['step']}"]
    if run.origin.get("rerun"):
        yield ["repeats", f"run {_code(run.origin['rerun']['run'])}"]
    if run.git and run.git["commit"]:
        checkout = _code(run.git["commit"])
        if run.git["dirty"]:
            checkout += ", with uncommitted changes"
        yield ["code", checkout]


def _hardware(run: RunDetails, spec: JobSpec) -> Iterator[list[str]]:
    requested_device = "CPU" if spec.device == "cpu" else spec.train.gpu_type
    times_s_by_shape: dict[str, list[int]] = {}
    for attempt in run.attempts:
        device = attempt.device or requested_device or "device not recorded"
        shape = f"{counted(attempt.gpus, 'GPU')} on {counted(len(attempt.nodes), 'node')} ({_text(device)})"
        times_s_by_shape.setdefault(shape, []).append(round(attempt.elapsed_s))
    for shape, times_s in times_s_by_shape.items():
        yield ["hardware", f"{shape}: {short_duration(sum(times_s))} in {counted(len(times_s), 'attempt')}"]


def _cost(run: RunDetails) -> Iterator[list[str]]:
    total = _hours(run.gpu_hours.total)
    if not run.settled:
        total += " so far"
    yield ["GPU-hours", f"{total}: {_hours(run.gpu_hours.train)} training, {_hours(run.gpu_hours.eval)} evaluation"]
    yield ["counted by", _SOURCES[run.gpu_hours_source]]
    if run.energy:
        yield ["energy of the GPUs", str(run.energy)]


def _hours(gpu_hours: float) -> str:
    if gpu_hours >= 1:
        return f"{gpu_hours:,.2f}"
    return f"{gpu_hours:.4f}"


def _data(run: RunDetails, facts: Facts) -> str:
    rows = [[_code(file["path"]), short_size(file["size_bytes"]), file["sha256"] or "not hashed"] for file in run.data]
    for source in all_sources(facts.spec.train_data, facts.spec.eval_data):
        if not source.files:
            name = f"{_code(source.name)}, split {_code(source.split or '')}"
            commit = facts.commit_of(hub_commits.source_repository(source)) or source.revision
            rows.append([name, "", _text(commit or "not recorded")])
    return _table(["source", "size", "SHA-256 or commit"], rows)


def _results(run: RunDetails) -> str:
    names = status.metric_names(run.evaluations)
    rows = []
    for evaluation in run.evaluations:
        if not evaluation.metrics:
            continue
        step = str(evaluation.step)
        if run.best and run.best.step == evaluation.step:
            step += " (best)"
        scores = {name: f"{score:.5g}" for name, score in evaluation.metrics.items() if score is not None}
        rows.append([step, *(scores.get(name, "") for name in names)])
    return _table(["step", *(_text(name) for name in names)], rows)


def _software(run: RunDetails, jobctl_version: str) -> str:
    versions = {name: run.packages[name] for name in _LIBRARIES if name in run.packages}
    versions["jobctl"] = jobctl_version
    return _table(["package", "version"], [[_text(name), _text(version)] for name, version in versions.items()])


def _table(headings: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, rule, *rows])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f\udc80-\udcff]", lambda character: repr(character[0])[1:-1], text)


def _text(text: str) -> str:
    """Escaped text, so that a name is never taken for a link, a tag or a table's edge."""
    return re.sub(r"[\\`*_\[\]<>|#&!~$]", lambda character: f"\\{character[0]}", _one_line(text))


def _code(text: str) -> str:
    ticks = "`" * (_longest_ticks(text) + 1)
    if "`" in text:
        text = f" {text} "
    return f"{ticks}{_one_line(text)}{ticks}".replace("|", "\\|")


def _block(text: str, language: str) -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max((len(ticks) for ticks in re.findall("`+", text)), default=0)
