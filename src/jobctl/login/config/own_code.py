"""Where an experiment names functions and classes, built in or the user's own."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jobctl.core.catalog import METRICS, PREPROCESS, REWARDS, input_key, references
from jobctl.core.data import expressions, recipe
from jobctl.login.config.compose import absolute
from jobctl.login.config.document import KeyPath, Node
from jobctl.login.config.schema import Experiment

BUILT_IN: dict[str, Collection[str]] = {"metrics": METRICS, "rewards": REWARDS, "preprocess": PREPROCESS}
_HOLDERS = (("task",), ("deepspeed",), ("model", "class"), ("trainer",), ("rewards",), ("evaluation", "metrics"))


class Named(NamedTuple):
    path: KeyPath
    kind: str  # the group of entry points that may offer it
    name: str


def anchor(root: Node) -> None:
    """The file of `file.py:name` starts at the file that names it."""
    for path, node in root.scalars():
        if (text := node.text) is None or not (":" in text or path[0] == "data"):
            continue

        def anchored(name: str, node: Node = node) -> str:
            file = references.file_of(name) if references.is_reference(name) else None
            return f"{absolute(file, node.origin.folder)}:{references.short_name(name)}" if file else name

        if path[0] == "data" and {"preprocess", "eval_preprocess"} & set(path):
            node.value = expressions.with_functions(text, anchored) if text.rstrip().endswith(")") else anchored(text)
        elif path[:1] in _HOLDERS or path[:2] in _HOLDERS:
            node.value = anchored(text)


def named_in(experiment: Experiment) -> list[Named]:
    """All that is not built in, and that a job will call."""
    return [each for each in _all(experiment) if each.name not in BUILT_IN.get(each.kind, ())]


def files_of(experiment: Experiment) -> list[str]:
    return list(dict.fromkeys(file for each in named_in(experiment) if (file := references.file_of(each.name))))


def _all(experiment: Experiment) -> Iterator[Named]:
    trainer, data = experiment.trainer, experiment.data
    single = {
        ("task",): experiment.task,
        ("model", "class"): experiment.model.class_,
        ("trainer", "class"): trainer.class_,
        ("trainer", "collator"): trainer.collator,
        ("trainer", "loss"): trainer.loss,
    }
    yield from (Named(path, "", name) for path, name in single.items() if name and references.is_reference(name))
    yield from (
        Named(("trainer", "callbacks", n), "callbacks", each["name"]) for n, each in enumerate(trainer.callbacks)
    )
    yield from (Named(("rewards", n), "rewards", each["name"]) for n, each in enumerate(experiment.rewards))
    yield from (Named(("evaluation", "metrics"), "metrics", name) for name in experiment.evaluation.metrics)
    steps = [(("data", "preprocess"), data.preprocess), (("data", "eval_preprocess"), data.eval_preprocess)]
    steps += [(("data", input_key(experiment.task)), source.preprocess) for source in data.inputs]
    steps += [(("data", "eval"), source.preprocess) for sources in data.eval.values() for source in sources]
    for path, listed in steps:
        yield from (Named(path, "preprocess", name) for name in recipe.functions_in(listed or []))
