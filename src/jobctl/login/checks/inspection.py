"""All the checks of one experiment, in the order in which they can be made."""

import dataclasses
import functools
import os
from pathlib import Path

from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.hub import Hub
from jobctl.core.store import placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.spec import Code, JobSpec
from jobctl.core.store.trained_with import TrainedWith
from jobctl.login.checks import arguments, cluster, data, functions, model, packages, storage, transformers_names
from jobctl.login.checks.job_python import JobPython
from jobctl.login.checks.likeness import Likeness
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.profile_schema import Profile
from jobctl.login.jobspec import site

_KIND_OF_TASK = {"classification": "SEQ_CLS", "seq2seq": "SEQ_2_SEQ_LM"}


class Inspector:
    """What the checks of one submission have opened and found, for the next run of its sweep."""

    def __init__(self) -> None:
        self.cluster = functools.cache(cluster.Cluster)
        self.checked_code: set[str] = set()
        self.inputs: dict[str, tuple[model.Known, data.Preview]] = {}
        self.estimates: dict[str, tuple[Json | None, str | None]] = {}
        self._pythons: dict[str, JobPython] = {}
        self._hubs: dict[str, Hub] = {}

    def python(self, profile: Profile, gpu_type: str | None, home: Path) -> JobPython:
        key = repr([profile, gpu_type, home])
        if key not in self._pythons:
            self._pythons[key] = JobPython.of(profile, gpu_type, home)
        return self._pythons[key]

    def hub(self, variables: dict[str, str], cache_dir: Path | None) -> Hub:
        key = repr([variables, cache_dir])
        if key not in self._hubs:
            self._hubs[key] = Hub(os.environ | variables, cache_dir)
        return self._hubs[key]


class Inspection:
    def __init__(
        self, loaded: LoadedExperiment, home: Path, inspector: Inspector, *, thoroughly: bool, is_new: bool
    ) -> None:
        """Without `thoroughly`, only what a job could not do without."""
        self._loaded = loaded
        self._home = home
        self._inspector = inspector
        self._thoroughly = thoroughly
        self._is_new = is_new
        self._likeness = Likeness(loaded)
        gpu_type = loaded.experiment.resources.gpu_type or loaded.profile.resources.gpu_type
        self.python = inspector.python(loaded.profile, gpu_type, home)
        self.hub = inspector.hub(_hub_variables(loaded), self.python.cache_dir)
        self.cluster = inspector.cluster(self.python.cache_dir, site.cluster_named(loaded.profile))
        self.model = model.Known()
        self.preview = data.Preview()
        self.no_estimate: str | None = None  # why there is none

    def of_inputs(self, code: Code, folder: Path | None, inherited: model.Known | None, *, live: bool) -> None:
        """`folder` is a checkpoint in place of model.name. `inherited` is what an earlier stage will leave."""
        loaded = self._loaded
        if self._likeness.of_code not in self._inspector.checked_code:
            functions.check(loaded, self.python, code, thoroughly=self._thoroughly, live=live)
            self._inspector.checked_code.add(self._likeness.of_code)
        if not self._thoroughly:
            self.model = inherited or model.Known(model.config_at_hand(loaded, self.hub))
            return
        packages.check(loaded, self.python)
        self._check_environment()
        if not loaded.experiment.task or loaded.is_script:
            return
        if loaded.experiment.task == GENERATE_TASK:
            transformers_names.check_generation(loaded, self.python)
        else:
            arguments.check(loaded, self.python)
        key = repr([self._likeness.apart_from_tuning, folder, inherited])
        if key not in self._inspector.inputs:
            self.model = self._check_model(folder, inherited)
            self._inspector.inputs[key] = (self.model, self._check_data())
        self.model, self.preview = self._inspector.inputs[key]

    @property
    def trained_model(self) -> model.Known:
        """What a later stage can know of the model that this run will leave."""
        experiment = self._loaded.experiment
        trained = TrainedWith(self.preview.layout, experiment.data.system_prompt, experiment.training.get("max_length"))
        return dataclasses.replace(
            self.model, kind=_KIND_OF_TASK.get(experiment.task or "", "CAUSAL_LM"), trained=trained
        )

    def of_size(self, *, in_own_allocation: bool) -> None:
        if self.model.config and not self._loaded.findings.problems:
            from jobctl.login.estimate import inference

            inference.ask_for_enough_gpus(self._loaded, self.model.config, in_own_allocation=in_own_allocation)

    def of_job(self, spec: JobSpec) -> Json | None:
        """Returns the estimate, if there is one."""
        loaded = self._loaded
        if self._thoroughly and spec.backend != "local":
            cluster.check(loaded, spec, self.cluster)
            if spec.backend != "allocation" and self.cluster.nodes_are_elsewhere():
                storage.check_visible(loaded, spec, self._home)
        if loaded.findings.problems or not spec.trains:
            return None
        key = self._likeness.apart_from_tuning
        if key not in self._inspector.estimates:
            self._inspector.estimates[key] = self._estimate(spec)
        estimate, self.no_estimate = self._inspector.estimates[key]
        if estimate and self._thoroughly:
            if self._is_new and estimate["disk_gib"]:
                storage.check_room(loaded, self._home, estimate["disk_gib"], estimate["checkpoint_gib"])
            if spec.device == "cuda":
                too_large = ["by the estimate this run does not fit in memory; `jobctl plan` says what does"]
                loaded.findings.notes.extend([*(too_large if estimate["fits"] is False else []), *estimate["warnings"]])
        return estimate

    def _check_model(self, folder: Path | None, inherited: model.Known | None) -> model.Known:
        if self._is_new or folder:
            return model.check(self._loaded, self.hub, self.python, folder, inherited)
        return model.Known(model.config_at_hand(self._loaded, self.hub))  # it was checked when the run began

    def _check_data(self) -> data.Preview:
        loaded = self._loaded
        if not isinstance(loaded.experiment.training.get("dataset_text_field"), str | None):
            loaded.findings.add(
                ("training", "dataset_text_field"),
                "training.dataset_text_field names one column",
                "join several with data.preprocess",
            )
            return data.Preview()
        preview = data.check(loaded, self.model, self.python)
        offline = loaded.profile.offline and loaded.experiment.backend != "local"
        if self._is_new and (offline or not all(source.files for source in loaded.inputs.sources())):
            from jobctl.login.checks import hub_data

            hub_data.check(loaded, self.hub)
            if offline:
                hub_data.check_offline(loaded, self.hub)
        return preview

    def _estimate(self, spec: JobSpec) -> tuple[Json | None, str | None]:
        from jobctl.login.estimate import run

        try:
            return run.of(self._loaded, spec, self.model.config, self._home, self.hub).to_json(), None
        except run.NoEstimate as reason:
            return None, str(reason)

    def _check_environment(self) -> None:
        profile, findings = self._loaded.profile, self._loaded.profile_findings
        if (folder := site.virtual_environment(profile)) and not os.path.exists(
            os.path.join(folder, "bin", "activate")
        ):
            remedy = f"run `uv sync` in {profile.uv}" if profile.uv else "name the folder that holds bin/activate"
            findings.add(("uv" if profile.uv else "venv",), f"{folder} is not a virtual environment", remedy)
        if profile.container and os.path.isabs(image := profile.container.image) and not os.path.exists(image):
            findings.add(("container", "image"), f"the image {image} does not exist", "correct its path, or build it")


def hub_of(loaded: LoadedExperiment, cache_dir: Path | None) -> Hub:
    return Hub(os.environ | _hub_variables(loaded), cache_dir)


def _hub_variables(loaded: LoadedExperiment) -> dict[str, str]:
    """As the job will have them, but for being offline: that is said of the nodes."""
    own = {name: value for name, value in (loaded.profile.env | loaded.experiment.env).items() if "\0" not in value}
    own.pop("HF_HUB_OFFLINE", None)
    in_env = (loaded.profile.env | loaded.experiment.env).get("HF_TOKEN")
    written = placeholders.to_stored(loaded.experiment.training.get("hub_token") or in_env)
    values = {f"env:{name}": value for name, value in loaded.secrets.needed.items()}
    token = placeholders.from_stored(written, values) or loaded.secrets.needed.get("HUB_TOKEN")
    return own | ({"HF_TOKEN": token} if token else {})
