"""The keys of a cluster profile."""

from dataclasses import dataclass

from jobctl.core.catalog import GPU_MODELS
from jobctl.login.config import readers, values
from jobctl.login.config.readers import boolean, key, listed, mapping, one_of, scalar, subsection, text
from jobctl.login.config.schema import Notify, Resources


@dataclass
class Price:
    per_gpu_hour: float | None = key(scalar(values.weight, "a number"))
    per_billing_hour: float | None = key(scalar(values.weight, "a number"))
    currency: str | None = key(text)


@dataclass
class Grant:
    gpu_hours: float | None = key(scalar(values.weight, "a number"))
    since: str | None = key(scalar(values.date))
    account: str | None = key(values.word)


@dataclass
class GpuType:
    resources: Resources = subsection(Resources)
    setup: list[str] = key(listed(text), factory=list)
    env: dict[str, str] = key(values.variables, factory=dict)
    modules: list[str] = key(listed(values.word), factory=list)
    like: str | None = key(one_of(*GPU_MODELS))
    memory_gib: float | None = key(scalar(values.weight, "a number"))
    tflops: float | None = key(scalar(values.weight, "a number"))
    price: Price | None = key(readers.section(Price))


@dataclass
class Container:
    image: str = key(text, "")
    runtime: str = key(one_of("apptainer", "singularity", "pyxis"), "apptainer")
    mounts: list[str] = key(listed(text), factory=list)
    options: list[str] = key(listed(text), factory=list)


@dataclass
class Profile:
    resources: Resources = subsection(Resources)
    gpu_request: str = key(one_of("gres", "gpus-per-node", "none"), "gres")
    gpu_types: dict[str, GpuType] = key(mapping(readers.section(GpuType)), factory=dict)
    setup: list[str] = key(listed(text), factory=list)
    env: dict[str, str] = key(values.variables, factory=dict)
    python: str | None = key(text)
    supervisor_python: str | None = key(text)
    clusters: str | None = key(values.word)
    template: str | None = key(text)
    container: Container | None = key(readers.section(Container))
    home: str | None = key(text)
    scratch: str | None = key(text)
    device: str = key(one_of("cuda", "cpu"), "cuda")
    requeue: bool = key(boolean, True)
    submit_from_job: bool = key(boolean, True)
    evaluation_resources: Resources = subsection(Resources)
    modules: list[str] = key(listed(values.word), factory=list)
    conda: str | None = key(text)
    venv: str | None = key(text)
    uv: str | None = key(text)
    offline: bool = key(boolean, False)
    local_dir: str | None = key(text)
    host_suffix: str | None = key(values.word)
    interface: str | None = key(values.word)
    network_gbit: float | None = key(scalar(values.weight, "a number"))
    memory_request: bool = key(boolean, True)
    shortest_job: str | None = key(scalar(values.time_limit))
    poll_interval: str | None = key(scalar(values.duration))
    whole_nodes: bool = key(boolean, False)
    gpu_type_in_request: bool = key(boolean, True)
    price: Price | None = key(readers.section(Price))
    grant: Grant | None = key(readers.section(Grant))
    notify: Notify = subsection(Notify)
    host: str | None = key(values.word)
    host_dir: str | None = key(text)
    host_jobctl: str | None = key(text)
