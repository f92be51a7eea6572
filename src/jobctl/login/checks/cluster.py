"""The resources against the live cluster. Its layout is cached, and asked for again before anything is refused."""

import dataclasses
import os
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends import layout as layouts
from jobctl.core.backends.backend import backend_of
from jobctl.core.backends.layout import Layout, Partition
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
from jobctl.login.jobspec.resources import EVALUATION, PREPARATION, TRAINING, for_preparation

_FRESH_S = 86400
_LAYOUTS_VERSION = 2
_MOST_FORECASTS = 8
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
_OPTIONS_OF_A_BATCH_SCRIPT = {"nodes": ("nodes",), "gpus_per_node": _GPU_OPTIONS, "gpu_type": _GPU_OPTIONS}
_FROM_THE_SHELL = {"partition": "SBATCH_PARTITION", "account": "SBATCH_ACCOUNT", "qos": "SBATCH_QOS"}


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
        if self._layout is None:
            self._layout = self._cached_layout()
        if self._layout is None or (live and not self._is_live):
            self._layout = self._fetch_layout()
        return self._layout

    def _cached_layout(self) -> Layout | None:
        if self._cache is None:
            return None
        stored = files.read_json(self._cache)
        with passing_over(TypeError, KeyError):  # none, or another release's
            if time.time() - stored["at"] < _FRESH_S:
                return layouts.from_data(stored)
        return None

    def _fetch_layout(self) -> Layout:
        if self._outage:
            raise self._outage
        try:
            layout = layouts.fetch(current_user())
        except SchedulerError as error:
            self._outage = error
            raise
        self._is_live = True
        if self._cache:
            with passing_over(OSError):
                files.write_json(self._cache, dataclasses.asdict(layout) | {"at": time.time()})
        return layout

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

    def nodes_are_elsewhere(self) -> bool:
        with passing_over(SchedulerError):
            for partition in self.layout().partitions:
                if not all(nodes.is_this_machine for nodes in partition.nodes):
                    return True
        return False


def check(loaded: LoadedExperiment, spec: JobSpec, cluster: Cluster) -> None:
    experiment = loaded.experiment
    findings = loaded.findings
    jobs: list[tuple[KeyPath, Resources, Shape]] = []
    if backend_of(spec).is_own_job:
        jobs.append((TRAINING, experiment.resources, spec.train))
    if spec.eval and spec.evaluating and spec.evaluating.in_own_job:
        jobs.append((EVALUATION, experiment.evaluation.resources, spec.eval))
    if spec.prepare:
        jobs.append((PREPARATION, for_preparation(loaded), spec.prepare))
    try:
        for path, asked, shape in jobs:
            # An evaluation inherits training's mistakes.
            if not (findings.has_problem(*TRAINING) or findings.has_problem(*path)):
                _check_job(loaded, path, _as_sent(loaded, asked, shape), shape, cluster)
    except SchedulerError as error:
        findings.notes.append(f"resources were not checked against the cluster: {_last_words(error)}")


def starts(loaded: LoadedExperiment, spec: JobSpec, cluster: Cluster) -> list[Json]:
    """SLURM's forecast in each partition that fits, the chosen ones first."""
    try:
        layout = cluster.layout()
    except SchedulerError:
        return []
    asked = _as_sent(loaded, loaded.experiment.resources, spec.train)
    chosen = misfits.chosen(asked, layout)
    others = [partition for partition in layout.partitions if partition not in chosen]
    fitting = [partition for partition in chosen + others if not _misfits_in(partition, asked, layout, loaded)]
    forecasts = []
    for partition in fitting[:_MOST_FORECASTS]:
        try:
            _, start_at = cluster.forecast(spec.train.sbatch | {"partition": partition.name})
        except SchedulerError as error:
            if partition in chosen and asked.partition:
                loaded.findings.notes.append(f"SLURM would refuse it in {partition.name}: {_last_words(error)}")
            continue
        forecast = {"partition": partition.name, "expected_start": iso_time(start_at)}
        forecasts.append(forecast | {"chosen": partition in chosen, "preemptable": partition.preemptable})
    return forecasts


class _Verdict(NamedTuple):
    fatal: list[Misfit]  # they keep the job from starting
    partial: list[Misfit]  # they only rule out some of its partitions


def _check_job(loaded: LoadedExperiment, path: KeyPath, asked: Resources, shape: Shape, cluster: Cluster) -> None:
    if not any(_judge(asked, cluster.layout(), loaded)):
        return
    layout = cluster.layout(live=True)
    verdict = _judge(asked, layout, loaded)
    fatal = verdict.fatal
    accepted_in = _accepted_in(shape.sbatch, cluster) if fatal else None
    if accepted_in is not None:  # the site's plugins may choose another partition, or mend the request
        if accepted_in and "," not in (asked.partition or ""):
            asked = asked.updated(partition=accepted_in)
        fatal = [misfit for misfit in _judge(asked, layout, loaded).fatal if misfit.pends]
    for misfit in fatal:
        _blame(loaded, path, misfit)
    for misfit in verdict.partial:
        loaded.findings.notes.append(f"{dotted((*path, misfit.key))} {misfit.cause}, so it will not start there")


def _judge(asked: Resources, layout: Layout, loaded: LoadedExperiment) -> _Verdict:
    unknown = list(misfits.unknown_names(asked, layout))
    if unknown:
        return _Verdict(unknown, [])
    by_partition = [_misfits_in(partition, asked, layout, loaded) for partition in misfits.chosen(asked, layout)]
    if by_partition and all(by_partition):
        return _Verdict(by_partition[0], [])
    return _Verdict([], [its_misfits[0] for its_misfits in by_partition if its_misfits])


def _misfits_in(partition: Partition, asked: Resources, layout: Layout, loaded: LoadedExperiment) -> list[Misfit]:
    return misfits.in_partition(asked, partition, layout, counts_gpus=loaded.profile.gpu_request != "none")


def _accepted_in(options: Options, cluster: Cluster) -> str | None:
    """The partition that SLURM would take the job into, which is empty if it names none. None if it refuses."""
    try:
        partition, _ = cluster.forecast(options)
    except SchedulerError as error:
        refusal = Refused(str(error))
        if refusal.temporary and not refusal.is_about_count:
            raise
        return None
    return partition or ""


def _blame(loaded: LoadedExperiment, path: KeyPath, misfit: Misfit) -> None:
    """At the line that gave the value, which may be the profile's."""
    experiment = loaded.findings
    profile = loaded.profile_findings
    key = misfit.key
    places = [(experiment, (*path, key))]
    if key in ("nodes", "gpus_per_node"):
        places.append((experiment, (*path, "gpus")))
    places += [(experiment, (*path, "sbatch", option)) for option in _OPTIONS_OF_A_BATCH_SCRIPT.get(key, ())]
    if path == EVALUATION:
        places += [(profile, ("evaluation_resources", key)), (experiment, ("resources", key))]
    places += [(profile, ("gpu_types", loaded.gpu_type or "", "resources", key)), (profile, ("resources", key))]
    if path == PREPARATION:
        places = [(profile, (*path, key)), (profile, path)]
    written = [(findings, where) for findings, where in places if findings.root.find(*where)]
    findings, where = (written or places)[0]
    findings.add(where, f"{dotted((*path, key))} {misfit.cause}", misfit.remedy)
    experiment.faulty_paths.append((*path, key))


def _as_sent(loaded: LoadedExperiment, asked: Resources, shape: Shape) -> Resources:
    """The request as SLURM will see it, with what sbatch takes from the shell."""
    from_shell = {key: getattr(asked, key) or os.environ.get(name) for key, name in _FROM_THE_SHELL.items()}
    sent = asked.updated(nodes=shape.nodes + shape.service_nodes, **from_shell)
    if loaded.profile.gpu_type_in_request:
        return sent
    return sent.updated(gpu_type=None)


def _last_words(error: SchedulerError) -> str:
    return str(error).splitlines()[-1].removeprefix("sbatch: error: ")
