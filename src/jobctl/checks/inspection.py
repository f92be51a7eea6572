"""All the checks of one experiment, in the order in which they can be made."""

import dataclasses
import os
from pathlib import Path

from jobctl.catalog import GENERATE_TASK
from jobctl.checks import arguments, cluster, data, functions, model, packages, storage, transformers_names
from jobctl.checks.job_python import JobPython
from jobctl.checks.once import Once
from jobctl.experiment import own_code
from jobctl.experiment.load import Loaded
from jobctl.hub import Hub
from jobctl.jobspec import site
from jobctl.runs import placeholders
from jobctl.runs.files import Json
from jobctl.runs.spec import Code, JobSpec
from jobctl.runs.trained_with import TrainedWith

_KIND_OF_TASK = {"classification": "SEQ_CLS", "seq2seq": "SEQ_2_SEQ_LM"}
_FREE = ("learning_rate", "seed", "data_seed", "weight_decay", "warmup_steps", "lr_scheduler_type", "max_grad_norm")


class Inspection:
    def __init__(self, loaded: Loaded, home: Path, once: Once, *, thoroughly: bool, is_new: bool) -> None:
        """Without `thoroughly`, only what a job could not do without."""
        self._loaded, self._home, self._once, self._thoroughly = loaded, home, once, thoroughly
        self._is_new = is_new
        gpu_type = loaded.experiment.resources.gpu_type or loaded.profile.resources.gpu_type
        self.python = once(JobPython.of, loaded.profile, gpu_type, home, by=[id(loaded.profile), gpu_type])
        self.hub = once(hub_of, loaded, self.python.cache_dir, by=[id(loaded.profile), loaded.experiment.env])
        self.cluster = once(cluster.Cluster, self.python.cache_dir)
        self.model = model.Known()
        self.preview = data.Preview()
        self.no_estimate: str | None = None  # why there is none

    def of_inputs(self, code: Code, folder: Path | None, inherited: model.Known | None, *, live: bool) -> None:
        """`folder` is a checkpoint in place of model.name. `inherited` is what an earlier stage will leave."""
        loaded, once, experiment = self._loaded, self._once, self._loaded.experiment
        named = [own_code.named_in(experiment), experiment.rewards]
        once(Inspection._check_functions, self, code, live, by=named)
        if not self._thoroughly:
            self.model = inherited or model.Known(once(model.config_at_hand, loaded, self.hub, by=experiment.model))
            return
        packages.check(loaded, self.python)
        once(Inspection._check_environment, self, by=id(loaded.profile))
        if not experiment.task or loaded.is_script:
            return
        if experiment.task == GENERATE_TASK:
            transformers_names.check_generation(loaded, self.python)
        else:
            arguments.check(loaded, self.python)
        read = [experiment.task, experiment.model, folder, inherited, experiment.training.get("max_length", "")]
        read += [experiment.training.get(key) for key in data.ARGUMENTS]
        if self._is_new or folder:
            self.model = once(model.check, loaded, self.hub, self.python, folder, inherited, by=read)
        else:  # it was checked when the run began
            self.model = model.Known(model.config_at_hand(loaded, self.hub))
        self.preview = once(
            Inspection._check_data, self, by=[read, named, experiment.data, experiment.evaluation.metrics]
        )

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
            from jobctl.estimate import inference

            inference.ask_for_enough_gpus(self._loaded, self.model.config, in_own_allocation=in_own_allocation)

    def of_job(self, spec: JobSpec) -> Json | None:
        """Returns the estimate, if there is one."""
        loaded, once = self._loaded, self._once
        if self._thoroughly and spec.backend != "local":
            once(cluster.check, loaded, spec, self.cluster, by=[spec.train.sbatch, spec.eval and spec.eval.sbatch])
            if spec.backend != "allocation" and self.cluster.nodes_are_elsewhere():
                once(storage.check_visible, loaded, spec, self._home, by=[spec.model.get("name"), spec.data_files()])
        if loaded.findings.problems or not spec.trains:
            return None
        costly = {key: value for key, value in spec.training.items() if key not in _FREE}
        rest = [spec.task, spec.model, spec.train, spec.saving, spec.evaluating, loaded.experiment.data, spec.iterative]
        estimate, self.no_estimate = once(
            Inspection._estimate, self, spec, by=[costly, loaded.experiment.deepspeed, spec.accelerate, rest]
        )
        if estimate and self._thoroughly:
            if self._is_new and estimate["disk_gib"]:
                once(
                    storage.check_room,
                    loaded,
                    self._home,
                    estimate["disk_gib"],
                    estimate["checkpoint_gib"],
                    by=estimate["disk_gib"],
                )
            if spec.device == "cuda":
                too_large = ["by the estimate this run does not fit in memory; `jobctl plan` says what does"]
                loaded.findings.notes.extend([*(too_large if estimate["fits"] is False else []), *estimate["warnings"]])
        return estimate

    def _check_functions(self, code: Code, live: bool) -> None:
        functions.check(self._loaded, self.python, code, thoroughly=self._thoroughly, live=live)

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
            from jobctl.checks import hub_data

            hub_data.check(loaded, self.hub)
            if offline:
                hub_data.check_offline(loaded, self.hub)
        return preview

    def _estimate(self, spec: JobSpec) -> tuple[Json | None, str | None]:
        from jobctl.estimate import run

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


def hub_of(loaded: Loaded, cache_dir: Path | None) -> Hub:
    """As the job will see it, but for being offline: that is said of the nodes."""
    own = {name: value for name, value in (loaded.profile.env | loaded.experiment.env).items() if "\0" not in value}
    own.pop("HF_HUB_OFFLINE", None)
    written = placeholders.to_stored((loaded.profile.env | loaded.experiment.env).get("HF_TOKEN"))
    values = {f"env:{name}": value for name, value in loaded.secrets.needed.items()}
    token = placeholders.from_stored(written, values) or loaded.secrets.needed.get("HUB_TOKEN")
    return Hub(os.environ | own | ({"HF_TOKEN": token} if token else {}), cache_dir)
