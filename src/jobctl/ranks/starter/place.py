"""A rank's place in the job, and the environment that says so."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.hub import Hub
from jobctl.core.project.paths import Paths
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, Shape, all_sources

_LONGEST_TEMPORARY_PATH = 70  # data-loader workers make sockets there, whose paths have at most 107 bytes


@dataclass(frozen=True)
class Place:
    rank: int
    on_node: int  # its number among this node's ranks
    node_ranks: int
    node_number: int
    node: str

    @classmethod
    def find(cls, shape: Shape) -> "Place":
        env = os.environ
        if "JOBCTL_LOCAL_RANK" in env:
            rank = int(env.pop("JOBCTL_LOCAL_RANK"))
            return cls(rank, rank, shape.tasks, 0, os.uname().nodename)
        rank, on_node, node_number = (int(env[f"SLURM_{name}ID"]) for name in ("PROC", "LOCAL", "NODE"))
        return cls(rank, on_node, shape.tasks_per_node, node_number, env["SLURMD_NODENAME"])

    @property
    def device_index(self) -> int:
        """Some sites show each task only its own GPU."""
        return 0 if len(_visible_gpus()) == 1 else self.on_node

    @property
    def gpu(self) -> str | None:
        visible = _visible_gpus()
        return visible[self.device_index] if self.device_index < len(visible) else None


def environment(run: Run, spec: JobSpec, shape: Shape, place: Place, node_dir: Path) -> dict[str, str]:
    project = Paths(run, spec)
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(_threads(shape, place)),
        # On a shared file system these caches corrupt, and a lock left by a kill hangs the next start.
        "TRITON_CACHE_DIR": str(node_dir / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(node_dir / "inductor"),
        "TORCH_EXTENSIONS_DIR": str(node_dir / "torch_extensions"),
    }
    if _keeps_datasets_on_node(spec):
        defaults["HF_DATASETS_CACHE"] = str(node_dir / "datasets")
    sources = {"TRAIN": spec.train_data, "EVAL": all_sources([], spec.eval_data)}
    data = {
        f"JOBCTL_DATA_{role}": os.pathsep.join(str(file.found_in(node_dir)) for each in listed for file in each.files)
        for role, listed in sources.items()
        if listed
    }
    ours = {
        "RANK": place.rank,
        "LOCAL_RANK": place.device_index,
        "WORLD_SIZE": shape.ranks,
        "LOCAL_WORLD_SIZE": place.node_ranks,
        "NODE_RANK": place.node_number,
        "GROUP_RANK": place.node_number,
        "JOBCTL_RANK_ON_NODE": place.on_node,
        "JOBCTL_NODE_DIR": node_dir,
        "JOBCTL_CHECKPOINT_DIR": run.checkpoints_dir,
        "JOBCTL_MODEL_DIR": run.model_dir,
        "PYTHONFAULTHANDLER": 1,  # so that SIGABRT prints the stacks of a hung rank
        "PYTHONPATH": _import_path(spec, node_dir, project),
    }
    if spec.program and spec.deepspeed:
        ours["JOBCTL_DEEPSPEED_CONFIG"] = run.launch_dir(int(os.environ["JOBCTL_LAUNCH"])) / "deepspeed.json"
    is_elsewhere = node_dir.parent != Path(tempfile.gettempdir())
    if is_elsewhere and "TMPDIR" not in shape.env and len(str(node_dir)) <= _LONGEST_TEMPORARY_PATH:
        ours["TMPDIR"] = node_dir / "tmp"
    if project.copy:
        ours["JOBCTL_CODE_ROOT"] = spec.code.root
    if shape.launchers:  # the launcher tells each rank its place
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "JOBCTL_RANK_ON_NODE"):
            del ours[name]
        defaults["OMP_NUM_THREADS"] = str(max(1, int(defaults["OMP_NUM_THREADS"]) // shape.ranks_per_node))
    if os.path.isabs(python := spec.python_for(shape)):  # its environment's programs, such as ninja
        ours["PATH"] = os.pathsep.join([os.path.dirname(python), project.in_text(os.environ.get("PATH", os.defpath))])
    return defaults | project.in_variables(os.environ) | data | {name: str(value) for name, value in ours.items()}


def _threads(shape: Shape, place: Place) -> int:
    """A task's CPUs. One, if the machine has fewer than SLURM believes, since the threads would fight over them."""
    if "cpus-per-task" in shape.srun or "JOBCTL_JOB_ID" not in os.environ:
        return int(shape.srun.get("cpus-per-task", 1))
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    is_overstated = granted * place.node_ranks > (os.cpu_count() or 1)
    return 1 if is_overstated else granted


def _keeps_datasets_on_node(spec: JobSpec) -> bool:
    """`datasets` locks its cache, which Lustre refuses. But a shared cache may hold what the node cannot fetch."""
    if os.environ.get("HF_HUB_OFFLINE") or os.environ.get("HF_DATASETS_OFFLINE"):
        return False
    if spec.site.local_dir or spec.program or (spec.evaluating and spec.evaluating.has_benchmarks):
        return bool(spec.site.local_dir)
    hub, sources = Hub(os.environ), all_sources(spec.train_data, spec.eval_data)
    return not any(hub.has_dataset(each.name) for each in sources if not each.files)


def _import_path(spec: JobSpec, node_dir: Path, project: Paths) -> str:
    """Before the user's own PYTHONPATH, whose relative entries start at the job's working directory."""
    own = [os.path.join(project.copy, path) for path in spec.code.import_paths] if project.copy else []
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join([str(node_dir / "jobctl.zip"), *own, *map(project.in_argument, given)])


def _visible_gpus() -> list[str]:
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
