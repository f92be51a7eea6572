"""The keys of an experiment and of a cluster profile. A scalar is read by its key's type, not by YAML's guess."""

import re
from dataclasses import dataclass
from typing import Any

from jobctl import units
from jobctl.catalog import METRICS, SCRIPT_TASK, TASKS
from jobctl.experiment import readers
from jobctl.experiment.document import KeyPath, Node, typed
from jobctl.experiment.findings import Findings
from jobctl.experiment.readers import (
    Invalid,
    boolean,
    key,
    listed,
    mapping,
    matching,
    one_of,
    scalar,
    subsection,
    text,
    whole_number,
)


def _check_duration(value: str, example: str) -> float:
    try:
        if (duration_s := units.parse_duration_s(value)) > 0:
            return duration_s
    except ValueError:
        pass
    raise Invalid(f"is not a length of time: {value!r}", f"write it like {example}")


def _time_limit(value: str) -> str:
    return units.slurm_time(_check_duration(value, "30m, 12h, 12:00:00 or 2-00:00:00"))


def _duration(value: str) -> str:
    if value in ("off", "never", "false", "0"):
        return "off"
    if value.isdecimal():
        raise Invalid(f"needs a unit: {value!r}", f"write {value}s or {value}m")
    _check_duration(value, "90s, 15m, 1h30m or off")
    return value


def _memory(value: str) -> str:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:i?B)?", value, re.I)
    if found is None or (found[2].upper() not in ("G", "T") and "." in found[1]):
        raise Invalid(f"is not an amount of memory: {value!r}", "write it like 64G, or 0 for all of a node's")
    amount, unit = float(found[1]), found[2].upper()
    return f"{amount:.0f}{unit}" if amount.is_integer() else f"{amount * 1024:.0f}{'M' if unit == 'G' else 'G'}"


def _fraction(value: str) -> float:
    number = typed(value)
    if type(number) not in (int, float) or not 0 < number <= 1:
        raise Invalid(f"cannot be {value!r}", "give a number above 0 and at most 1")
    return float(number)


def _unsupported(_value: Node, _path: KeyPath, _findings: Findings) -> None:
    raise Invalid("is not supported by this version of jobctl", "remove it")


def _names(node: Node, path: KeyPath, findings: Findings) -> str:
    return ",".join(listed(_name)(node, path, findings))


def _option(node: Node, path: KeyPath, findings: Findings) -> str | bool:
    flag = typed(node.value) if isinstance(node.value, str) and node.plain else None
    return flag if isinstance(flag, bool) else ",".join(listed(text)(node, path, findings))


def _source(node: Node, path: KeyPath, findings: Findings) -> "Source":
    if isinstance(node.value, str):
        return Source(node.value)
    source = readers.read_section(Source, node, path, findings)
    if not source.name and not findings.spoils(*path):
        raise Invalid("lacks name", "add the file's path, or the dataset's name on the hub")
    return source


def _sources(node: Node, path: KeyPath, findings: Findings) -> "list[Source]":
    return [source for source in listed(_source)(node, path, findings) if source.name]


def _named_sets(node: Node, path: KeyPath, findings: Findings) -> Any:
    """A lone set has the empty name."""
    if isinstance(node.value, dict) and not node.value.keys() & Source.__dataclass_fields__.keys():
        return mapping(_sources, matching(r"[^/]+", "a name for a set", "leave out the /"))(node, path, findings)
    return {"": _sources(node, path, findings)}


def _model(node: Node, path: KeyPath, findings: Findings) -> "Model":
    if isinstance(node.value, str):
        raise Invalid("must be a mapping", f"write model: {{name: {node.value}}}")
    return readers.read_section(Model, node, path, findings)


def _training(node: Node, path: KeyPath, findings: Findings) -> Any:
    return mapping(lambda child, *_: readers.passed_through(child), keep_null=True)(node, path, findings)


def _deepspeed(node: Node, _path: KeyPath, _findings: Findings) -> Any:
    if isinstance(node.value, list):
        raise Invalid("must be a preset, a path, a mapping or none", "write deepspeed: zero2, for example")
    return node.value if isinstance(node.value, str) else readers.passed_through(node)


def _arguments(node: Node, _path: KeyPath, _findings: Findings) -> Any:
    if isinstance(node.value, str):
        raise Invalid("must be a list or a mapping", "write args: [--lr, 2e-5] or args: {lr: 2e-5}")
    return readers.passed_through(node, readers.as_argument)


_count = whole_number(1)
_name = scalar(matching(r"\S+", "a name", "remove the white space"))
_variable = matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", "use letters, digits and _")
_variables = mapping(text, _variable, keep_null=True)
_options = mapping(_option, matching(r"-{0,2}[A-Za-z][\w-]+", "a long option", "write mail-type, not -m"))


@dataclass
class Model:
    name: str | None = key(text)
    revision: str | None = key(text)
    dtype: str | None = key(one_of("auto", "float32", "bfloat16", "float16"))
    tokenizer_path: str | None = key(text)
    chat_template: str | None = key(text)
    attn_implementation: str | None = key(text)
    trust_remote_code: bool = key(boolean, False)


@dataclass
class Source:
    name: str = key(text, "")
    config: str | None = key(text)
    split: str | None = key(text)
    revision: str | None = key(text)
    fraction: float | None = key(scalar(_fraction, "a number"))


@dataclass
class Data:
    train: list[Source] = key(_sources, factory=list)
    eval: dict[str, list[Source]] = key(_named_sets, factory=dict)


@dataclass
class Resources:
    nodes: int | None = key(_count)
    gpus_per_node: int | None = key(whole_number(0))
    gpus: int | None = key(whole_number(0))
    gpu_type: str | None = key(_name)
    time: str | None = key(scalar(_time_limit))
    partition: str | None = key(_names)
    account: str | None = key(_name)
    qos: str | None = key(_name)
    cpus_per_gpu: int | None = key(_count)
    memory: str | None = key(scalar(_memory))
    constraint: str | None = key(text)
    exclude: str | None = key(_names)
    sbatch: dict[str, str | bool] = key(_options, factory=dict)
    srun: dict[str, str | bool] = key(_options, factory=dict)


@dataclass
class Evaluation:
    slurm_eval: bool | None = key(boolean)
    metrics: list[str] = key(listed(one_of(*METRICS)), factory=list)
    best: str | None = key(text)
    resources: Resources = subsection(Resources)


@dataclass
class Recovery:
    max_restarts: int | None = key(whole_number(0))
    hang_timeout: str = key(scalar(_duration), "15m")
    startup_timeout: str | None = key(scalar(_duration))
    save_timeout: str | None = key(scalar(_duration))
    eval_timeout: str | None = key(scalar(_duration))
    save_before_limit: str | None = key(scalar(_duration))
    save_every: str = key(scalar(_duration), "30m")
    chain: int = key(whole_number(1, 100), 4)


@dataclass
class Checkpoints:
    milestone_steps: int | None = key(_count)
    limit: int | None = key(_count)


@dataclass
class Code:
    root: str | None = key(text)
    exclude: list[str] = key(listed(text), factory=list)
    max_size_mb: int = key(_count, 100)


@dataclass
class Experiment:
    name: str = key(text, "")
    task: str | None = key(one_of(*TASKS, SCRIPT_TASK))
    script: str | None = key(text)
    module: str | None = key(scalar(matching(r"\w+(\.\w+)*", "a module's name", "write it like pkg.train")))
    args: list[Any] | dict[str, Any] = key(_arguments, factory=list)
    model: Model = subsection(Model, _model)
    start_from: str | None = key(text)
    data: Data = subsection(Data)
    training: dict[str, Any] = key(_training, factory=dict)
    deepspeed: str | dict[str, Any] = key(_deepspeed, "none")
    resources: Resources = subsection(Resources)
    evaluation: Evaluation = subsection(Evaluation)
    recovery: Recovery = subsection(Recovery)
    checkpoints: Checkpoints = subsection(Checkpoints)
    code: Code = subsection(Code)
    env: dict[str, str] = key(_variables, factory=dict)
    secrets: list[str] = key(listed(scalar(_variable)), factory=list)
    cluster: str | None = key(text)
    backend: str = key(one_of("sbatch", "submitit", "local"), "sbatch")


@dataclass
class GpuType:
    resources: Resources = subsection(Resources)
    setup: list[str] = key(listed(text), factory=list)
    env: dict[str, str] = key(_variables, factory=dict)


@dataclass
class Profile:
    resources: Resources = subsection(Resources)
    gpu_request: str = key(one_of("gres", "gpus-per-node", "none"), "gres")
    gpu_types: dict[str, GpuType] = key(mapping(readers.section(GpuType)), factory=dict)
    setup: list[str] = key(listed(text), factory=list)
    env: dict[str, str] = key(_variables, factory=dict)
    python: str | None = key(text)
    template: str | None = key(text)
    container: None = key(_unsupported)
    home: str | None = key(text)
    scratch: str | None = key(text)
    device: str = key(one_of("cuda", "cpu"), "cuda")
    requeue: bool = key(boolean, True)
    submit_from_job: bool = key(boolean, True)
