"""`stages:` → each stage's own experiment, in an order in which they can run."""

import graphlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.errors import InputError, Problem, suggest
from jobctl.login.config import compose
from jobctl.login.config.document import Node
from jobctl.login.config.findings import Findings
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.config.load import WrittenExperiment
from jobctl.login.config.schema import TRAINING_ONLY

_PLACE = re.compile(r"(?<!\$)\$\{stages\.([\w-]+)\.")
_INHERITING = (("model", "name"), ("start_from",))


@dataclass(frozen=True)
class Stage:
    name: str
    written: WrittenExperiment
    after: list[str]
    inherits: tuple[Node, str, str] | None  # the value that names an earlier stage, that stage, and which checkpoint


def expand(written: WrittenExperiment, overrides: Sequence[str]) -> list[Stage]:
    assert isinstance(written.root.value, dict)
    node = written.root.value.pop("stages")
    written.secrets.begin_group(written.root)
    findings = Findings(node, written.problems, [])
    own = {str(name): child for name, child in node.children() if not child.is_null}
    if not isinstance(node.value, dict) or not own:
        findings.add_at(
            node, "stages must be a mapping of names to stages", "write stages: {sft: {…}, dpo: {after: sft, …}}"
        )
    for name, child in own.items() if isinstance(node.value, dict) else ():
        if not (isinstance(child.value, dict) and re.fullmatch(r"[\w-]+", name)):
            findings.add_at(
                child,
                f"stage {name} must be a mapping, under a name of letters, digits, - and _",
                "write it like sft: {task: sft}",
            )
    findings.raise_if_any()
    stages = {name: _stage(name, own, written, overrides, findings) for name in own}
    findings.raise_if_any()
    try:
        return [
            stages[name]
            for name in graphlib.TopologicalSorter({name: each.after for name, each in stages.items()}).static_order()
        ]
    except graphlib.CycleError as error:
        circle = error.args[1]
        cause = f"these stages wait for each other: {' → '.join(circle)}"
        raise InputError(Problem(findings.where((circle[0], "after")), cause, "remove one of these links")) from None


def _stage(
    name: str, all_stages: dict[str, Node], written: WrittenExperiment, overrides: Sequence[str], findings: Findings
) -> Stage:
    problems, secrets = written.problems, written.secrets
    own = compose.on_bases(all_stages[name].copy(), problems, secrets, (written.file.resolve(),), [])
    root = compose.merge(written.root.copy(), own)
    assert isinstance(root.value, dict)
    # The command line beats a stage's own value, and stages.NAME.KEY=… beats that.
    compose.override(root, [each for each in overrides if not each.startswith(("stages", "name="))], problems, secrets)
    if (task := root.child("task")) and task.text == GENERATE_TASK:
        _drop_training_keys(root, own)
    prefix = f"stages.{name}."
    compose.override(
        root, [each.removeprefix(prefix) for each in overrides if each.startswith(prefix)], problems, secrets
    )
    if not all_stages[name].child("name") and (title := written.section("name")):
        root.value["name"] = Node(f"{title.value}-{name}", title.origin, plain=False)
    secrets.learn_from(root)
    for key in ("sweep", "stages"):
        if (nested := root.value.pop(key, None)) and not nested.is_null:
            findings.add_at(nested, f"a pipeline cannot hold {key}", "submit that as a file of its own")
    listed = root.value.pop("after", None)
    named = [(each, str(each.value)) for _, each in (listed.scalars() if listed else ()) if not each.is_null]
    named += [(each, other) for _, each in root.scalars() for other in _PLACE.findall(str(each.value))]
    for source, other in named:
        if other not in all_stages:
            findings.add_at(source, f"there is no stage {other}", suggest(other, all_stages))
    inherits = _inherited(root, [other for other in all_stages if other != name])
    after = [*(other for _, other in named), *([inherits[1]] if inherits else [])]
    return Stage(name, replace(written, root=root), list(dict.fromkeys(after)), inherits)


def _drop_training_keys(root: Node, own: Node) -> None:
    """What all stages share is there for those that train."""
    for key in TRAINING_ONLY:
        *section, name = key.split(".")
        holder = root.find(*section)
        if holder and isinstance(holder.value, dict) and own.find(*section, name) is None:
            holder.value.pop(name, None)


def _inherited(root: Node, stages: list[str]) -> tuple[Node, str, str] | None:
    for path in _INHERITING:
        node = root.find(*path)
        if node and node.text and (node.text.startswith(RUN_PREFIX) or path == ("start_from",)):
            stage, _, which = node.text.removeprefix(RUN_PREFIX).partition("@")
            if stage in stages:
                return node, stage, which or "latest"
    return None
