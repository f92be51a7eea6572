"""File and overrides in, Experiment out. Problems are collected, for later stages to add to and raise."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.catalog import GENERATE_TASK, SCRIPT_TASK, TASKS, input_key
from jobctl.core.errors import InputError, Problem
from jobctl.login.config import accelerate, compose, inputs, older_names, own_code, profiles, sources
from jobctl.login.config.document import Node, Origin
from jobctl.login.config.findings import Findings
from jobctl.login.config.inputs import Inputs
from jobctl.login.config.interpolation import interpolate
from jobctl.login.config.profile_schema import Profile
from jobctl.login.config.readers import read_section
from jobctl.login.config.schema import TRAINING_ONLY, Experiment
from jobctl.login.config.secrets import Secrets

_BLANK = Experiment()


@dataclass
class LoadedExperiment:
    file: Path
    experiment: Experiment
    profile: Profile
    inputs: Inputs
    secrets: Secrets
    findings: Findings
    profile_findings: Findings

    @property
    def secret_names(self) -> list[str]:
        """The variables that this run needs, of all that its submission has."""
        declared = self.secrets.needed.keys() & set(self.experiment.secrets)
        return sorted(declared | self.secrets.used_in(self.findings.root, self.profile_findings.root))

    @property
    def files(self) -> set[str]:
        """Those that its values come from."""
        roots = (self.findings.root, self.profile_findings.root)
        return {node.origin.file for root in roots for _, node in root.scalars() if node.origin.file}

    @property
    def is_script(self) -> bool:
        return self.experiment.task not in (None, *TASKS)


@dataclass
class WrittenExperiment:
    """A file with its bases and overrides, before any value is read. The runs of a sweep share all but `root`."""

    file: Path
    root: Node
    problems: list[Problem]
    secrets: Secrets
    profiles: dict[Path, tuple[Path, Profile, Findings]] = field(default_factory=dict)

    def section(self, key: str) -> Node | None:
        node = self.root.child(key)
        return None if node is None or node.is_null else node


def load(
    file: str | Path, overrides: Sequence[str] = (), cluster: str | None = None, earlier: Inputs | None = None
) -> LoadedExperiment:
    """`earlier` is what a run that is resumed already has, where the original files may be gone."""
    written = read(file, overrides)
    require_one_run(written)
    return settle(written, cluster, earlier, {text.partition("=")[0] for text in overrides})


def require_one_run(written: WrittenExperiment) -> None:
    for key in ("sweep", "stages"):
        if node := written.section(key):
            remedy = f"use `jobctl submit`, or add {key}=null and the keys of the one run that you mean"
            raise InputError(
                Problem(node.origin.where, f"{key} makes several runs, and this command takes one", remedy)
            )


def read(file: str | Path, overrides: Sequence[str]) -> WrittenExperiment:
    path = compose.absolute(str(file), Path.cwd())
    problems: list[Problem] = []
    secrets = Secrets()
    root = compose.read_with_bases(path, problems, secrets)
    compose.override(root, overrides, problems, secrets)
    assert isinstance(root.value, dict)
    if (name := root.child("name")) is None or name.is_null:
        root.value["name"] = Node(path.stem.replace("${", "$${"), root.origin, plain=False)
    return WrittenExperiment(path, root, problems, secrets)


def from_command_line(name: str, overrides: Sequence[str]) -> WrittenExperiment:
    """An experiment that has no file. It stands where one of this name would, in the working directory."""
    written = WrittenExperiment(Path.cwd() / name, Node({}, Origin(compose.COMMAND_LINE, Path.cwd())), [], Secrets())
    compose.override(written.root, overrides, written.problems, written.secrets)
    return written


def settle(
    written: WrittenExperiment,
    cluster: str | None,
    earlier: Inputs | None = None,
    changed: Collection[str] = (),
    made_later: tuple[str, ...] = (),
) -> LoadedExperiment:
    """`made_later` has the starts of the paths that an earlier stage may write. A stage's `stages` are their places."""
    root, secrets = written.root, written.secrets
    findings = Findings(root, written.problems, [])
    assert isinstance(root.value, dict)
    _declare_secrets(findings, secrets)
    interpolate(findings, secrets)
    root.value.pop("stages", None)
    secrets.hide_in(root)
    inputs.anchor_paths(root)
    own_code.anchor(root)
    older_names.translate(findings)
    profile, profile_findings = _read_profile(written, cluster, written.file.parent)
    experiment = read_section(Experiment, root, (), findings)
    if experiment.task is None and not findings.spoils("task"):
        is_script = experiment.script or experiment.module or findings.spoils("script") or findings.spoils("module")
        experiment.task = SCRIPT_TASK if is_script else "sft"
    _check_task(experiment, findings)
    found = dataclasses.replace(earlier) if earlier else Inputs(made_later=made_later)
    _read_inputs(experiment, findings, found, changed if earlier else None)
    return LoadedExperiment(written.file, experiment, profile, found, secrets, findings, profile_findings)


def load_profile(cluster: str | None, project: Path) -> Profile:
    """The one that an experiment would get if it named none."""
    profile, findings = _read_profile(
        WrittenExperiment(project, Node({}, Origin("", project)), [], Secrets()), cluster, project
    )
    findings.raise_if_any()
    return profile


def _declare_secrets(findings: Findings, secrets: Secrets) -> None:
    listed = findings.root.child("secrets")
    for path, node in listed.scalars(("secrets",)) if listed else []:
        if name := node.text:
            secrets.declared.add(name)
            if name in os.environ:
                secrets.require(name, os.environ[name])
            elif findings.root.find("env", name) is None:
                findings.add(path, f"the secret {name} is not set", f"export {name} before submitting")
    secrets.learn_from(findings.root)


def _read_profile(written: WrittenExperiment, cluster: str | None, project: Path) -> tuple[Profile, Findings]:
    """--cluster, else the experiment's own, else JOBCTL_CLUSTER. The key is left naming the file that was read."""
    root, problems = written.root, written.problems
    assert isinstance(root.value, dict)
    choices = [
        Node(cluster or "", Origin("--cluster", Path.cwd())),
        root.child("cluster"),
        Node(os.environ.get("JOBCTL_CLUSTER", ""), Origin("JOBCTL_CLUSTER", Path.cwd())),
    ]
    if choice := next((node for node in choices if node and node.text), None):
        try:
            key = choice.origin.folder / str(choice.value)
            if key not in written.profiles:
                path = profiles.locate(str(choice.value), choice.origin, project)
                findings = profiles.read(path, choice.origin.where, problems, written.secrets)
                written.profiles[key] = path, read_section(Profile, findings.root, (), findings), findings
            path, profile, findings = written.profiles[key]
            root.value["cluster"] = Node(str(path), choice.origin)
            return profile, findings
        except InputError as error:
            problems.extend(error.problems)
    return Profile(), Findings(Node({}, root.origin), problems, [])


def _check_task(experiment: Experiment, findings: Findings) -> None:
    def require(present: object, path: tuple[str, ...], example: str) -> None:
        if not present and not findings.spoils(*path):
            findings.add(path, f"task: {experiment.task} needs {'.'.join(path)}", f"add {example}")

    def forbid(key: str, remedy: str) -> None:
        if getattr(experiment, key) != getattr(_BLANK, key) and getattr(experiment, key):
            findings.add((key,), f"task: {experiment.task} does not use {key}", remedy)

    if experiment.task == GENERATE_TASK:
        require(experiment.model.name, ("model", "name"), 'model: {name: "run:NAME@best"}, for example')
        require(experiment.data.prompts, ("data", "prompts"), "data: {prompts: prompts.jsonl}, for example")
        _forbid_written(findings, experiment.task, [*TRAINING_ONLY, "script", "module", "args", "launcher"])
        if any(source.weight for source in experiment.data.prompts):
            findings.add(("data", "prompts"), "task: generate answers each row once", "remove the weights")
        return
    _forbid_written(findings, experiment.task, ["generation", "output", "data.prompts"])
    if experiment.task == SCRIPT_TASK:
        require(
            experiment.script or experiment.module or findings.spoils("module"),
            ("script",),
            "script: train.py, or module: pkg.train",
        )
        if experiment.script and experiment.module:
            findings.add(("module",), "script and module are both set", "remove one")
    if experiment.task and experiment.task not in TASKS:
        forbid("start_from", "pass the folder in args")
        for key in ("trainer", "rewards", "iterative"):
            forbid(key, "set it up in your program")
        for key in ("script", "module") if experiment.task != SCRIPT_TASK else ():
            forbid(key, "remove it, or set task: script")
    elif experiment.task:
        require(
            experiment.model.name or experiment.start_from,
            ("model", "name"),
            "model: {name: distilbert/distilgpt2}, for example",
        )
        require(
            experiment.data.train or experiment.evaluation.only,
            ("data", "train"),
            "data: {train: train.jsonl}, for example",
        )
        for key in ("script", "module", "args", "launcher"):
            forbid(key, "remove it, or set task: script")
        if TASKS[experiment.task].rewarded:
            require(experiment.rewards, ("rewards",), "rewards: [exact_match], for example; `jobctl list` has more")
        if experiment.task != "iterative_sft":
            forbid("iterative", "remove it, or set task: iterative_sft")


def _forbid_written(findings: Findings, task: str | None, keys: list[str]) -> None:
    for key in keys:
        path = tuple(key.split("."))
        node = findings.root.find(*path)
        if task and node and not node.is_null and node.value not in ("none", {}):
            findings.add(path, f"task: {task} does not use {key}", "remove it")


def _read_inputs(experiment: Experiment, findings: Findings, found: Inputs, changed: Collection[str] | None) -> None:
    """With `changed`, only what is under those keys."""

    def is_new(key: str) -> bool:
        return changed is None or any(
            f"{each}.".startswith(f"{key}.") or key.startswith(f"{each}.") for each in changed
        )

    data, any_format = experiment.data, experiment.task not in TASKS
    key = input_key(experiment.task)
    if is_new(f"data.{key}"):
        found.train_data = sources.read(data.inputs, ("data", key), findings, found.made_later, any_format=any_format)
    if is_new("data.eval"):
        found.eval_data = {
            name: sources.read(
                listed, ("data", "eval", *filter(None, [name])), findings, found.made_later, any_format=any_format
            )
            for name, listed in data.eval.items()
            if listed
        }
    if is_new("deepspeed") or is_new("accelerate"):
        found.deepspeed, found.accelerate = accelerate.read_either(experiment, findings)
    if is_new("model"):
        found.chat_template = inputs.read_model(experiment, findings, found)
    if is_new("script") and experiment.script and not os.path.isfile(experiment.script):
        inputs.report_missing(("script",), experiment.script, findings)
