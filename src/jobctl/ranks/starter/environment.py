"""The environment that a rank starter gives its program."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from pathlib import Path

from jobctl.core.hub import Hub
from jobctl.core.project.paths import Paths
from jobctl.core.store import protocol
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataSource, JobSpec, Shape, all_sources
from jobctl.ranks.starter import hook_files
from jobctl.ranks.starter.place import Place

_LONGEST_TEMPORARY_PATH = 70  # data-loader workers make sockets there, whose paths have at most 107 bytes


def program_environment(
    variables: RankVariables, run: Run, spec: JobSpec, shape: Shape, place: Place, node_dir: Path
) -> dict[str, str]:
    project = Paths(run, spec)
    variables = _with_starters_fields(variables, run, spec, shape, place, node_dir)
    has_hook = hook_files.is_wanted(spec, variables)
    if has_hook:
        hook_files.write(node_dir, variables)
    is_batch_script = spec.batch is not None and not variables.is_evaluation
    env = {"PYTHONUNBUFFERED": "1"}
    if not is_batch_script:  # which sets up its own nodes and ranks
        env |= _defaults(variables, spec, shape, place, node_dir)
    env |= project.in_variables(os.environ)
    env |= variables.as_environment()
    env["PYTHONFAULTHANDLER"] = "1"  # so that SIGABRT prints the stacks of a hung rank
    env["PYTHONPATH"] = _import_path(spec, node_dir, project, has_hook=has_hook)
    if is_batch_script:
        return env
    env |= _torch_variables(shape, place)
    if _keeps_temporary_files(shape, node_dir):
        env["TMPDIR"] = str(node_dir / "tmp")
    bin_dir = _bin_dir(spec, shape)
    if bin_dir:
        env["PATH"] = os.pathsep.join([bin_dir, project.in_text(os.environ.get("PATH", os.defpath))])
    return env


def _bin_dir(spec: JobSpec, shape: Shape) -> str | None:
    """The folder of the job's environment, for its other programs, such as ninja and torchrun."""
    if spec.program and spec.program.command and not shape.python:
        return spec.program.bin_dir  # a command's `python` is the user's, and need not be jobctl's
    python = spec.python_for(shape)
    if os.path.isabs(python):
        return os.path.dirname(python)
    return None


def _defaults(variables: RankVariables, spec: JobSpec, shape: Shape, place: Place, node_dir: Path) -> dict[str, str]:
    """The variables that the user's own environment may overrule."""
    threads = _cpus_of_task(variables, shape, place)
    if shape.launchers:  # whose one task has all the node's ranks
        threads = max(1, threads // shape.ranks_per_node)
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        # On a shared file system these caches corrupt, and a lock left by a kill hangs the next start.
        "TRITON_CACHE_DIR": str(node_dir / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(node_dir / "inductor"),
        "TORCH_EXTENSIONS_DIR": str(node_dir / "torch_extensions"),
    }
    if _keeps_datasets_on_node(spec):
        defaults["HF_DATASETS_CACHE"] = str(node_dir / "datasets")
    return defaults


def _with_starters_fields(
    variables: RankVariables, run: Run, spec: JobSpec, shape: Shape, place: Place, node_dir: Path
) -> RankVariables:
    variables = dataclasses.replace(
        variables,
        local_rank=None,
        node_dir=node_dir,
        checkpoint_dir=run.checkpoints_dir,
        model_dir=run.model_dir,
        data_train=_joined_paths(spec.train_data, node_dir),
        data_eval=_joined_paths(all_sources([], spec.eval_data), node_dir),
    )
    if not shape.launchers:
        variables = dataclasses.replace(variables, rank_on_node=place.on_node)
    if spec.program and spec.deepspeed:
        variables = dataclasses.replace(variables, deepspeed_config=run.deepspeed_file(variables.launch))
    if variables.code_dir:
        variables = dataclasses.replace(variables, code_root=spec.code.root)
    return variables


def _joined_paths(sources: list[DataSource], node_dir: Path) -> str | None:
    if not sources:
        return None
    paths = []
    for source in sources:
        for file in source.files:
            paths.append(str(file.found_in(node_dir)))
    return os.pathsep.join(paths)


def _torch_variables(shape: Shape, place: Place) -> dict[str, str]:
    if shape.launchers:  # the launcher tells each rank the rest
        return {"NODE_RANK": str(place.node_number)}
    return {
        "RANK": str(place.rank),
        "LOCAL_RANK": str(place.device_index),
        "WORLD_SIZE": str(shape.ranks),
        "LOCAL_WORLD_SIZE": str(place.node_ranks),
        "NODE_RANK": str(place.node_number),
        "GROUP_RANK": str(place.node_number),
    }


def _keeps_temporary_files(shape: Shape, node_dir: Path) -> bool:
    """Whether the node's folder should stand in for the usual temporary folder."""
    is_in_usual_folder = node_dir.parent == Path(tempfile.gettempdir())
    if is_in_usual_folder or "TMPDIR" in shape.env:
        return False
    return len(str(node_dir)) <= _LONGEST_TEMPORARY_PATH


def _cpus_of_task(variables: RankVariables, shape: Shape, place: Place) -> int:
    if "cpus-per-task" in shape.srun or variables.job_id is None:
        return int(shape.srun.get("cpus-per-task", 1))
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    machine_has_fewer = granted * place.node_ranks > (os.cpu_count() or 1)
    if machine_has_fewer:  # than SLURM believes, so that the threads would fight over them
        return 1
    return granted


def _keeps_datasets_on_node(spec: JobSpec) -> bool:
    """`datasets` locks its cache, which Lustre refuses. But a shared cache may hold what the node cannot fetch."""
    if os.environ.get("HF_HUB_OFFLINE") or os.environ.get("HF_DATASETS_OFFLINE"):
        return False
    if spec.site.local_dir:
        return True
    may_load_other_datasets = spec.program or (spec.evaluating and spec.evaluating.has_benchmarks)
    if may_load_other_datasets:
        return False
    hub = Hub(os.environ)
    hub_sources = [source for source in all_sources(spec.train_data, spec.eval_data) if not source.files]
    return not any(hub.has_dataset(source.name) for source in hub_sources)


def _import_path(spec: JobSpec, node_dir: Path, project: Paths, *, has_hook: bool) -> str:
    """The hook, jobctl's snapshot, the project's copy, and then the user's own PYTHONPATH."""
    entries = [str(node_dir / "jobctl.zip")]
    if has_hook:
        entries.insert(0, str(protocol.hook_dir(node_dir)))
    if project.copy:
        entries += [os.path.join(project.copy, path) for path in spec.code.import_paths]
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if entry and not hook_files.is_another_runs(entry):  # a relative one starts at the job's working directory
            entries.append(project.in_argument(entry))
    return os.pathsep.join(entries)
