"""The resources against the live cluster. Its layout is cached, and asked for again before anything is refused."""

import dataclasses
import os
import time
import zlib
from pathlib import Path

from jobctl.core.backends import layout as layouts
from jobctl.core.backends.layout import Layout
from jobctl.core.backends.submitting import Refused
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.core.store.run import current_user
from jobctl.core.store.spec import JobSpec, Options, Shape
from jobctl.core.units import iso_time
from jobctl.login.checks import misfits
from jobctl.login.checks.misfits import Misfit
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import dotted
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Resources

_FRESH_S = 86400
_LAYOUTS_VERSION = 2
_MOST_FORECASTS = 8
_FROM_THE_SHELL = {"partition": "SBATCH_PARTITION", "account": "SBATCH_ACCOUNT", "qos": "SBATCH_QOS"}
_EVALUATION: KeyPath = ("evaluation", "resources")


class Cluster:
    def __init__(self, cache_dir: Path | None, named: str | None = None) -> None:
        """One home may serve several clusters, and several users."""
        which = repr([os.environ.get("SLURM_CONF"), os.uname().nodename, current_user(), named, _LAYOUTS_VERSION])
        self._cache = cache_dir and cache_dir / f"cluster-{zlib.crc32(which.encode()):08x}.json"
        self._layout: Layout | None = None
        self._is_live = False
        self._forecasts: dict[str, tuple[str | None, float | None] | SchedulerError] = {}
        self._outage: SchedulerError | None = None

    def layout(self, *, live: bool = False) -> Layout:
        if self._layout is None and self._cache:
            known = files.read_json(self._cache)
            with passing_over(TypeError, KeyError):  # none, or another release's
                self._layout = layouts.from_data(known) if time.time() - known["at"] < _FRESH_S else None
        if self._layout is None or (live and not self._is_live):
            if self._outage:
                raise self._outage
            try:
                self._layout, self._is_live = layouts.fetch(current_user()), True
            except SchedulerError as error:
                self._outage = error
                raise
            self.keep()
        return self._layout

    def forecast(self, options: Options) -> tuple[str | None, float | None]:
        """SLURM is asked once about each request."""
        key = repr(options)
        if key not in self._forecasts:
            try:
                self._forecasts[key] = layouts.forecast(options)
            except SchedulerError as error:
                self._forecasts[key] = error
        answer = self._forecasts[key]
        if isinstance(answer, SchedulerError):
            raise answer
        return answer

    def keep(self) -> None:
        with passing_over(OSError):
            if self._cache and self._layout:
                files.write_json(self._cache, dataclasses.asdict(self._layout) | {"at": time.time()})

    def nodes_are_elsewhere(self) -> bool:
        with passing_over(SchedulerError):
            return not all(nodes.is_this_machine for each in self.layout().partitions for nodes in each.nodes)
        return False


def check(loaded: LoadedExperiment, spec: JobSpec, cluster: Cluster) -> None:
    experiment = loaded.experiment
    jobs: list[tuple[KeyPath, Resources, Shape]] = []
    if spec.backend != "allocation":
        jobs.append((("resources",), experiment.resources, spec.train))
    if spec.eval and spec.evaluating and spec.evaluating.in_own_job:
        jobs.append((_EVALUATION, experiment.evaluation.resources, spec.eval))
    try:
        for path, asked, shape in jobs:
            # An evaluation inherits training's mistakes.
            if not (loaded.findings.spoils("resources") or loaded.findings.spoils(*path)):
                _check_job(loaded, path, _as_sent(loaded, asked, shape), shape, cluster)
    except SchedulerError as error:
        loaded.findings.notes.append(f"resources were not checked against the cluster: {_last_words(error)}")


def starts(loaded: LoadedExperiment, spec: JobSpec, cluster: Cluster) -> list[Json]:
    """SLURM's forecast in each partition that fits, the chosen ones first."""
    try:
        layout = cluster.layout()
    except SchedulerError:
        return []
    asked = _as_sent(loaded, loaded.experiment.resources, spec.train)
    chosen, counts_gpus = misfits.chosen(asked, layout), loaded.profile.gpu_request != "none"
    others = [each for each in layout.partitions if each not in chosen]
    fitting = [
        each for each in chosen + others if not misfits.in_partition(asked, each, layout, counts_gpus=counts_gpus)
    ]
    found = []
    for partition in fitting[:_MOST_FORECASTS]:
        try:
            _, moment = cluster.forecast(spec.train.sbatch | {"partition": partition.name})
        except SchedulerError as error:
            if partition in chosen and asked.partition:
                loaded.findings.notes.append(f"SLURM would refuse it in {partition.name}: {_last_words(error)}")
            continue
        start = {"partition": partition.name, "expected_start": iso_time(moment)}
        found.append(start | {"chosen": partition in chosen, "preemptable": partition.preemptable})
    return found


def _check_job(loaded: LoadedExperiment, path: KeyPath, asked: Resources, shape: Shape, cluster: Cluster) -> None:
    counts_gpus = loaded.profile.gpu_request != "none"
    if not any(_misfits(asked, cluster.layout(), counts_gpus)):
        return
    layout = cluster.layout(live=True)
    fatal, partial = _misfits(asked, layout, counts_gpus)
    if fatal and (partition := _accepted_in(shape.sbatch, cluster)) is not None:
        # The site's plugins may choose another partition, or mend the request.
        asked = (
            dataclasses.replace(asked, partition=partition or asked.partition)
            if "," not in (asked.partition or "")
            else asked
        )
        fatal = [each for each in _misfits(asked, layout, counts_gpus)[0] if each.pends]
    for misfit in fatal:
        _blame(loaded, path, misfit)
    for misfit in [] if fatal else partial:
        loaded.findings.notes.append(f"{dotted((*path, misfit.key))} {misfit.cause}, so it will not start there")


def _misfits(asked: Resources, layout: Layout, counts_gpus: bool) -> tuple[list[Misfit], list[Misfit]]:
    """Those that keep the job from starting, and those that only rule out some of its partitions."""
    if unknown := list(misfits.of_names(asked, layout)):
        return unknown, []
    each = [misfits.in_partition(asked, one, layout, counts_gpus=counts_gpus) for one in misfits.chosen(asked, layout)]
    return (each[0], []) if each and all(each) else ([], [found[0] for found in each if found])


def _accepted_in(options: Options, cluster: Cluster) -> str | None:
    """None if SLURM refuses the job for good."""
    try:
        return cluster.forecast(options)[0] or ""
    except SchedulerError as error:
        if (refusal := Refused(str(error))).temporary and not refusal.is_about_count:
            raise
        return None


def _blame(loaded: LoadedExperiment, path: KeyPath, misfit: Misfit) -> None:
    """At the line that gave the value, which may be the profile's."""
    own, profile, key = loaded.findings, loaded.profile_findings, misfit.key
    of_type = ("gpu_types", loaded.experiment.resources.gpu_type or "", "resources", key)
    places = [(own, (*path, key)), *([(own, (*path, "gpus"))] if key in ("nodes", "gpus_per_node") else [])]
    if path == _EVALUATION:
        places += [(profile, ("evaluation_resources", key)), (own, ("resources", key))]
    places += [(profile, of_type), (profile, ("resources", key))]
    findings, where = next(((each, at) for each, at in places if each.root.find(*at)), places[0])
    findings.add(where, f"{dotted((*path, key))} {misfit.cause}", misfit.remedy)
    own.spoiled.append((*path, key))


def _as_sent(loaded: LoadedExperiment, asked: Resources, shape: Shape) -> Resources:
    given: Json = {key: getattr(asked, key) or os.environ.get(name) for key, name in _FROM_THE_SHELL.items()}
    gpu_type = asked.gpu_type if loaded.profile.gpu_type_in_request else None
    return dataclasses.replace(asked, gpu_type=gpu_type, nodes=int(shape.sbatch["nodes"]), **given)


def _last_words(error: SchedulerError) -> str:
    return str(error).splitlines()[-1].removeprefix("sbatch: error: ")
