"""The keys of an experiment and of a cluster profile. Scalars arrive as text, and are read by these types."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from jobctl import units
from jobctl.catalog import METRICS, SCRIPT_TASK, TASKS
from jobctl.errors import suggest


class Invalid(ValueError):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


def _one_of(*names: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names:
            raise Invalid(f"cannot be {value!r}", suggest(value, names))
        return value

    return AfterValidator(check)


def _matching(pattern: str, what: str, remedy: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise Invalid(f"is not {what}: {value!r}", remedy)
        return value

    return AfterValidator(check)


def _seconds(text: str, example: str) -> float:
    try:
        if (duration_s := units.parse_duration_s(text)) > 0:
            return duration_s
    except ValueError:
        pass
    raise Invalid(f"is not a length of time: {text!r}", f"write it like {example}")


def _time_limit(text: str) -> str:
    return units.slurm_time(_seconds(text, "30m, 12h, 12:00:00 or 2-00:00:00"))


def _duration(text: str) -> str:
    if text in ("off", "never", "false", "0"):
        return "off"
    if text.isdecimal():
        raise Invalid(f"needs a unit: {text!r}", f"write {text}s or {text}m")
    _seconds(text, "90s, 15m, 1h30m or off")
    return text


def _memory(text: str) -> str:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:i?B)?", text, re.I)
    if found is None or (found[2].upper() not in ("G", "T") and "." in found[1]):
        raise Invalid(f"is not an amount of memory: {text!r}", "write it like 64G, or 0 for all of a node's")
    count, unit = float(found[1]), found[2].upper()
    return f"{count:.0f}{unit}" if count.is_integer() else f"{count * 1024:.0f}{'M' if unit == 'G' else 'G'}"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _joined(value: Any) -> Any:
    return ",".join(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value


def _as_source(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _as_named_sets(value: Any) -> Any:
    return value if isinstance(value, dict) and not value.keys() & Source.model_fields.keys() else {"": value}


def _as_named_model(value: Any) -> Any:
    if isinstance(value, str):
        raise Invalid("must be a mapping", f"write model: {{name: {value}}}")
    return value


def _deepspeed(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise Invalid("must be a preset, a path, a mapping or none", "write deepspeed: zero2, for example")
    return value


def _arguments(value: Any) -> Any:
    if not isinstance(value, list | dict):
        raise Invalid("must be a list or a mapping", "write args: [--lr, 2e-5] or args: {lr: 2e-5}")
    return value


Count = Annotated[int, Field(ge=1)]
Duration = Annotated[str, AfterValidator(_duration)]
Word = Annotated[str, _matching(r"\S+", "a name", "remove the white space")]
Words = Annotated[Word, BeforeValidator(_joined)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "a variable's name", "use letters, digits and _")]
OptionName = Annotated[str, _matching(r"-{0,2}[A-Za-z][\w-]+", "a long option", "write mail-type, not -m")]
Options = dict[OptionName, Any]
Metric = Annotated[str, _one_of(*METRICS)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)


class Model(Section):
    name: str | None = None
    revision: str | None = None
    dtype: Annotated[str, _one_of("auto", "float32", "bfloat16", "float16")] | None = None
    tokenizer_path: str | None = None
    chat_template: str | None = None
    attn_implementation: str | None = None
    trust_remote_code: bool = False


class Source(Section):
    name: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0


Sources = Annotated[list[Annotated[Source, BeforeValidator(_as_source)]], BeforeValidator(_listed)]


class Data(Section):
    train: Sources = []
    eval: Annotated[dict[str, Sources], BeforeValidator(_as_named_sets)] = {}


class Resources(Section):
    nodes: Count | None = None
    gpus_per_node: Annotated[int, Field(ge=0)] | None = None
    gpus: Annotated[int, Field(ge=0)] | None = None
    gpu_type: Word | None = None
    time: Annotated[str, AfterValidator(_time_limit)] | None = None
    partition: Words | None = None
    account: Word | None = None
    qos: Word | None = None
    cpus_per_gpu: Count | None = None
    memory: Annotated[str, AfterValidator(_memory)] | None = None
    constraint: str | None = None
    exclude: Words | None = None
    sbatch: Options = {}
    srun: Options = {}


class Evaluation(Section):
    slurm_eval: bool | None = None
    metrics: Annotated[list[Metric], BeforeValidator(_listed), Field(min_length=1)] = ["loss", "perplexity"]
    best: str | None = None
    resources: Resources = Field(default_factory=Resources)


class Recovery(Section):
    max_restarts: Annotated[int, Field(ge=0)] | None = None
    hang_timeout: Duration = "15m"
    startup_timeout: Duration | None = None
    save_timeout: Duration | None = None
    eval_timeout: Duration | None = None
    save_before_limit: Duration | None = None
    save_every: Duration = "30m"
    chain: Annotated[int, Field(ge=1, le=100)] = 4


class Checkpoints(Section):
    milestone_steps: Count | None = None
    limit: Count | None = None


class Code(Section):
    root: str | None = None
    exclude: Texts = []
    max_size_mb: Count = 100


class Experiment(Section):
    name: str = ""
    task: Annotated[str, _one_of(*TASKS, SCRIPT_TASK)] | None = None
    script: str | None = None
    module: Annotated[str, _matching(r"\w+(\.\w+)*", "a module's name", "write it like pkg.train")] | None = None
    args: Annotated[Any, AfterValidator(_arguments)] = []
    model: Annotated[Model, BeforeValidator(_as_named_model)] = Field(default_factory=Model)
    start_from: str | None = None
    data: Data = Field(default_factory=Data)
    training: dict[str, Any] = {}
    deepspeed: Annotated[Any, AfterValidator(_deepspeed)] = "none"
    resources: Resources = Field(default_factory=Resources)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    recovery: Recovery = Field(default_factory=Recovery)
    checkpoints: Checkpoints = Field(default_factory=Checkpoints)
    code: Code = Field(default_factory=Code)
    env: dict[Variable, str] = {}
    secrets: Annotated[list[Variable], BeforeValidator(_listed)] = []
    cluster: str | None = None
    backend: Literal["sbatch", "submitit", "local"] = "sbatch"


class GpuType(Section):
    resources: Resources = Field(default_factory=Resources)
    setup: Texts = []
    env: dict[Variable, str] = {}


class Profile(Section):
    resources: Resources = Field(default_factory=Resources)
    gpu_request: Literal["gres", "gpus-per-node", "none"] = "gres"
    gpu_types: dict[str, GpuType] = {}
    setup: Texts = []
    env: dict[Variable, str] = {}
    python: str | None = None
    template: str | None = None
    container: None = None
    home: str | None = None
    scratch: str | None = None
    device: Literal["cuda", "cpu"] = "cuda"
    requeue: bool = True
    submit_from_job: bool = True
