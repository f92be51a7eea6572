"""Preparing the runs of a sweep. Of one that was submitted before, only those that are missing or have failed."""

import hashlib
import math
import os
import re
from contextlib import ExitStack
from typing import NamedTuple

from jobctl.core.errors import InputError, Problem
from jobctl.core.store import homes, turns
from jobctl.core.store.files import Json
from jobctl.core.store.groups import GroupDir
from jobctl.login.checks import storage
from jobctl.login.config import compose, sweeps
from jobctl.login.config.document import Node
from jobctl.login.config.load import LoadedExperiment, Loader
from jobctl.login.config.schema import Halving, Sweep
from jobctl.login.config.sweeps import Point
from jobctl.login.config.written import WrittenExperiment
from jobctl.login.jobspec.evaluation import benchmarks_of
from jobctl.login.submit import repeats, resubmission
from jobctl.login.submit.prepare import PreparedRun, prepare
from jobctl.login.submit.shared import SharedWork

_LONGEST_NAME = 60


class Candidate(NamedTuple):
    prepared: PreparedRun
    settings: Json
    key: str  # the same for the same settings and data


class PreparedSweep(NamedTuple):
    name: str
    rules: Sweep
    new: list[Candidate]
    group: GroupDir | None  # of an earlier submission
    notes: list[str]
    secrets: dict[str, str]


def prepare_sweep(
    written: WrittenExperiment,
    cluster: str | None,
    *,
    check: bool,
    force: bool,
    anew: bool,
    turn: ExitStack | None = None,
) -> PreparedSweep:
    """A submission gives `turn`, and ends it when it has queued the runs."""
    section = written.root.entries["sweep"]
    rules, expanded = sweeps.expand(written)
    points = list(expanded)
    for point in points:
        _apply_rules(point.written.root, rules, section, len(points))
    candidates = _prepare_points(points, written, Loader(cluster), check=check, force=force)
    runs = {key: candidate.prepared for key, candidate in candidates.items()}
    _require_distinct_outputs(list(runs.values()), section)
    first = next(iter(runs.values()))
    notes = []
    if len(points) > len(runs):
        notes.append(f"{len(points) - len(runs)} of its runs would repeat others, and are left out")
    if rules.halving:
        rules = rules.updated(halving=_with_first_rung(rules.halving, first, section))
    if turn is not None:  # from the look at earlier submissions until this one is queued
        homes.make(first.home)
        turn.enter_context(turns.at_group(first.home, str(first.loaded.file)))
    group = None if anew else resubmission.earlier_sweep(first, written.group_name, set(runs))
    kept = resubmission.keys_it_has(group, runs, notes, may_mix=force) if group else set()
    new = [candidate for key, candidate in candidates.items() if key not in kept]
    if check and not rules.halving:
        _check_room([candidate.prepared for candidate in new], first)
    if not first.spec.may_submit:
        notes.append("jobs cannot submit jobs here, so what is left over, evaluations too, needs `jobctl wait`")
    return PreparedSweep(written.group_name, rules, new, group, notes, written.secrets.needed)


def _prepare_points(
    points: list[Point], written: WrittenExperiment, loader: Loader, *, check: bool, force: bool
) -> dict[str, Candidate]:
    """By their keys. Of two that come to the same, the first counts."""
    title = written.root.entries["name"].value
    shared = SharedWork()
    candidates: dict[str, Candidate] = {}
    for point in points:
        loaded = loader.load(point.written)
        if loaded.experiment.name == title:
            loaded = loaded.with_experiment(name=_name_of(str(title), _without_secrets(point, loaded, points)))
        prepared = prepare(loaded, check=check, force=force, shared=shared)
        key = repeats.digest(prepared, point.settings)
        candidates.setdefault(key, Candidate(prepared, point.settings, key))
    return candidates


def _refusal(node: Node, cause: str, remedy: str) -> InputError:
    return InputError(Problem(node.origin.where, cause, remedy))


def _apply_rules(root: Node, rules: Sweep, section: Node, size: int) -> None:
    """What the sweep's own keys mean for each of its runs."""
    if rules.gpu_hours:
        own_budget = root.find("budget", "gpu_hours")
        if own_budget:
            raise _refusal(own_budget, "sweep.gpu_hours gives each run its budget", "remove one of the two")
        share = Node(repr(rules.gpu_hours / size), section.entries["gpu_hours"].origin)
        compose.assign(root, ["budget", "gpu_hours"], share)
    metric = section.find("halving", "metric")
    if rules.halving and metric:
        best = root.find("evaluation", "best")
        if best and best.value != metric.value:
            raise _refusal(metric, "halving goes by evaluation.best, which differs", "remove one of the two")
        compose.assign(root, ["evaluation", "best"], metric.copy())


def _require_distinct_outputs(runs: list[PreparedRun], section: Node) -> None:
    outputs = [run.loaded.experiment.output for run in runs if run.loaded.experiment.output]
    if len(set(outputs)) < len(outputs):
        remedy = "remove output, or put a swept key in its name, as in answers-${generation.seed}.jsonl"
        raise _refusal(section, "several runs would write the same output", remedy)


def _check_room(runs: list[PreparedRun], first: PreparedRun) -> None:
    estimates = [run.estimate for run in runs if run.estimate and run.estimate.disk_gib]
    if estimates:
        needed_gib = sum(estimate.disk_gib or 0 for estimate in estimates)
        storage.check_room(first.loaded, first.home, needed_gib, estimates[0].checkpoint_gib)
        first.loaded.findings.raise_if_any()


def _with_first_rung(halving: Halving, first: PreparedRun, section: Node) -> Halving:
    node = section.entries["halving"]
    if not _has_score_for_halving(first):
        raise _refusal(node, "halving needs a metric on evaluation data", "add data.eval or data.holdout")
    if halving.min_steps:
        return halving
    steps = first.spec.training.get("max_steps", 0)
    if steps <= 0:
        steps = first.estimate and first.estimate.steps
    if not steps:
        raise _refusal(node, "the length of these runs is not known here", "set halving.min_steps to the first rung")
    return halving.updated(min_steps=max(1, math.ceil(steps / halving.factor**2)))


def _has_score_for_halving(run: PreparedRun) -> bool:
    """A built-in task is scored inside its training job at each rung, where no benchmark can run."""
    rule = run.spec.evaluating
    if rule is None:
        return False
    if run.spec.program:
        return True
    return bool(rule.metrics) and rule.best.partition("/")[0] not in benchmarks_of(rule)


def _without_secrets(point: Point, loaded: LoadedExperiment, points: list[Point]) -> Json:
    """A secret is named by its place among its key's values."""
    settings = dict(point.settings)
    for key, value in point.settings.items():
        node = loaded.findings.root.find(*key.split("."))
        if node and "${" not in str(value) and loaded.secrets.used_in(node):
            values = list(dict.fromkeys(str(other.settings[key]) for other in points if key in other.settings))
            settings[key] = f"secret{values.index(str(value)) + 1}"
    return settings


def _name_of(title: str, settings: Json) -> str:
    """The same for the same settings, however the sweep grows."""
    values = "-".join(re.sub(r"[^\w.+-]+", "", os.path.basename(str(value))) for value in settings.values())
    if len(values) > _LONGEST_NAME:
        values = f"{values[: _LONGEST_NAME - 7]}-{hashlib.sha256(values.encode()).hexdigest()[:6]}"
    return f"{title}-{values or 'base'}"
