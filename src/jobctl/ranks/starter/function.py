"""Calls a task of the user's own, with the experiment's `args`."""

from jobctl.core.catalog import references
from jobctl.core.project import paths
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run


def main() -> None:
    run = Run.open(RankVariables.read().run_dir)
    program = paths.read_own_spec(run).program
    assert program is not None and program.function is not None
    function = references.load(program.function, "tasks")
    if isinstance(program.values, dict):
        function(**program.values)
    else:
        function(*program.values)
