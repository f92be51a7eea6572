"""The folder that puts jobctl's import hook into every Python of a program."""

from __future__ import annotations

import os
import pkgutil
from pathlib import Path

from jobctl.core.catalog import launchers
from jobctl.core.store import files, protocol
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.spec import JobSpec


def is_wanted(spec: JobSpec, variables: RankVariables) -> bool:
    if spec.program is None or not spec.program.attach or spec.mode == "debug":
        return False
    runs_only_benchmarks = variables.is_evaluation and spec.evaluating and spec.evaluating.has_benchmarks
    return not runs_only_benchmarks


def write(node_dir: Path, variables: RankVariables) -> None:
    """Each rank starter of a node writes the same, so none has to wait for another."""
    folder = protocol.hook_dir(node_dir)
    environment = variables.as_environment()
    environment.pop("JOBCTL_RANK_ON_NODE", None)
    settings = {"variables": environment, "runtime": str(node_dir / "jobctl.zip"), "launchers": launchers.PROCESS_NAMES}
    files.write_json(folder / "settings.json", settings)
    files.write_bytes(folder / "sitecustomize.py", pkgutil.get_data("jobctl", "ranks/hook/sitecustomize.py") or b"")


def is_another_runs(path_entry: str) -> bool:
    """A run that a rank has submitted inherits that rank's PYTHONPATH."""
    return os.path.basename(path_entry) == protocol.HOOK_FOLDER
