"""A run's model card, in Markdown with the hub's metadata."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator

from jobctl.core.state.run_state import RunState
from jobctl.core.store import hub_commits
from jobctl.core.store.facts import Facts
from jobctl.core.store.spec import JobSpec, all_sources
from jobctl.core.units import counted, short_duration, short_size
from jobctl.login.config import dump
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails
from jobctl.login.report.masking import Mask

_LIBRARIES = ("python", "torch", "transformers", "trl", "deepspeed", "accelerate", "peft", "datasets", "tokenizers")
_SOURCES = {"slurm": "SLURM's accounts", "clock": "jobctl's own clock", "mixed": "SLURM's accounts and jobctl's clock"}


def of(run_state: RunState) -> str:
    mask = Mask([run_state])
    run_state = mask.run_state(run_state)
    shown, spec = details.of(run_state), run_state.facts.spec
    launch = run_state.facts.launch_record
    versions = {name: shown.packages[name] for name in _LIBRARIES if name in shown.packages}
    sections = {
        "Origin": _table(["", ""], list(_origin(shown, spec))),
        "Launch": _block("\n".join(each["command"] for each in [*shown.launches, *shown.amendments]), "bash"),
        "Hardware and cost": _table(["", ""], list(_hardware(shown, spec))),
        "Data": _data(shown, run_state.facts),
        "Results": _results(shown),
        "Software": _table(
            ["package", "version"],
            [[_text(name), _text(each)] for name, each in (versions | {"jobctl": launch["jobctl_version"]}).items()],
        ),
        "Experiment": _block(dump.to_yaml(launch["experiment"]).rstrip(), "yaml"),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items() if text)
    return mask.text(f"---\n{_metadata(spec)}---\n\n# {_text(mask.text(shown.name))}\n{body}")


def _metadata(spec: JobSpec) -> str:
    name = spec.model.get("name")
    found = {
        "base_model": None if not name or os.path.isabs(name) or spec.model.get("from_scratch") else name,
        "datasets": list(dict.fromkeys(each.name for each in spec.train_data if not each.files)),
        "tags": ["jobctl", spec.task],
    }
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in found.items() if value)


def _origin(shown: RunDetails, spec: JobSpec) -> Iterator[list[str]]:
    yield ["run", f"{_code(shown.id)}, by {_text(shown.user)}, {(shown.created_at or '')[:10]}"]
    yield ["task", spec.task]
    yield ["state", shown.state + (f", at step {shown.step}" if shown.step is not None else "")]
    if name := shown.experiment.get("model", {}).get("name"):
        yield ["base model", _code(name) + (f" at {_code(shown.model_revision)}" if shown.model_revision else "")]
    for key, label in (("model", "weights from"), ("start_from", "weights and optimizer from")):
        if parent := shown.origin.get(key):
            yield [label, f"run {_code(parent['run'])}, step {parent['step']}"]
    if repeated := shown.origin.get("rerun"):
        yield ["repeats", f"run {_code(repeated['run'])}"]
    if shown.git and shown.git["commit"]:
        yield ["code", _code(shown.git["commit"]) + (", with uncommitted changes" if shown.git["dirty"] else "")]


def _hardware(shown: RunDetails, spec: JobSpec) -> Iterator[list[str]]:
    elapsed_s, starts = Counter[str](), Counter[str]()
    for each in shown.attempts:
        device = each.device or ("CPU" if spec.device == "cpu" else spec.train.gpu_type) or "device not recorded"
        shape = f"{counted(each.gpus, 'GPU')} on {counted(len(each.nodes), 'node')} ({_text(device)})"
        elapsed_s[shape] += round(each.elapsed_s)
        starts[shape] += 1
    for shape, count in starts.items():
        yield ["hardware", f"{shape}: {short_duration(elapsed_s[shape])} in {counted(count, 'attempt')}"]
    hours = shown.gpu_hours
    total, train, evaluation = (f"{each:,.{2 if each >= 1 else 4}f}" for each in (hours.total, hours.train, hours.eval))
    yield ["GPU-hours", f"{total}{'' if shown.settled else ' so far'}: {train} training, {evaluation} evaluation"]
    yield ["counted by", _SOURCES[shown.gpu_hours_source]]


def _data(shown: RunDetails, facts: Facts) -> str:
    rows = [
        [_code(each["path"]), short_size(each["size_bytes"]), each["sha256"] or "not hashed"] for each in shown.data
    ]
    for each in all_sources(facts.spec.train_data, facts.spec.eval_data):
        if not each.files:
            commit = facts.commit_of(hub_commits.of_source(each)) or each.revision
            rows.append([f"{_code(each.name)}, split {_code(each.split or '')}", "", _text(commit or "not recorded")])
    return _table(["source", "size", "SHA-256 or commit"], rows)


def _results(shown: RunDetails) -> str:
    scored = [each for each in shown.evaluations if each.metrics]
    names = list(dict.fromkeys(name for each in scored for name in each.metrics))
    rows = [
        [
            f"{each.step}{' (best)' if shown.best and shown.best.step == each.step else ''}",
            *("" if (score := each.metrics.get(name)) is None else f"{score:.5g}" for name in names),
        ]
        for each in scored
    ]
    return _table(["step", *map(_text, names)], rows)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f\udc80-\udcff]", lambda found: repr(found[0])[1:-1], text)


def _text(text: str) -> str:
    """So that a name is never taken for a link, a tag or a table's edge."""
    return re.sub(r"[\\`*_\[\]<>|#&!~$]", lambda found: f"\\{found[0]}", _one_line(text))


def _code(text: str) -> str:
    ticks, space = "`" * (_longest_ticks(text) + 1), " " * ("`" in text)
    return f"{ticks}{space}{_one_line(text)}{space}{ticks}".replace("|", "\\|")


def _block(text: str, language: str) -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
