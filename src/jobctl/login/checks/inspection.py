"""All the checks of one experiment, in the order in which they can be made."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends.backend import backend_of
from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.hub import Hub
from jobctl.core.store import placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Code, JobSpec
from jobctl.core.store.trained_with import TrainedWith
from jobctl.login.checks import (
    arguments,
    cluster,
    data,
    functions,
    hub_data,
    model,
    packages,
    programs,
    storage,
    transformers_names,
)
from jobctl.login.checks.job_python import JobPython
from jobctl.login.checks.likeness import Likeness
from jobctl.login.checks.model import KnownModel
from jobctl.login.checks.tracing import CachedTracer
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import Profile
from jobctl.login.estimate import NoEstimate, stages
from jobctl.login.estimate import run as estimating
from jobctl.login.estimate.run import Estimate
from jobctl.login.jobspec import site

_KIND_OF_TASK = {"classification": "SEQ_CLS", "seq2seq": "SEQ_2_SEQ_LM"}


class _CheckedInputs(NamedTuple):
    model: KnownModel
    preview: data.Preview


class SharedChecks:
    """What the checks of one submission have opened and found, for the next run of its sweep."""

    def __init__(self) -> None:
        self.cluster = functools.cache(cluster.Cluster)
        self.tracer = functools.cache(CachedTracer)
        self.checked_code: set[str] = set()
        self.inputs: dict[str, _CheckedInputs] = {}
        self.estimates: dict[str, Estimate | NoEstimate] = {}
        self.stages: list[stages.EarlierStage] = []  # of a pipeline, so far
        self._pythons: dict[str, JobPython] = {}
        self._hubs: dict[str, Hub] = {}

    def python(self, profile: Profile, gpu_type: str | None, home: Path) -> JobPython:
        key = repr([id(profile), gpu_type, home])  # the JobPython keeps the profile, and so its id
        if key not in self._pythons:
            self._pythons[key] = JobPython.from_profile(profile, gpu_type, home)
        return self._pythons[key]

    def hub(self, variables: dict[str, str], cache_dir: Path | None) -> Hub:
        key = repr([variables, cache_dir])
        if key not in self._hubs:
            self._hubs[key] = Hub(os.environ | variables, cache_dir)
        return self._hubs[key]


class Inspection:
    def __init__(
        self, loaded: LoadedExperiment, home: Path, shared: SharedChecks, *, thoroughly: bool, is_new: bool
    ) -> None:
        """Without `thoroughly`, it checks only what a job could not do without."""
        self._loaded = loaded
        self._home = home
        self._shared = shared
        self._thoroughly = thoroughly
        self._is_new = is_new
        self._likeness = Likeness(loaded)
        self.python = shared.python(loaded.profile, loaded.gpu_type, home)
        self.hub = shared.hub(_hub_variables(loaded), self.python.cache_dir)
        self.cluster = shared.cluster(self.python.cache_dir, site.cluster_named(loaded.profile))
        self.tracer = shared.tracer(self.python, home, may_run=thoroughly)
        self.model = KnownModel()
        self.preview = data.Preview()
        self.no_estimate: str | None = None  # why there is none

    def check_inputs(self, code: Code, folder: Path | None, inherited: KnownModel | None, *, live: bool) -> None:
        """`folder` is a checkpoint in place of model.name. `inherited` is what an earlier stage will leave."""
        loaded = self._loaded
        if self._likeness.of_code not in self._shared.checked_code:
            functions.check(loaded, self.python, code, thoroughly=self._thoroughly, live=live)
            self._shared.checked_code.add(self._likeness.of_code)
        if not self._thoroughly:
            self.model = inherited or KnownModel(model.config_at_hand(loaded, self.hub))
            return
        packages.check(loaded, self.python)
        packages.check_environment(loaded)
        if not loaded.experiment.task or loaded.is_script:
            return
        if loaded.experiment.task == GENERATE_TASK:
            transformers_names.check_generation(loaded, self.python)
        else:
            arguments.check(loaded, self.python)
        key = repr([self._likeness.apart_from_tuning, folder, inherited])
        if key not in self._shared.inputs:
            known = self._check_model(folder, inherited)
            self._shared.inputs[key] = _CheckedInputs(known, self._check_data(known))
        self.model, self.preview = self._shared.inputs[key]

    @property
    def model_config(self) -> Json | None:
        """The model's config.json, also where an earlier stage has yet to write it."""
        return self.model.config or stages.model_config(self._loaded, self._shared.stages)

    @property
    def trained_model(self) -> KnownModel:
        """What a later stage can know of the model that this run will leave."""
        experiment = self._loaded.experiment
        trained = TrainedWith(self.preview.layout, experiment.data.system_prompt, experiment.training.get("max_length"))
        kind = _KIND_OF_TASK.get(experiment.task or "", "CAUSAL_LM")
        return dataclasses.replace(self.model, kind=kind, trained=trained)

    def check_job(self, completed: LoadedExperiment, spec: JobSpec, *, live: bool) -> Estimate | None:
        """Returns the estimate, if there is one."""
        backend = backend_of(spec)
        if self._thoroughly and spec.program:
            programs.check(completed, spec, self.cluster, is_live=live)
        if self._thoroughly and backend.uses_slurm:
            cluster.check(completed, spec, self.cluster)
            if spec.batch and not completed.findings.problems:
                programs.check_request(completed, spec, self.cluster)
            if backend.is_own_job and self.cluster.nodes_are_elsewhere():
                storage.check_visible(completed, spec, self._home)
        if completed.findings.problems or not spec.trains:
            return None
        estimate = self._estimate(completed, spec)
        if isinstance(estimate, NoEstimate):
            self.no_estimate = str(estimate)
            return None
        if self._thoroughly:
            self._check_against(estimate, completed, spec)
        return estimate

    def _check_model(self, folder: Path | None, inherited: KnownModel | None) -> KnownModel:
        if self._is_new or folder:
            return model.check(self._loaded, self.hub, self.python, folder, inherited)
        return KnownModel(model.config_at_hand(self._loaded, self.hub))  # it was checked when the run began

    def _check_data(self, known: KnownModel) -> data.Preview:
        loaded = self._loaded
        if not isinstance(loaded.experiment.training.get("dataset_text_field"), str | None):
            cause = "training.dataset_text_field names one column"
            loaded.findings.add(("training", "dataset_text_field"), cause, "join several with data.preprocess")
            return data.Preview()
        preview = data.check(loaded, known, self.python)
        if self._is_new:
            hub_data.check(loaded, self.hub)
            if loaded.profile.offline and loaded.backend.uses_slurm:
                hub_data.check_offline(loaded, self.hub)
        return preview

    def _estimate(self, completed: LoadedExperiment, spec: JobSpec) -> Estimate | NoEstimate:
        estimates = self._shared.estimates
        key = self._likeness.apart_from_tuning
        if key not in estimates:
            lookups = estimating.Lookups(self._home, self.hub, self.tracer, self._shared.stages)
            try:
                estimates[key] = estimating.estimate_run(completed, spec, self.model_config, lookups)
            except NoEstimate as reason:
                estimates[key] = reason
        return estimates[key]

    def _check_against(self, estimate: Estimate, completed: LoadedExperiment, spec: JobSpec) -> None:
        if self._is_new and estimate.disk_gib:
            storage.check_room(completed, self._home, estimate.disk_gib, estimate.checkpoint_gib)
        if spec.device != "cuda":
            return
        notes = completed.findings.notes
        if estimate.fits is False:
            notes.append("by the estimate this run does not fit in memory; `jobctl plan` says what does")
        notes.extend(estimate.warnings)


def hub_of(loaded: LoadedExperiment, cache_dir: Path | None) -> Hub:
    return Hub(os.environ | _hub_variables(loaded), cache_dir)


def variables_known_here(loaded: LoadedExperiment) -> dict[str, str]:
    """The job's `env`, less what only the job can fill in."""
    env = loaded.profile.env | loaded.experiment.env
    return {name: value for name, value in env.items() if not placeholders.marked_names(value)}


def _hub_variables(loaded: LoadedExperiment) -> dict[str, str]:
    """As the job will have them, but for being offline: that is said of the nodes."""
    variables = variables_known_here(loaded)
    variables.pop("HF_HUB_OFFLINE", None)
    token = _hub_token(loaded)
    if token:
        variables["HF_TOKEN"] = token
    return variables


def _hub_token(loaded: LoadedExperiment) -> str | None:
    env = loaded.profile.env | loaded.experiment.env
    written = loaded.experiment.training.get("hub_token") or env.get("HF_TOKEN")
    secrets = {f"env:{name}": value for name, value in loaded.secrets.needed.items()}
    token: str | None = placeholders.from_stored(placeholders.to_stored(written), secrets)
    return token or loaded.secrets.needed.get("HUB_TOKEN")
