"""Calls a task of the user's own, with the experiment's `args`."""

import os
from pathlib import Path

from jobctl.core.catalog import references
from jobctl.core.project import paths
from jobctl.core.store.run import Run


def main() -> None:
    program = paths.read_own_spec(Run.open(Path(os.environ["JOBCTL_RUN_DIR"]))).program
    assert program is not None and program.function is not None
    function = references.load(program.function, "tasks")
    if isinstance(program.values, dict):
        function(**program.values)
    else:
        function(*program.values)
