"""`stages:` → each stage's own experiment, in an order in which they can run."""

import graphlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.errors import suggest
from jobctl.core.locations import RUN_PREFIX, RunCheckpoint
from jobctl.login.config import compose
from jobctl.login.config.compose import Override
from jobctl.login.config.document import Node
from jobctl.login.config.findings import Findings
from jobctl.login.config.keys import is_within
from jobctl.login.config.schema import TRAINING_ONLY
from jobctl.login.config.written import WrittenExperiment

_STAGE_REFERENCE = re.compile(r"(?<!\$)\$\{stages\.([\w-]+)\.")


class Inheritance(NamedTuple):
    """An earlier stage's checkpoint that a stage begins with."""

    node: Node  # the value that names it
    checkpoint: RunCheckpoint
    with_optimizer: bool


class Stage(NamedTuple):
    name: str
    written: WrittenExperiment
    after: list[str]
    inherits: Inheritance | None


def expand(written: WrittenExperiment, overrides: Sequence[Override]) -> list[Stage]:
    section = written.root.entries.pop("stages")
    written.secrets.begin_group(written.root)
    findings = Findings(section, written.problems, [])
    nodes = _stage_nodes(section, findings)
    findings.raise_if_any()
    stages = {}
    for name, node in nodes.items():
        own = _written_stage(name, node, written, overrides)
        stages[name] = _linked(name, own, list(nodes), findings)
    findings.raise_if_any()
    return _in_order(stages, findings)


def _stage_nodes(section: Node, findings: Findings) -> dict[str, Node]:
    nodes = {}
    if isinstance(section.value, dict):
        nodes = {name: node for name, node in section.value.items() if not node.is_null}
    if not nodes:
        remedy = "write stages: {sft: {…}, dpo: {after: sft, …}}"
        findings.add_at(section, "stages must be a mapping of names to stages", remedy)
    for name, node in nodes.items():
        if not (isinstance(node.value, dict) and re.fullmatch(r"[\w-]+", name)):
            cause = f"stage {name} must be a mapping, under a name of letters, digits, - and _"
            findings.add_at(node, cause, "write it like sft: {task: sft}")
    return nodes


def _written_stage(
    name: str, node: Node, pipeline: WrittenExperiment, overrides: Sequence[Override]
) -> WrittenExperiment:
    """The command line beats a stage's own value, and stages.NAME.KEY=… beats that."""
    own = compose.on_bases(node.copy(), pipeline.file, pipeline.problems, pipeline.secrets)
    stage = replace(pipeline, root=compose.merge(pipeline.root.copy(), own))
    stage.override([change for change in overrides if _is_for_every_stage(compose.key_of(change))])
    task = stage.section("task")
    if task and task.text == GENERATE_TASK:
        _drop_training_keys(stage.root, own)
    prefix = f"stages.{name}."
    texts = [change for change in overrides if isinstance(change, str)]
    stage.override([text.removeprefix(prefix) for text in texts if text.startswith(prefix)])
    title = pipeline.section("name")
    if title and not node.child("name"):
        stage.root.entries["name"] = Node(f"{title.value}-{name}", title.origin, plain=False)
    stage.secrets.learn_from(stage.root)
    return stage


def _is_for_every_stage(key: str) -> bool:
    return key != "name" and not is_within(key, "stages")


def _drop_training_keys(root: Node, own: Node) -> None:
    """What all stages share is there for those that train."""
    for key in TRAINING_ONLY:
        *section, name = key.split(".")
        holder = root.find(*section)
        if holder and isinstance(holder.value, dict) and own.find(*section, name) is None:
            holder.value.pop(name, None)


def _linked(name: str, written: WrittenExperiment, names: list[str], findings: Findings) -> Stage:
    """The stage, with those that it waits for."""
    root = written.root
    for key in ("sweep", "stages"):
        nested = root.entries.pop(key, None)
        if nested and not nested.is_null:
            findings.add_at(nested, f"a pipeline cannot hold {key}", "submit that as a file of its own")
    after = []
    for node, other in _stages_named(root):
        after.append(other)
        if other not in names:
            findings.add_at(node, f"there is no stage {other}", suggest(other, names))
    inherits = _inheritance(root, [other for other in names if other != name])
    if inherits:
        after.append(inherits.checkpoint.run)
    return Stage(name, written, list(dict.fromkeys(after)), inherits)


def _stages_named(root: Node) -> list[tuple[Node, str]]:
    """By `after`, which is taken out, and by ${stages.NAME.…}. Each comes with the value that names it."""
    named = []
    after = root.entries.pop("after", None)
    if after:
        named += [(node, str(node.value)) for _, node in after.scalars() if not node.is_null]
    for _, node in root.scalars():
        named += [(node, other) for other in _STAGE_REFERENCE.findall(str(node.value))]
    return named


def _inheritance(root: Node, other_stages: list[str]) -> Inheritance | None:
    candidates = []
    model = root.find("model", "name")
    if model and model.text and model.text.startswith(RUN_PREFIX):
        candidates.append(Inheritance(model, _checkpoint_of_stage(model.text), with_optimizer=False))
    start = root.find("start_from")
    if start and start.text:
        candidates.append(Inheritance(start, _checkpoint_of_stage(start.text), with_optimizer=True))
    return next((each for each in candidates if each.checkpoint.run in other_stages), None)


def _checkpoint_of_stage(text: str) -> RunCheckpoint:
    return RunCheckpoint.parse(text.removesuffix("@"))


def _in_order(stages: dict[str, Stage], findings: Findings) -> list[Stage]:
    sorter = graphlib.TopologicalSorter({name: stage.after for name, stage in stages.items()})
    try:
        return [stages[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        circle = error.args[1]
        cause = f"these stages wait for each other: {' → '.join(circle)}"
        raise findings.error_at((circle[0], "after"), cause, "remove one of these links") from None
