"""spec.json: all that a job needs to know. The supervisor and the ranks never read YAML."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict, Union

from jobctl.core.store import files, placeholders
from jobctl.core.store.files import Json, T
from jobctl.core.store.run import Run

Options = dict[str, Union[str, bool]]
SMALL_DATA_BYTES = 10_000_000  # a source below this is copied at submission
LATE_DATA = "late-data.json"  # the files that earlier stages wrote, as listed when this one started
SMOKE_PAUSE_STEP = 2  # a smoke test saves here, and goes on in a new process


class Price(TypedDict):
    per_gpu_hour: float | None
    per_billing_hour: float | None
    currency: str | None


class Container(TypedDict):
    image: str
    runtime: str
    mounts: list[str]
    options: list[str]


class Publishing(TypedDict):
    repository: str | None
    private: bool | None
    revision: str | None


class Notify(TypedDict, total=False):
    mail: str
    command: str


class Halving(TypedDict):
    group: str
    member: str
    min_steps: int
    factor: int


class _ServiceOnNodes(TypedDict):
    command: str
    nodes: int
    health: str
    folder: str
    timeout_s: float


class Service(_ServiceOnNodes, total=False):
    gpus: list[int]  # of the node that trains, in place of nodes of its own


@dataclass(frozen=True)
class Shape:
    """What one job asks of SLURM."""

    nodes: int
    gpus_per_node: int
    gpu_type: str | None
    sbatch: Options
    srun: Options
    env: dict[str, str]
    launchers: int | None = None  # how many start the ranks, where srun does not start each itself
    python: str | None = None  # in place of the run's
    service_nodes: int = 0  # besides `nodes`
    service_gpus: int = 0  # on its one node, besides `gpus_per_node`
    charged_gpus_per_node: int | None = None  # where nodes come whole
    price: Price | None = None

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.gpus_per_node)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def tasks(self) -> int:
        """The processes that the supervisor starts and hears from."""
        return self.launchers or self.ranks

    @property
    def tasks_per_node(self) -> int:
        if self.launchers:
            return 1
        return self.ranks_per_node

    @property
    def gpus(self) -> int:
        """All that the job asks for."""
        return (self.nodes + self.service_nodes) * self.gpus_per_node + self.service_gpus

    @property
    def charged_gpus(self) -> int:
        return max(self.gpus, (self.nodes + self.service_nodes) * (self.charged_gpus_per_node or 0))


@dataclass(frozen=True)
class BatchScript:
    """The #SBATCH lines of a user's script that jobctl carries out itself."""

    job_name: str
    output: str  # a pattern, as --output takes it
    error: str | None = None
    appends: bool = False
    folder: str | None = None  # from --chdir
    signal_number: int | None = None  # from --signal=B:…
    signal_lead_s: int = 0
    needs_task_prolog: bool = False  # its srun would start tasks without the hook
    kills_by_name: bool = False  # it may end a background step with pkill, which looks just like a failure
    tools_allowed_to_fail: list[str] = field(default_factory=list)  # as rm, after `srun rm old || true`


@dataclass(frozen=True)
class Program:
    """A `task: script` program. Paths are within the code snapshot."""

    script: str | None
    module: str | None
    args: list[str]
    launcher: str | None = None  # torchrun | accelerate | own | sbatch; None where srun starts each rank
    function: str | None = None  # called with `values`, a list or a mapping
    values: Any = None
    command: list[str] = field(default_factory=list)  # in place of a script, with `args` after it
    bin_dir: str | None = None  # where the command was found, which goes first on PATH
    batch: BatchScript | None = None  # for a `script` that is a batch script
    attach: bool | None = None  # whether it gets the import hook; None in a run from before the hook
    knows_its_ranks: bool = True  # False where the program alone decides how many it starts


@dataclass(frozen=True)
class DataFile:
    """An input file, as it was when the run was submitted."""

    path: str
    size_bytes: int
    modified_at: float
    sha256: str | None  # None for a file too large to copy, which the job hashes
    snapshot: str | None

    @classmethod
    def at(cls, path: str) -> DataFile:
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime, None, None)

    @property
    def member(self) -> str:
        """Its name in the snapshot."""
        return f"{(self.sha256 or '')[:16]}/{os.path.basename(self.path)}"

    def found_in(self, node_dir: Path) -> Path:
        """The path at which a rank reads it."""
        if self.snapshot:
            return node_dir / "data" / self.member
        return Path(self.path)


@dataclass(frozen=True)
class Code:
    """The user's project, and its snapshot."""

    root: str
    snapshot: str | None
    import_paths: list[str]  # within the snapshot
    taken_at: float | None = None
    left_out: list[str] = field(default_factory=list)  # files that lay beside those of the snapshot
    read_in_place: list[DataFile] = field(default_factory=list)  # code that a job will not take from its copy
    holds_settings: bool = False  # a built-in task names a file of the snapshot


@dataclass(frozen=True)
class DataSource:
    """Local files, or else a dataset on the hub."""

    name: str
    files: list[DataFile] = field(default_factory=list)
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    fraction: float = 1.0
    options: Json = field(default_factory=dict)  # how to read it, and its weight in a mix

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)


@dataclass(frozen=True)
class Interval:
    """When something is due: every `steps` (a share of the run if below 1), or at each epoch's end."""

    steps: float | None = None
    epoch: bool = False


@dataclass(frozen=True)
class Saving:
    """When checkpoints are saved, and how many stay."""

    every: Interval
    limit: int | None
    weights_only: bool
    milestone_steps: int | None


@dataclass(frozen=True)
class Evaluating:
    """When and how checkpoints are evaluated, and which is the best."""

    in_own_job: bool
    every: Interval | None  # None: at each checkpoint that the user asked for
    metrics: list[str]
    best: str
    higher_is_better: bool
    best_is_model: bool
    baseline: bool = False
    max_samples: int | None = None
    checkpoints_per_job: int = 1
    generation: Json | None = None  # None: only if a metric needs it
    samples: int = 20
    lm_eval: Json | None = None
    commands: dict[str, str] = field(default_factory=dict)
    folder: str = "."  # where the commands run
    patience: int | None = None
    min_delta: float = 0.0
    prefix: str = ""  # of every name, so that scores made another way never replace the earlier ones
    only: bool = False  # the run trains nothing

    @property
    def has_benchmarks(self) -> bool:
        return bool(self.lm_eval or self.commands)


@dataclass(frozen=True)
class Generating:
    """For `task: generate`, whose prompts are the spec's `train_data`."""

    arguments: Json  # of transformers' `generate`
    batch_size: int
    seed: int
    output: str | None  # a copy of the run's own file


@dataclass(frozen=True)
class Recovery:
    """What a job does about failures and time limits."""

    max_restarts: int
    restart_unjoined: bool  # whether a script that saved nothing starts again after a time limit
    timeouts_s: dict[str, float | None]  # by phase; None is never
    save_before_limit_s: float | None
    save_every_s: float | None
    jobs_ahead: int  # the length of the chain, where a job can neither requeue nor submit
    replaces_lost_jobs: bool = False  # those that end before their supervisor can arrange what follows
    spares_silent_program: bool = False  # while it has no checkpoint to go back to
    learns_save_interval: bool = False  # then `save_every_s` holds only until a save has been timed
    learned_phases: list[str] = field(default_factory=list)  # whose time-outs follow the run's own pace
    ends_stopped_ranks: bool = False  # at once


@dataclass(frozen=True)
class Site:
    """What the profile says of the nodes."""

    container: Container | None = None
    local_dir: str | None = None  # with variables for the job to expand
    host_suffix: str | None = None
    poll_interval_s: float | None = None
    offline: bool = False
    co2e_g_per_kwh: float | None = None


@dataclass(frozen=True)
class JobSpec:
    """All that a job needs to know of its run."""

    name: str
    task: str
    backend: str  # its name; see core/backends/backend.py
    python: str
    runtime: str  # the snapshot of jobctl
    workdir: str
    umask: int
    device: str  # cuda | cpu | auto
    may_submit: bool  # from inside a job
    secrets: list[str]
    code: Code
    train: Shape
    recovery: Recovery
    saving: Saving
    eval: Shape | None = None
    evaluating: Evaluating | None = None
    program: Program | None = None
    model: Json = field(default_factory=dict)
    training: Json = field(default_factory=dict)
    deepspeed: Json | None = None
    train_data: list[DataSource] = field(default_factory=list)
    eval_data: dict[str, list[DataSource]] = field(default_factory=dict)  # "" names a lone set
    start_from: str | None = None  # another run's checkpoint, linked into this run's storage
    data: Json = field(default_factory=dict)  # the options that all sources share
    trainer: Json = field(default_factory=dict)  # the user's class, callbacks, collator and loss
    rewards: list[Json] = field(default_factory=list)
    iterative: Json = field(default_factory=dict)
    accelerate: Json | None = None
    runs_own_code: bool = False  # a built-in task that calls into the snapshot
    site: Site = Site()
    mode: str | None = None  # smoke | debug | doctor
    publishing: Publishing | None = None
    budget_gpu_hours: float | None = None
    notify: Notify = field(default_factory=Notify)
    halving: Halving | None = None
    services: dict[str, Service] = field(default_factory=dict)
    generating: Generating | None = None
    merged_step: int | None = None  # of a launch that only merges its adapter
    commits: dict[str, str] = field(default_factory=dict)  # by the key of each repository on the hub
    model_files: list[DataFile] = field(default_factory=list)  # of a local model and tokenizer
    cluster: str | None = None  # as SLURM names it
    is_sent_to_cluster: bool = False  # with --clusters
    data_mode: int = 0o666  # the most that a file which quotes the data may allow
    prepare: Shape | None = None  # of a job without GPUs that prepares large data before training starts

    @property
    def reads_project(self) -> bool:
        return bool(self.code.snapshot and (self.program or self.runs_own_code or self.code.holds_settings))

    @property
    def trains(self) -> bool:
        """With one of jobctl's own trainers."""
        only_evaluates = self.evaluating is not None and self.evaluating.only
        return not (self.program or self.generating or self.merged_step or only_evaluates)

    @property
    def zero_stage(self) -> int:
        return int((self.deepspeed or {}).get("zero_optimization", {}).get("stage", 0))

    @property
    def best_is_model(self) -> bool:
        return self.evaluating is not None and self.evaluating.best_is_model

    @property
    def batch(self) -> BatchScript | None:
        if self.program is None:
            return None
        return self.program.batch

    @property
    def expected_ranks(self) -> int | None:
        """How many ranks its trainer must see. None where that is up to the program."""
        if self.program and not self.program.knows_its_ranks:
            return None
        return self.train.ranks

    def shape(self, *, evaluating: bool) -> Shape:
        if evaluating and self.eval:
            return self.eval
        return self.train

    def data_files(self) -> list[DataFile]:
        """The files of all sources, each once."""
        by_path = {}
        for source in all_sources(self.train_data, self.eval_data):
            for file in source.files:
                by_path[file.path] = file
        return list(by_path.values())

    def python_for(self, shape: Shape) -> str:
        return shape.python or self.python

    def missing_secrets(self) -> list[str]:
        return [name for name in self.secrets if name not in os.environ]


def blank(name: str) -> JobSpec:
    """What stands in for a spec that cannot be read."""
    shape = Shape(nodes=1, gpus_per_node=0, gpu_type=None, sbatch={}, srun={}, env={})
    return JobSpec(
        name=name,
        task="",
        backend="sbatch",
        python="",
        runtime="",
        workdir="",
        umask=0o077,
        device="auto",
        may_submit=False,
        secrets=[],
        code=Code(root="", snapshot=None, import_paths=[]),
        train=shape,
        recovery=Recovery(
            max_restarts=0,
            restart_unjoined=False,
            timeouts_s={},
            save_before_limit_s=None,
            save_every_s=None,
            jobs_ahead=1,
        ),
        saving=Saving(every=Interval(), limit=None, weights_only=False, milestone_steps=None),
    )


def all_sources(train: list[DataSource], sets: dict[str, list[DataSource]]) -> list[DataSource]:
    sources = list(train)
    for evaluation_set in sets.values():
        sources += evaluation_set
    return sources


def as_text(spec: JobSpec) -> str:
    text = json.dumps(spec, default=vars)
    has_placeholders = "$" in text or "\\u0000" in text
    if not has_placeholders:
        return text
    return json.dumps(placeholders.to_stored(json.loads(text)))


def read(run: Run, launch: int, amendment: int = 0, *, with_secrets: bool = False) -> JobSpec:
    stored = files.read_required(run.spec_dir(launch, amendment) / "spec.json")
    values = placeholders.run_values(run, launch)
    if with_secrets:
        values |= _secret_values(stored["secrets"])
        values |= placeholders.service_values(stored.get("services", {}), os.environ)
    spec = _build_spec(placeholders.from_stored(stored, values))
    if run.earlier_stage_ids:
        _add_late_data(run, spec)
    return spec


def _secret_values(names: list[str]) -> dict[str, str]:
    """The value of each secret's placeholder, if it is set here."""
    values = {}
    for name in names:
        value = os.environ.get(placeholders.shadow_variable(name), os.environ.get(name))
        if value is not None:
            values[f"env:{name}"] = value
    return values


def write_late_data(run: Run, files_by_source: dict[str, list[DataFile]]) -> None:
    files.write_json(run.dir / LATE_DATA, files_by_source)


def _add_late_data(run: Run, spec: JobSpec) -> None:
    files_by_source = files.read_mapping(run.dir / LATE_DATA)
    for source in all_sources(spec.train_data, spec.eval_data):
        late_files = _build_files(files_by_source.get(source.name, []))
        if late_files:
            source.files[:] = late_files


def _build_spec(stored: Json) -> JobSpec:
    code = stored["code"] | {"read_in_place": _build_files(stored["code"].get("read_in_place", []))}
    parts = {
        "train": files.build_if_any(Shape, stored["train"]),
        "eval": files.build_if_any(Shape, stored["eval"]),
        "prepare": files.build_if_any(Shape, stored.get("prepare")),
        "recovery": files.build_if_any(Recovery, stored["recovery"]),
        "saving": _build_with_interval(Saving, stored["saving"]),
        "evaluating": _build_with_interval(Evaluating, stored["evaluating"]),
        "program": _build_program(stored["program"]),
        "code": files.build(Code, code),
        "model_files": _build_files(stored.get("model_files", [])),
        "generating": files.build_if_any(Generating, stored.get("generating")),
        "site": files.build_if_any(Site, stored.get("site", {})),
        "train_data": _build_sources(stored["train_data"]),
        "eval_data": {name: _build_sources(sources) for name, sources in stored["eval_data"].items()},
    }
    return files.build(JobSpec, stored | parts)


def _build_program(stored: Json | None) -> Program | None:
    if stored is None:
        return None
    return files.build(Program, {**stored, "batch": files.build_if_any(BatchScript, stored.get("batch"))})


def _build_with_interval(kind: type[T], stored: Json | None) -> T | None:
    if stored is None:
        return None
    every = files.build_if_any(Interval, stored.get("every"))
    return files.build(kind, {**stored, "every": every})


def _build_files(stored: list[Json]) -> list[DataFile]:
    return [files.build(DataFile, file) for file in stored]


def _build_sources(stored: list[Json]) -> list[DataSource]:
    return [files.build(DataSource, {**source, "files": _build_files(source["files"])}) for source in stored]
