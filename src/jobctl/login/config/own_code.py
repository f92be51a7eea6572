"""Where an experiment names functions and classes, built in or the user's own."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jobctl.core.catalog import METRICS, PREPROCESS, REWARDS, input_key, references
from jobctl.core.data import recipe
from jobctl.login.config.document import KeyPath
from jobctl.login.config.schema import Experiment

BUILT_IN: dict[str, Collection[str]] = {"metrics": METRICS, "rewards": REWARDS, "preprocess": PREPROCESS}


class NamedCode(NamedTuple):
    path: KeyPath
    kind: str  # the group of entry points that may offer it
    name: str


def named_in(experiment: Experiment) -> list[NamedCode]:
    """All that is not built in, and that a job will call."""
    return [code for code in _all_named_in(experiment) if code.name not in BUILT_IN.get(code.kind, ())]


def files_of(experiment: Experiment) -> list[str]:
    files = [references.file_of(code.name) for code in named_in(experiment)]
    return [file for file in dict.fromkeys(files) if file]


def _all_named_in(experiment: Experiment) -> Iterator[NamedCode]:
    trainer = experiment.trainer
    single = {
        ("task",): experiment.task,
        ("model", "class"): experiment.model.class_,
        ("trainer", "class"): trainer.class_,
        ("trainer", "collator"): trainer.collator,
        ("trainer", "loss"): trainer.loss,
    }
    for path, name in single.items():
        if name and references.is_reference(name):
            yield NamedCode(path, "", name)
    for index, callback in enumerate(trainer.callbacks):
        yield NamedCode(("trainer", "callbacks", index), "callbacks", callback["name"])
    for index, reward in enumerate(experiment.rewards):
        yield NamedCode(("rewards", index), "rewards", reward["name"])
    for metric in experiment.evaluation.metrics:
        yield NamedCode(("evaluation", "metrics"), "metrics", metric)
    for key, steps in _preprocessing(experiment):
        for function in recipe.functions_in(steps or []):
            yield NamedCode(("data", key), "preprocess", function)


def _preprocessing(experiment: Experiment) -> Iterator[tuple[str, list[Any] | None]]:
    """Each list of steps, with its key under `data`."""
    data = experiment.data
    yield "preprocess", data.preprocess
    yield "eval_preprocess", data.eval_preprocess
    for source in data.inputs:
        yield input_key(experiment.task), source.preprocess
    for sources in data.eval.values():
        for source in sources:
            yield "eval", source.preprocess
