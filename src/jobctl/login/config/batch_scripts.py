"""A batch script's request, as the `resources` and the `sweep` of an experiment."""

import os
import re
from pathlib import Path

from jobctl.core.catalog import BATCH_LAUNCHER
from jobctl.core.errors import Problem
from jobctl.core.units import parse_duration_s
from jobctl.login.config import compose, sbatch_lines
from jobctl.login.config.document import Node
from jobctl.login.config.sbatch_lines import Directive

TASK_VARIABLE = "SLURM_ARRAY_TASK_ID"
_MOST_TASKS = 10_000
_KEYS = {
    "partition": "partition", "account": "account", "qos": "qos", "constraint": "constraint", "exclude": "exclude",
    "time": "time", "time-min": "time_min", "mem": "memory",
}  # fmt: skip
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}  # others are named like the option
_ONLY_FOR_SBATCHS_OUTPUT = ("parsable", "quiet", "verbose")
_REFUSED = {
    "wrap": ("a script has commands of its own", "remove the line"),
    "wait": ("jobctl returns once the job is queued", "remove the line, and use `jobctl submit --wait`"),
    "test-only": ("it would submit nothing", "remove the line, and use `jobctl plan`"),
    "input": ("a restarted script could not read it again", "remove the line, and redirect the command with <"),
    "clusters": ("the profile names the cluster", "remove the line, and set clusters in the profile"),
    "container": ("jobctl's supervisor must run outside the container", "move it to the script's srun"),
    "container-image": ("jobctl's supervisor must run outside the container", "move it to the script's srun"),
    "uid": ("a run belongs to the user who submits it", "remove the line"),
}


def add_request(root: Node, problems: list[Problem]) -> None:
    """Puts the script's options beneath the experiment's own keys. A stored experiment has them already."""
    launcher = root.given("launcher")
    script = root.given("script")
    if not (launcher and launcher.text == BATCH_LAUNCHER and script and script.text):
        return
    path = compose.absolute(script.text, script.origin.folder)
    if _is_stored(root) or not path.is_file():  # a missing script is reported with the other inputs
        return
    request = Node({}, root.origin)
    compose.assign(request, ["resources", "sbatch", "job-name"], compose.literal(path.name, root.origin))
    for directive in sbatch_lines.read(path, problems):
        _add(request, _as_the_shell_has_it(directive), problems)
    root.value = compose.merge(request, root).value


def _is_stored(root: Node) -> bool:
    return all(root.given(*path) for path in (("task",), ("resources", "sbatch", "job-name")))


def _as_the_shell_has_it(directive: Directive) -> Directive:
    """A variable such as SBATCH_PARTITION beats the script's line."""
    variable = "SBATCH_" + _VARIABLES.get(directive.name, directive.name.upper().replace("-", "_"))
    if directive.value is None or variable not in os.environ:
        return directive
    return directive._replace(value=os.environ[variable], origin=directive.origin._replace(where=variable))


def _add(request: Node, directive: Directive, problems: list[Problem]) -> None:
    name, value, origin = directive
    if name in _REFUSED:
        reason, remedy = _REFUSED[name]
        problems.append(Problem(origin.where, f"jobctl cannot honour --{name}: {reason}", remedy))
    elif name == "dependency" and "singleton" in str(value):
        cause = "jobctl cannot honour --dependency=singleton, since each of its jobs has a name of its own"
        problems.append(Problem(origin.where, cause, "remove it; a run goes on across time limits by itself"))
    elif name == "array":
        _add_array(request, directive, problems)
    elif value and name in _KEYS and not _is_unlimited(name, value):
        compose.assign(request, ["resources", _KEYS[name]], compose.literal(value, origin))
    elif name not in _ONLY_FOR_SBATCHS_OUTPUT:
        node = Node("true", origin) if value is None else compose.literal(value, origin)
        options = request.entries["resources"].entries["sbatch"].entries
        options.pop(_opposite_of(name), None)
        options[name] = node


def _opposite_of(name: str) -> str:
    return {"requeue": "no-requeue", "no-requeue": "requeue"}.get(name, "")


def _is_unlimited(name: str, value: str) -> bool:
    if name != "time":
        return False
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", value):
        return parse_duration_s(value) == 0
    return value.lower() in ("infinite", "unlimited", "-1")


def _add_array(request: Node, directive: Directive, problems: list[Problem]) -> None:
    """Each task becomes a run of a sweep, with the variables that SLURM would have given it."""
    origin = directive.origin
    spans, _, most_at_once = str(directive.value).partition("%")
    tasks = _tasks_in(spans)
    if not tasks or (most_at_once and not most_at_once.isdecimal()):
        cause = f"--array={directive.value} is not a list of at most {_MOST_TASKS:,} tasks"
        problems.append(Problem(origin.where, cause, "write it like 0-15, 1,3,7 or 0-15%4"))
        return
    values = Node([Node(str(task), origin) for task in tasks], origin)
    sweep = {"grid": Node({f"env.{TASK_VARIABLE}": values}, origin)}
    if int(most_at_once or 0):
        sweep["max_parallel"] = Node(most_at_once, origin)
    request.entries["sweep"] = Node(sweep, origin)
    step = re.fullmatch(r"\d+-\d+:(\d+)", spans)
    facts = {"COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1], "STEP": step[1] if step else 1}
    for name, value in facts.items():
        compose.assign(request, ["env", f"SLURM_ARRAY_TASK_{name}"], Node(str(value), origin))


def _tasks_in(spans: str) -> list[int]:
    """Empty unless it is well formed, and within the limit."""
    tasks: set[int] = set()
    for span in spans.strip("[]").split(","):
        numbers = re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", span)
        if numbers is None:
            return []
        in_span = range(int(numbers[1]), int(numbers[2] or numbers[1]) + 1, int(numbers[3] or 1))
        if len(in_span) + len(tasks) > _MOST_TASKS:
            return []
        tasks.update(in_span)
    return sorted(tasks)


def name_of(root: Node, path: Path) -> str:
    """The script's --job-name, or else its file's name without the suffix."""
    job_name = root.given("resources", "sbatch", "job-name")
    if job_name and job_name.text and job_name.text != path.name:
        return job_name.text.replace("$${", "${")
    return path.stem
