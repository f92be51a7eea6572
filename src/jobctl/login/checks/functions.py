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
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.missing import report_missing
from jobctl.login.config.own_code import NamedCode

_GIVEN_TO_REWARDS = ("completions", "completion_ids", "answer")


def check(loaded: LoadedExperiment, python: JobPython, code: Code, *, thoroughly: bool, live: bool) -> None:
    """`live` is false for a run that keeps its snapshot, where today's files no longer count."""
    for named in own_code.named_in(loaded.experiment):
        if loaded.is_script and named.kind == "metrics":  # whatever its trainer reports
            continue
        if not references.is_reference(named.name):
            _check_name(loaded, named, python)
            continue
        file = references.file_of(named.name)
        if live and file:
            _check_file(loaded, named, Path(file), thoroughly)
        elif live and thoroughly:
            _check_module(loaded, named, python, [os.path.join(code.root, path) for path in code.import_paths])
    for number, reward in enumerate(loaded.experiment.rewards):
        if reward["name"] in REWARDS:
            _check_reward_arguments(loaded, number, reward)


def _check_name(loaded: LoadedExperiment, named: NamedCode, python: JobPython) -> None:
    search = sys.path
    with passing_over(Unreadable):
        search = python.search
    offered = references.entry_points(named.kind, search)
    if named.name in offered:
        return
    known = [*own_code.BUILT_IN.get(named.kind, ()), *offered]
    path = named.path
    if named.kind == "metrics":
        known += METRIC_GROUPS
        path = (*path, loaded.experiment.evaluation.metrics.index(named.name))
    key = dotted(tuple(step for step in named.path if isinstance(step, str)))
    remedy = suggest(named.name, known, otherwise="see `jobctl list`, or name your own as file.py:function")
    loaded.findings.add(path, f"{key} cannot be {named.name!r}", remedy)


def _check_module(loaded: LoadedExperiment, named: NamedCode, python: JobPython, own_folders: list[str]) -> None:
    module = named.name.partition(":")[0]
    with passing_over(Unreadable):
        source = python.find(module, own_folders)
        if source is None and not python.has(module.partition(".")[0]):
            cause = f"there is no module {module} in the project, or for {python.executable}"
            loaded.findings.add(named.path, cause, "correct its name, or install it")
        elif source and source.is_file():
            _check_file(loaded, named, source, thoroughly=True)


def _check_file(loaded: LoadedExperiment, named: NamedCode, file: Path, thoroughly: bool) -> None:
    if not file.is_file():
        report_missing(named.path[:2], str(file), loaded.findings, named.path)
        return
    if not thoroughly:
        return
    try:
        defined = _defined_in(ast.parse(file.read_bytes()))
    except SyntaxError as error:
        remedy = "mend it; if the job's Python is newer than this one, pass --no-check"
        problem = Problem(f"{label(file)}:{error.lineno}", f"this is not Python: {error.msg}", remedy)
        loaded.findings.problems.append(problem)
        return
    name = references.short_name(named.name).partition(".")[0]
    if not defined & {name, "*", "__getattr__"}:
        loaded.findings.add(named.path, f"{label(file)} does not define {name}", suggest(name, defined))


def _defined_in(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            names |= _defined_in(node)
    return names


def _check_reward_arguments(loaded: LoadedExperiment, number: int, reward: dict[str, object]) -> None:
    name = str(reward["name"])
    path = ("rewards", number)
    given = reward.keys() - {"name", "weight"}
    signature = inspect.signature(references.load(name, "rewards", REWARDS))
    parameters = {key: value for key, value in signature.parameters.items() if key not in (*_GIVEN_TO_REWARDS, "_")}
    for key in sorted(given - parameters.keys()):
        loaded.findings.add((*path, key), f"the reward {name} takes no {key}", suggest(key, [*parameters, "weight"]))
    for key, parameter in parameters.items():
        is_missing = parameter.default is parameter.empty and key not in given
        if is_missing and not loaded.findings.has_problem(*path):
            loaded.findings.add(path, f"the reward {name} needs {key}", f"write {{name: {name}, {key}: …}}")
