"""The functions and classes that an experiment names. The user's are read as text, and never imported."""

import ast
import inspect
import os
import sys
from pathlib import Path

from jobctl.core.catalog import METRIC_GROUPS, REWARDS, references
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import Problem, suggest
from jobctl.core.store.spec import Code
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config import own_code
from jobctl.login.config.document import label
from jobctl.login.config.findings import dotted
from jobctl.login.config.inputs import report_missing
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.own_code import Named

_GIVEN_TO_REWARDS = ("completions", "completion_ids", "answer")


def check(loaded: LoadedExperiment, python: JobPython, code: Code, *, thoroughly: bool, live: bool) -> None:
    """`live` is false for a run that keeps its snapshot, where today's files no longer count."""
    for named in own_code.named_in(loaded.experiment):
        if loaded.is_script and named.kind == "metrics":  # whatever its trainer reports
            continue
        if not references.is_reference(named.name):
            _check_name(loaded, named, python)
        elif live and (file := references.file_of(named.name)):
            _check_file(loaded, named, Path(file), thoroughly)
        elif live and thoroughly:
            _check_module(loaded, named, python, [os.path.join(code.root, path) for path in code.import_paths])
    for number, reward in enumerate(loaded.experiment.rewards):
        if reward["name"] in REWARDS:
            _check_reward_arguments(loaded, number, reward)


def _check_name(loaded: LoadedExperiment, named: Named, python: JobPython) -> None:
    search = sys.path
    with passing_over(Unreadable):
        search = python.search
    offered = references.entry_points(named.kind, search)
    if named.name not in offered:
        known = [*own_code.BUILT_IN.get(named.kind, ()), *offered, *(METRIC_GROUPS if named.kind == "metrics" else ())]
        hint = suggest(named.name, known)
        path = (
            (*named.path, loaded.experiment.evaluation.metrics.index(named.name))
            if named.kind == "metrics"
            else named.path
        )
        remedy = hint if hint.endswith("?") else "see `jobctl list`, or name your own as file.py:function"
        loaded.findings.add(
            path,
            f"{dotted(named.path[:2] if named.kind != 'rewards' else ('rewards',))} cannot be {named.name!r}",
            remedy,
        )


def _check_module(loaded: LoadedExperiment, named: Named, python: JobPython, own_folders: list[str]) -> None:
    module = named.name.partition(":")[0]
    with passing_over(Unreadable):
        found = python.find(module, own_folders)
        if found is None and not python.has(module.partition(".")[0]):
            cause = f"there is no module {module} in the project, or for {python.executable}"
            loaded.findings.add(named.path, cause, "correct its name, or install it")
        elif found and found.is_file():
            _check_file(loaded, named, found, thoroughly=True)


def _check_file(loaded: LoadedExperiment, named: Named, file: Path, thoroughly: bool) -> None:
    if not file.is_file():
        report_missing(named.path[:2], str(file), loaded.findings, named.path)
        return
    try:
        defined = _defined_in(ast.parse(file.read_bytes())) if thoroughly else {"*"}
    except SyntaxError as error:
        remedy = "mend it; if the job's Python is newer than this one, pass --no-check"
        loaded.findings.problems.append(
            Problem(f"{label(file)}:{error.lineno}", f"this is not Python: {error.msg}", remedy)
        )
        return
    name = references.short_name(named.name).partition(".")[0]
    if not defined & {name, "*", "__getattr__"}:
        loaded.findings.add(named.path, f"{label(file)} does not define {name}", suggest(name, defined))


def _defined_in(tree: ast.AST) -> set[str]:
    found = set()
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        else:
            found |= _defined_in(node)
    return found


def _check_reward_arguments(loaded: LoadedExperiment, number: int, reward: dict[str, object]) -> None:
    name, given = str(reward["name"]), reward.keys() - {"name", "weight"}
    parameters = inspect.signature(references.load(name, "rewards", REWARDS)).parameters
    own = {key: each for key, each in parameters.items() if key not in (*_GIVEN_TO_REWARDS, "_")}
    for key in sorted(given - own.keys()):
        loaded.findings.add(
            ("rewards", number, key), f"the reward {name} takes no {key}", suggest(key, [*own, "weight"])
        )
    for key, each in own.items():
        if each.default is each.empty and key not in given and not loaded.findings.spoils("rewards", number):
            loaded.findings.add(
                ("rewards", number), f"the reward {name} needs {key}", f"write {{name: {name}, {key}: …}}"
            )
