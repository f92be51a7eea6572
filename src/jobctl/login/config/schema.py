"""The keys of an experiment. A scalar is read by its key's type, not by YAML's guess."""

from dataclasses import dataclass
from typing import Any

from jobctl.core.data.formats import FORMATS
from jobctl.core.data.layouts import LAYOUTS
from jobctl.login.config import readers, values
from jobctl.login.config.document import KeyPath, Node
from jobctl.login.config.findings import Findings
from jobctl.login.config.readers import (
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

_SETS = ("train", "prompts", "eval")
_NAMING_A_SOURCE = {"name", "config", "split", "revision", "fraction"}


def holds_sets(node: Node) -> bool:
    return isinstance(node.value, dict) and not node.value.keys() & _NAMING_A_SOURCE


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
    if holds_sets(node):
        return mapping(_sources, matching(r"[^/]+", "a name for a set", "leave out the /"))(node, path, findings)
    return {"": _sources(node, path, findings)}


def _model(node: Node, path: KeyPath, findings: Findings) -> "Model":
    if isinstance(node.value, str):
        raise Invalid("must be a mapping", f"write model: {{name: {node.value}}}")
    return readers.read_section(Model, node, path, findings)


def _early_stopping(node: Node, path: KeyPath, findings: Findings) -> "EarlyStopping":
    if isinstance(node.value, str):
        return EarlyStopping(values.count(node, path, findings))
    found = readers.read_section(EarlyStopping, node, path, findings)
    if found.patience is None and not findings.spoils(*path):
        raise Invalid("lacks patience", "add the number of evaluations to wait for a better score")
    return found


def _as_written(node: Node, _path: KeyPath, _findings: Findings) -> Node:
    """Each run reads its part of it by the type of the key that it goes to."""
    return node


def _halving(node: Node, path: KeyPath, findings: Findings) -> "Halving | None":
    if isinstance(node.value, str):
        return Halving() if boolean(node, path, findings) else None
    return readers.read_section(Halving, node, path, findings)


@dataclass
class Model:
    name: str | None = key(text)
    revision: str | None = key(text)
    dtype: str | None = key(one_of("auto", "float32", "bfloat16", "float16"))
    tokenizer_path: str | None = key(text)
    chat_template: str | None = key(text)
    attn_implementation: str | None = key(text)
    trust_remote_code: bool = key(boolean, False)
    class_: str | None = key(text)
    from_scratch: bool | None = key(boolean)
    special_tokens: list[str] | dict[str, Any] | None = key(values.special_tokens)
    lora: dict[str, Any] | None = key(values.passed_on)
    merge_lora: bool | None = key(boolean)
    quantization: str | dict[str, Any] | None = key(values.quantization)
    unsloth: bool | None = key(boolean)
    config: dict[str, Any] | None = key(values.passed_on)


@dataclass
class Source:
    name: str = key(text, "")
    config: str | None = key(text)
    split: str | None = key(text)
    revision: str | None = key(text)
    fraction: float | None = key(scalar(values.fraction, "a number"))
    weight: float | None = key(scalar(values.weight, "a number"))
    format: str | None = key(one_of(*dict.fromkeys(FORMATS.values())))
    header: bool | list[str] | None = key(values.header)
    delimiter: str | None = key(scalar(values.delimiter))
    quoted: bool | None = key(boolean)
    columns: dict[str, str] | None = key(mapping(text))
    preprocess: list[Any] | None = key(listed(values.preprocess_step))
    system_prompt: str | None = key(text)


@dataclass
class Data:
    train: list[Source] = key(_sources, factory=list)
    prompts: list[Source] = key(_sources, factory=list)
    eval: dict[str, list[Source]] = key(_named_sets, factory=dict)
    columns: dict[str, str] | None = key(mapping(text))
    preprocess: list[Any] | None = key(listed(values.preprocess_step))
    eval_preprocess: list[Any] | None = key(listed(values.preprocess_step))
    system_prompt: str | None = key(text)
    layout: str | None = key(one_of(*LAYOUTS))
    holdout: float | None = key(scalar(values.holdout, "a number"))
    long_rows: str | None = key(one_of("truncate", "drop"))
    streaming: bool | None = key(boolean)
    shuffle_buffer: int | None = key(values.count)
    labels: list[str] | None = key(listed(text))
    show_samples: int | None = key(whole_number(0))

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and name not in _SETS}

    @property
    def inputs(self) -> list[Source]:
        """What the task works through."""
        return self.train or self.prompts


@dataclass
class Trainer:
    class_: str | None = key(scalar(values.reference))
    callbacks: list[dict[str, Any]] = key(listed(values.with_arguments), factory=list)
    collator: str | None = key(scalar(values.reference))
    loss: str | None = key(scalar(values.reference))


@dataclass
class Iterative:
    rounds: int | None = key(values.count)
    generations: int | None = key(values.count)
    keep: int | None = key(values.count)
    prompts: int | None = key(values.count)
    min_reward: float | None = key(scalar(values.number, "a number"))
    generation: dict[str, Any] | None = key(values.passed_on)


@dataclass
class Resources:
    nodes: int | None = key(values.count)
    gpus_per_node: int | None = key(whole_number(0))
    gpus: int | None = key(whole_number(0))
    gpu_type: str | None = key(values.word)
    time: str | None = key(scalar(values.time_limit))
    time_min: str | None = key(scalar(values.time_limit))
    partition: str | None = key(values.words)
    account: str | None = key(values.word)
    qos: str | None = key(values.word)
    cpus_per_gpu: int | None = key(values.count)
    memory: str | None = key(scalar(values.memory))
    constraint: str | None = key(text)
    exclude: str | None = key(values.words)
    sbatch: dict[str, str | bool] = key(values.options, factory=dict)
    srun: dict[str, str | bool] = key(values.options, factory=dict)


@dataclass
class EarlyStopping:
    patience: int | None = key(values.count)
    min_delta: float | None = key(scalar(values.number, "a number"))


@dataclass
class Evaluation:
    slurm_eval: bool | None = key(boolean)
    metrics: list[str] = key(values.metrics, factory=list)
    best: str | None = key(text)
    resources: Resources = subsection(Resources)
    higher_is_better: bool | None = key(boolean)
    baseline: bool | None = key(boolean)
    max_samples: int | None = key(values.count)
    checkpoints_per_job: int | None = key(values.count)
    python: str | None = key(text)
    generation: dict[str, Any] | None = key(values.passed_on)
    samples: int | None = key(whole_number(0))
    lm_eval: dict[str, Any] | None = key(values.lm_eval)
    commands: dict[str, str] = key(mapping(text, matching(r"[^/]+", "a name", "leave out the /")), factory=dict)
    early_stopping: EarlyStopping | None = key(_early_stopping)
    only: bool | None = key(boolean)


@dataclass
class Recovery:
    max_restarts: int | None = key(whole_number(0))
    hang_timeout: str | None = key(scalar(values.duration))
    startup_timeout: str | None = key(scalar(values.duration))
    save_timeout: str | None = key(scalar(values.duration))
    eval_timeout: str | None = key(scalar(values.duration))
    save_before_limit: str | None = key(scalar(values.duration))
    save_every: str = key(scalar(values.duration), "30m")
    chain: int = key(whole_number(1, 100), 4)


@dataclass
class Checkpoints:
    milestone_steps: int | None = key(values.count)
    limit: int | None = key(values.count)


@dataclass
class Code:
    root: str | None = key(text)
    exclude: list[str] = key(listed(text), factory=list)
    max_size_mb: int = key(values.count, 100)


@dataclass
class Budget:
    gpu_hours: float | None = key(scalar(values.weight, "a number"))


@dataclass
class Notify:
    mail: str | None = key(values.words)
    command: str | None = key(text)


@dataclass
class Service:
    command: str = key(text, "")
    nodes: int = key(values.count, 1)
    gpus: int | None = key(values.count)
    health: str = key(scalar(matching(r"/[!-~]*|port", "a path", "write it like /health, or write port")), "/health")
    timeout: str = key(scalar(values.time_limit), "00:20:00")


@dataclass
class Halving:
    metric: str | None = key(text)
    min_steps: int | None = key(values.count)
    factor: int = key(whole_number(2), 3)


@dataclass
class Sweep:
    grid: Node | None = key(_as_written)
    variants: Node | None = key(_as_written)
    random: Node | None = key(_as_written)
    seeds: Node | None = key(_as_written)
    max_parallel: int | None = key(values.count)
    halving: Halving | None = key(_halving)
    gpu_hours: float | None = key(scalar(values.weight, "a number"))
    seed: int = key(whole_number(0), 0)


# The keys that `task: generate` has no use for.
TRAINING_ONLY = (
    "training", "deepspeed", "accelerate", "trainer", "rewards", "iterative", "evaluation", "checkpoints", "start_from",
    "model.lora", "model.merge_lora", "model.unsloth", "model.from_scratch", "model.special_tokens",
    "data.train", "data.eval", "data.eval_preprocess", "data.holdout", "data.long_rows", "data.labels",
    "data.streaming", "data.shuffle_buffer",
)  # fmt: skip


@dataclass
class Experiment:
    name: str = key(text, "")
    task: str | None = key(scalar(values.task))
    script: str | None = key(text)
    module: str | None = key(scalar(matching(r"\w+(\.\w+)*", "a module's name", "write it like pkg.train")))
    args: list[Any] | dict[str, Any] = key(values.arguments, factory=list)
    launcher: str | None = key(one_of("none", "torchrun", "accelerate"))
    model: Model = subsection(Model, _model)
    start_from: str | None = key(text)
    data: Data = subsection(Data)
    training: dict[str, Any] = key(values.passed_on, factory=dict)
    deepspeed: str | dict[str, Any] = key(values.deepspeed_choice, "none")
    accelerate: str | dict[str, Any] | None = key(values.deepspeed_choice)
    trainer: Trainer = subsection(Trainer)
    rewards: list[dict[str, Any]] = key(listed(values.with_arguments), factory=list)
    iterative: Iterative = subsection(Iterative)
    generation: dict[str, Any] = key(values.passed_on, factory=dict)
    output: str | None = key(text)
    resources: Resources = subsection(Resources)
    evaluation: Evaluation = subsection(Evaluation)
    recovery: Recovery = subsection(Recovery)
    checkpoints: Checkpoints = subsection(Checkpoints)
    code: Code = subsection(Code)
    env: dict[str, str] = key(values.variables, factory=dict)
    secrets: list[str] = key(listed(scalar(values.variable)), factory=list)
    cluster: str | None = key(text)
    backend: str = key(one_of("sbatch", "submitit", "local"), "sbatch")
    budget: Budget = subsection(Budget)
    notify: Notify = subsection(Notify)
    services: dict[str, Service] = key(
        mapping(readers.section(Service), matching(r"[A-Za-z]\w*", "a name", "use letters, digits and _")), factory=dict
    )
    # A file with either stands for several runs, none of which has them.
    sweep: Sweep | None = key(readers.section(Sweep))
    stages: Node | None = key(_as_written)
