"""The keys that each task needs, and those that it has no use for."""

from jobctl.core.catalog import BATCH_LAUNCHER, GENERATE_TASK, SCRIPT_TASK, TASKS
from jobctl.login.config.findings import Findings
from jobctl.login.config.schema import TRAINING_ONLY, Experiment

_OF_A_PROGRAM = ("command", "script", "module", "args", "args_style", "launcher", "attach")
_NAMING_A_PROGRAM = ("command", "script", "module")
_OF_GENERATE = ("generation", "output", "data.prompts")
_BLANK = Experiment()


def with_task(experiment: Experiment, findings: Findings) -> Experiment:
    """With its default task, unless it names one or has tried to."""
    if experiment.task is not None or findings.has_problem("task"):
        return experiment
    names_a_program = any(getattr(experiment, key) or findings.has_problem(key) for key in _NAMING_A_PROGRAM)
    if names_a_program:
        return experiment.updated(task=SCRIPT_TASK)
    return experiment.updated(task="sft")


def check(experiment: Experiment, findings: Findings) -> None:
    if experiment.task is None:
        return
    keys = _KeyCheck(experiment, findings)
    if experiment.task == GENERATE_TASK:
        keys.of_generate()
    elif experiment.task in TASKS:
        keys.of_training()
    else:
        keys.of_own_program()


class _KeyCheck:
    def __init__(self, experiment: Experiment, findings: Findings) -> None:
        self._experiment = experiment
        self._findings = findings

    def of_generate(self) -> None:
        experiment = self._experiment
        self._require(experiment.model.name, "model.name", 'model: {name: "run:NAME@best"}, for example')
        self._require(experiment.data.prompts, "data.prompts", "data: {prompts: prompts.jsonl}, for example")
        self._forbid_written(*TRAINING_ONLY, *_OF_A_PROGRAM)
        if any(source.weight for source in experiment.data.prompts):
            self._findings.add(("data", "prompts"), "task: generate answers each row once", "remove the weights")

    def of_training(self) -> None:
        experiment = self._experiment
        self._forbid_written(*_OF_GENERATE)
        has_model = experiment.model.name or experiment.start_from
        self._require(has_model, "model.name", "model: {name: distilbert/distilgpt2}, for example")
        has_data = experiment.data.train or experiment.evaluation.only
        self._require(has_data, "data.train", "data: {train: train.jsonl}, for example")
        self._forbid(_OF_A_PROGRAM, "remove it, or set task: script")
        if TASKS[str(experiment.task)].rewarded:
            self._require(experiment.rewards, "rewards", "rewards: [exact_match], for example; `jobctl list` has more")
        if experiment.task != "iterative_sft":
            self._forbid(("iterative",), "remove it, or set task: iterative_sft")

    def of_own_program(self) -> None:
        """A script, a module, or a function that `task` names."""
        experiment = self._experiment
        self._forbid_written(*_OF_GENERATE)
        if experiment.task == SCRIPT_TASK:
            named = [key for key in _NAMING_A_PROGRAM if getattr(experiment, key)]
            has_program = named or any(map(self._findings.has_problem, _NAMING_A_PROGRAM))
            self._require(has_program, "script", "script: train.py, or module: pkg.train")
            if len(named) > 1:
                self._findings.add((named[1],), f"{named[0]} and {named[1]} are both set", "remove one")
        if experiment.launcher == BATCH_LAUNCHER:
            self._require(experiment.script, "script", "script: job.sbatch")
            self._forbid(("services", "accelerate"), "start it in the batch script")
        self._forbid(("start_from",), "pass the folder in args")
        self._forbid(("trainer", "rewards", "iterative"), "set it up in your program")
        if experiment.task != SCRIPT_TASK:
            self._forbid(_NAMING_A_PROGRAM, "remove it, or set task: script")

    def _require(self, value: object, key: str, example: str) -> None:
        path = tuple(key.split("."))
        if not value and not self._findings.has_problem(*path):
            self._findings.add(path, f"task: {self._experiment.task} needs {key}", f"add {example}")

    def _forbid(self, keys: tuple[str, ...], remedy: str) -> None:
        for key in keys:
            value = getattr(self._experiment, key)
            if value and value != getattr(_BLANK, key):
                self._report_unused(key, remedy)

    def _forbid_written(self, *keys: str) -> None:
        for key in keys:
            node = self._findings.root.given(*key.split("."))
            if node and node.value not in ("none", {}):
                self._report_unused(key, "remove it")

    def _report_unused(self, key: str, remedy: str) -> None:
        self._findings.add(tuple(key.split(".")), f"task: {self._experiment.task} does not use {key}", remedy)
