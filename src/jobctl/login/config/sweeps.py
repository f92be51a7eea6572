"""`sweep:` → the settings of each run. It is the product of the grid, the variants, the draws and the seeds."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.errors import suggest
from jobctl.login.config import compose
from jobctl.login.config.document import KeyPath, Node, typed
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.interpolation import interpolate
from jobctl.login.config.load import WrittenExperiment
from jobctl.login.config.readers import passed_through, read_section
from jobctl.login.config.schema import Sweep

MOST_RUNS = 10_000
_SPACES = ("grid", "variants", "random", "seeds")
_DISTRIBUTIONS = ("uniform", "log_uniform", "integer", "choice")
_SHARED = ("sweep", "stages", "extends", "cluster", "backend")
Settings = dict[str, Node]  # by dotted key


@dataclass(frozen=True)
class Point:
    written: WrittenExperiment
    settings: dict[str, Any]


def expand(written: WrittenExperiment) -> tuple[Sweep, Iterator[Point]]:
    """The size is known, and refused, before any run is worked out."""
    assert isinstance(written.root.value, dict)
    node = written.root.value.pop("sweep")
    written.secrets.begin_group(written.root)
    findings = Findings(Node({"sweep": node}, node.origin), written.problems, [])
    sweep = _read(node, findings, written)
    axes = [*_grid(sweep.grid, findings), *_variants(sweep.variants, findings)]
    axes += [*_draws(sweep, findings), *_seeds(sweep.seeds, written, findings)]
    if not axes and not findings.problems:
        findings.add(("sweep",), "this sweep varies nothing", "add grid: {training.learning_rate: [1e-5, 2e-5]}")
    if (size := math.prod(map(len, axes))) > MOST_RUNS:
        findings.add(
            ("sweep",), f"this sweep has {size:,} runs, and the most is {MOST_RUNS:,}", "draw from it with sweep.random"
        )
    _check_keys(axes, written, findings)
    findings.raise_if_any()
    return sweep, (_point(written, parts) for parts in itertools.product(*axes))


def _read(node: Node, findings: Findings, written: WrittenExperiment) -> Sweep:
    if not isinstance(node.value, dict):
        findings.add(
            ("sweep",), "sweep must be a mapping", "write sweep: {grid: {training.learning_rate: [1e-5, 2e-5]}}"
        )
        return Sweep()
    # The values to be set are filled in within each run, where they may name its other keys.
    own = Node({key: child for key, child in node.value.items() if key not in _SPACES}, node.origin)
    interpolate(Findings(Node({"sweep": own}, node.origin), findings.problems, []), written.secrets)
    return read_section(Sweep, node, ("sweep",), findings)


def _point(written: WrittenExperiment, parts: tuple[Settings, ...]) -> Point:
    root, settings = written.root.copy(), {key: node for part in parts for key, node in part.items()}
    for key, node in settings.items():
        compose.assign(root, key.split("."), node.copy())
    written.secrets.learn_from(root)
    return Point(replace(written, root=root), {key: passed_through(node) for key, node in settings.items()})


def _leaves(node: Node, is_leaf: Any = lambda _: False, above: KeyPath = ()) -> Settings:
    """`a: {b: …}` and `a.b: …` are the same key, and the later counts."""
    if not isinstance(node.value, dict) or (above and (not node.value or is_leaf(node))):
        return {dotted(above): node}
    return {
        key: leaf for name, child in node.value.items() for key, leaf in _leaves(child, is_leaf, (*above, name)).items()
    }


def _numbers(node: Node) -> Any:
    """Quoted or not."""
    if isinstance(node.value, list):
        return [_numbers(each) for each in node.value]
    return typed(node.value) if isinstance(node.value, str) else None


def _is_mapping(node: Node | None, key: str, example: str, findings: Findings) -> bool:
    if node and not isinstance(node.value, dict):
        findings.add(("sweep", key), f"sweep.{key} must be a mapping", f"write {key}: {example}")
    return node is not None and isinstance(node.value, dict)


def _grid(grid: Node | None, findings: Findings) -> Iterator[list[Settings]]:
    if grid and _is_mapping(grid, "grid", "{training.learning_rate: [1e-5, 2e-5]}", findings):
        for key, node in _leaves(grid).items():
            if isinstance(node.value, list) and node.value:
                yield [{key: value} for value in node.value]
            elif not node.is_null:
                findings.add_at(node, f"sweep.grid has no list of values for {key}", "write them as [a, b]")


def _variants(variants: Node | None, findings: Findings) -> Iterator[list[Settings]]:
    if variants is None:
        return
    if (
        isinstance(variants.value, list)
        and variants.value
        and all(isinstance(each.value, dict) for each in variants.value)
    ):
        yield [_leaves(each) for each in variants.value]
    else:
        example = "[{deepspeed: zero2}, {deepspeed: zero3, resources.gpus: 8}]"
        findings.add(("sweep", "variants"), "sweep.variants must be a list of mappings", f"write it like {example}")


def _draws(sweep: Sweep, findings: Findings) -> Iterator[list[Settings]]:
    example = "{count: 8, training.learning_rate: {log_uniform: [1e-6, 1e-4]}}"
    if not (sweep.random and _is_mapping(sweep.random, "random", example, findings)):
        return
    spaces = _leaves(sweep.random, lambda node: node.value.keys() & {*_DISTRIBUTIONS, "loguniform"})
    count, seed = (_numbers(spaces.pop(key)) if key in spaces else None for key in ("count", "seed"))
    if type(count) is not int or not 0 < count <= MOST_RUNS or not spaces:
        cause = f"sweep.random needs a count from 1 to {MOST_RUNS:,}, and keys to draw"
        findings.add(("sweep", "random", "count"), cause, f"write random: {example}")
    elif all([_is_sound(key, space, findings) for key, space in spaces.items()]):  # noqa: C419
        # A stream for each key and run, so that a larger count or another key leaves the earlier draws alone.
        yield [
            {
                key: _draw(space, random.Random(f"{sweep.seed if seed is None else seed} {key} {index}"))
                for key, space in spaces.items()
            }
            for index in range(count)
        ]


def _distribution(space: Node) -> tuple[str, Node]:
    kind, given = space.children()[0] if isinstance(space.value, dict) and space.value else ("choice", space)
    return str(kind).replace("loguniform", "log_uniform"), given


def _is_sound(key: str, space: Node, findings: Findings) -> bool:
    (kind, given), problems = _distribution(space), len(findings.problems)
    ends, kinds = _numbers(given), (int,) if kind == "integer" else (int, float)
    if not isinstance(ends, list) or not ends:
        findings.add_at(
            space,
            f"sweep.random has nothing to draw {key} from",
            f"give a list, or one of: {', '.join(_DISTRIBUTIONS)}",
        )
    elif kind == "choice":
        if (hint := suggest(key.rpartition(".")[2], _DISTRIBUTIONS)).endswith("?") and "." in key:
            findings.add_at(space, f"{key.rpartition('.')[2]} is not a distribution", hint)
    elif len(ends) != 2 or not all(type(end) in kinds and math.isfinite(end) for end in ends) or ends[0] >= ends[1]:
        findings.add_at(space, f"{kind} takes a lowest and a highest value for {key}", f"write {kind}: [1, 10]")
    elif kind == "log_uniform" and ends[0] <= 0:
        findings.add_at(space, f"log_uniform cannot start at {ends[0]}", "start above 0, or use uniform")
    return len(findings.problems) == problems


def _draw(space: Node, lots: random.Random) -> Node:
    """From `random()` alone, whose sequence every Python keeps."""
    (kind, given), share = _distribution(space), lots.random()
    if kind == "choice":
        return given.children()[int(share * len(given.value))][1]
    low, high = _numbers(given)
    if kind == "integer":
        return Node(str(low + int(share * (high - low + 1))), space.origin)
    drawn = low * (high / low) ** share if kind == "log_uniform" else low + share * (high - low)
    return Node(repr(min(high, max(low, float(f"{drawn:.4g}")))), space.origin)


def _seeds(seeds: Node | None, written: WrittenExperiment, findings: Findings) -> Iterator[list[Settings]]:
    if seeds is None:
        return
    given, args = _numbers(seeds), written.section("args")
    listed = list(range(given)) if type(given) is int and given <= MOST_RUNS else given
    if not (isinstance(listed, list) and listed and all(type(each) is int for each in listed)):
        findings.add(
            ("sweep", "seeds"), "sweep.seeds must be a count, or a list of whole numbers", "write seeds: [1, 2, 3]"
        )
        return
    takes_flags = (written.section("script") or written.section("module")) and not (
        args and isinstance(args.value, list)
    )
    key = "args.seed" if takes_flags else "training.seed"
    if (task := written.section("task")) and task.text == GENERATE_TASK:
        key = "generation.seed"
    yield [{key: Node(str(each), seeds.origin)} for each in listed]


def _check_keys(axes: list[list[Settings]], written: WrittenExperiment, findings: Findings) -> None:
    seen: set[str] = set()
    for axis in axes:
        keys = {key: node for settings in axis for key, node in settings.items()}
        for key, node in keys.items():
            fixed = written.root.find(*key.split("."))
            if key.partition(".")[0] in _SHARED:
                findings.add_at(node, f"the runs of a sweep share their {key}", "submit one sweep for each")
            elif key in seen:
                findings.add_at(node, f"this sweep varies {key} twice", "remove one")
            elif fixed and fixed.origin.where == compose.COMMAND_LINE:
                findings.add_at(
                    fixed, f"{key} is varied by the sweep", f"write sweep.grid.{key}=[…] to change its values"
                )
        seen.update(keys)
