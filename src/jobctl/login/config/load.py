"""File and overrides in, Experiment out. Problems are collected, for later stages to add to and raise."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jobctl.core.backends.backend import Backend, backend_named
from jobctl.core.catalog import BATCH_LAUNCHER, TASKS
from jobctl.core.errors import InputError, Problem
from jobctl.login.config import anchoring, batch_scripts, commands, compose, inputs, older_names, profiles, task_keys
from jobctl.login.config.compose import Override
from jobctl.login.config.document import Node, Origin
from jobctl.login.config.findings import Findings
from jobctl.login.config.inputs import Inputs
from jobctl.login.config.interpolation import interpolate
from jobctl.login.config.profile_schema import Profile
from jobctl.login.config.schema import Experiment
from jobctl.login.config.secrets import Secrets
from jobctl.login.config.validation import validate
from jobctl.login.config.written import WrittenExperiment, read


@dataclass(frozen=True)
class LoadedExperiment:
    """An experiment with its profile and inputs. Each later step returns a new one, and adds to the same findings."""

    file: Path
    experiment: Experiment
    profile: Profile
    inputs: Inputs
    secrets: Secrets
    findings: Findings
    profile_findings: Findings

    def with_experiment(self, **changes: Any) -> "LoadedExperiment":
        return replace(self, experiment=self.experiment.updated(**changes))

    def with_profile(self, **changes: Any) -> "LoadedExperiment":
        return replace(self, profile=self.profile.updated(**changes))

    def with_inputs(self, **changes: Any) -> "LoadedExperiment":
        return replace(self, inputs=replace(self.inputs, **changes))

    @property
    def secret_names(self) -> list[str]:
        """The variables that this run needs, of all that its submission has."""
        declared = self.secrets.needed.keys() & set(self.experiment.secrets)
        return sorted(declared | self.secrets.used_in(self.findings.root, self.profile_findings.root))

    @property
    def files(self) -> set[str]:
        """The files that its values come from."""
        scalars = [*self.findings.root.scalars(), *self.profile_findings.root.scalars()]
        return {node.origin.file for _, node in scalars if node.origin.file}

    @property
    def is_script(self) -> bool:
        """Whether it runs a program of the user's, and not a built-in task."""
        return self.experiment.task not in (None, *TASKS)

    @property
    def is_batch_script(self) -> bool:
        return self.is_script and self.experiment.launcher == BATCH_LAUNCHER

    @property
    def trainer_arguments(self) -> dict[str, Any]:
        """Empty for a script, whose `training` goes to no trainer of jobctl's."""
        if self.is_script:
            return {}
        return self.experiment.training

    @property
    def backend(self) -> Backend:
        return backend_named(self.experiment.backend)

    @property
    def gpu_type(self) -> str | None:
        return self.experiment.resources.gpu_type or self.profile.resources.gpu_type


class _LoadedProfile(NamedTuple):
    path: Path
    profile: Profile
    findings: Findings


class Loader:
    """Loads the runs of one submission, which read each profile once."""

    def __init__(self, cluster: str | None) -> None:
        """`cluster` is what --cluster has named."""
        self._cluster = cluster
        self._profiles: dict[Path, _LoadedProfile] = {}

    def load(
        self, written: WrittenExperiment, known: Inputs | None = None, changed_keys: Collection[str] | None = None
    ) -> LoadedExperiment:
        """With `changed_keys`, the other inputs stay as they are `known`, and their files may be gone."""
        root = written.root
        findings = Findings(root, written.problems, [])
        if not root.given("resources", "sbatch", "job-name"):  # as in a stage, which no file stands for
            batch_scripts.add_request(root, written.problems)
            if root.entries.pop("sweep", None):
                findings.add(("script",), "a script with an --array cannot be one run", "submit it by itself")
        commands.split(findings)
        _declare_secrets(findings, written.secrets)
        interpolate(findings, written.secrets)
        root.entries.pop("stages", None)  # in a stage, what ${stages.…} has needed
        written.secrets.hide_in(root)
        anchoring.anchor_paths(root)
        older_names.translate(findings)
        profile, profile_findings = self.profile_for(written)
        experiment = task_keys.with_task(validate(Experiment, root, (), findings), findings)
        task_keys.check(experiment, findings)
        experiment = commands.with_choices(experiment)
        experiment, its_inputs = inputs.read(experiment, findings, known or Inputs(), changed_keys)
        return LoadedExperiment(
            written.file, experiment, profile, its_inputs, written.secrets, findings, profile_findings
        )

    def profile_for(self, written: WrittenExperiment) -> tuple[Profile, Findings]:
        """The experiment's `cluster` is left naming the file that was read."""
        choice = self._choice(written.root)
        if choice:
            try:
                loaded = self._read_profile(choice, written)
            except InputError as error:
                written.problems.extend(error.problems)
            else:
                written.root.entries["cluster"] = Node(str(loaded.path), choice.origin)
                return loaded.profile, loaded.findings
        return Profile(), Findings(Node({}, written.root.origin), written.problems, [])

    def _choice(self, root: Node) -> Node | None:
        """--cluster, else the experiment's own, else JOBCTL_CLUSTER."""
        choices = [
            Node(self._cluster or "", Origin("--cluster", Path.cwd())),
            root.child("cluster"),
            Node(os.environ.get("JOBCTL_CLUSTER", ""), Origin("JOBCTL_CLUSTER", Path.cwd())),
        ]
        return next((node for node in choices if node and node.text), None)

    def _read_profile(self, choice: Node, written: WrittenExperiment) -> _LoadedProfile:
        key = choice.origin.folder / str(choice.value)
        if key not in self._profiles:
            path = profiles.locate(str(choice.value), choice.origin, written.file.parent)
            findings = profiles.read(path, choice.origin.where, written.problems, written.secrets)
            self._profiles[key] = _LoadedProfile(path, validate(Profile, findings.root, (), findings), findings)
        return self._profiles[key]


def load(
    file: str | Path | None,
    overrides: Sequence[Override] = (),
    cluster: str | None = None,
    earlier: Inputs | None = None,
    *,
    words: Sequence[str] = (),
) -> LoadedExperiment:
    """`earlier` is what a run that is resumed already has, where the original files may be gone."""
    written = read(file, overrides, words)
    written.require_one_run()
    if earlier is None:
        return Loader(cluster).load(written)
    return Loader(cluster).load(written, earlier, compose.keys_of(overrides))


def load_profile(cluster: str | None, project: Path) -> Profile:
    """The profile that an experiment in this folder would get if it named none."""
    problems: list[Problem] = []
    blank = WrittenExperiment(project / "experiment.yaml", Node({}, Origin("", project)), problems, Secrets())
    profile, findings = Loader(cluster).profile_for(blank)
    findings.raise_if_any()
    return profile


def _declare_secrets(findings: Findings, secrets: Secrets) -> None:
    listed = findings.root.child("secrets") or Node([], findings.root.origin)
    for path, node in listed.scalars(("secrets",)):
        name = node.text
        if not name:
            continue
        secrets.declared.add(name)
        if name in os.environ:
            secrets.require(name, os.environ[name])
        elif findings.root.find("env", name) is None:
            findings.add(path, f"the secret {name} is not set", f"export {name} before submitting")
    secrets.learn_from(findings.root)
