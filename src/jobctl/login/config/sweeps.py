"""`sweep:` → the settings of each run. It is the product of the grid, the variants, the draws and the seeds."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jobctl.core.catalog import GENERATE_TASK
from jobctl.login.config import compose, draws
from jobctl.login.config.document import KeyPath, Node
from jobctl.login.config.draws import Distribution, numbers_in
from jobctl.login.config.findings import Findings, dotted
from jobctl.login.config.interpolation import interpolate
from jobctl.login.config.schema import Sweep
from jobctl.login.config.validation import validate
from jobctl.login.config.written import WrittenExperiment

MOST_RUNS = 10_000
_SPACES = ("grid", "variants", "random", "seeds")
_SHARED = ("sweep", "stages", "extends", "cluster", "backend")
_GRID = "{training.learning_rate: [1e-5, 2e-5]}"
_RANDOM = "{count: 8, training.learning_rate: {log_uniform: [1e-6, 1e-4]}}"
Settings = dict[str, Node]  # by dotted key
Axis = list[Settings]  # of which each run takes one


class Point(NamedTuple):
    """One run of a sweep."""

    written: WrittenExperiment
    settings: dict[str, Any]


class ExpandedSweep(NamedTuple):
    rules: Sweep
    points: Iterator[Point]


def expand(written: WrittenExperiment) -> ExpandedSweep:
    """The size is known, and refused, before any run is worked out."""
    section = written.root.entries.pop("sweep")
    written.secrets.begin_group(written.root)
    findings = Findings(Node({"sweep": section}, section.origin), written.problems, [])
    rules = _read_rules(section, findings, written)
    axes = [
        *_grid_axes(section.given("grid"), findings),
        *_variant_axes(section.given("variants"), findings),
        *_random_axes(section.given("random"), rules.seed, findings),
        *_seed_axes(section.given("seeds"), written, findings),
    ]
    if not axes and not findings.problems:
        findings.add(("sweep",), "this sweep varies nothing", f"add grid: {_GRID}")
    size = math.prod(map(len, axes))
    if size > MOST_RUNS:
        cause = f"this sweep has {size:,} runs, and the most is {MOST_RUNS:,}"
        findings.add(("sweep",), cause, "draw from it with sweep.random")
    _check_keys(axes, written, findings)
    findings.raise_if_any()
    return ExpandedSweep(rules, (_point(written, choices) for choices in itertools.product(*axes)))


def _read_rules(section: Node, findings: Findings, written: WrittenExperiment) -> Sweep:
    if not isinstance(section.value, dict):
        findings.add(("sweep",), "sweep must be a mapping", f"write sweep: {{grid: {_GRID}}}")
        return Sweep()
    # The values to be set are filled in within each run, where they may name its other keys.
    rules = Node({key: child for key, child in section.value.items() if key not in _SPACES}, section.origin)
    interpolate(Findings(Node({"sweep": rules}, section.origin), findings.problems, []), written.secrets)
    sweep: Sweep = validate(Sweep, rules, ("sweep",), findings)
    return sweep


def _point(written: WrittenExperiment, choices: tuple[Settings, ...]) -> Point:
    settings: Settings = {}
    for choice in choices:
        settings |= choice
    root = written.root.copy()
    for key, node in settings.items():
        compose.assign(root, compose.path_of(key, root), node.copy())
    written.secrets.learn_from(root)
    return Point(replace(written, root=root), {key: node.as_data() for key, node in settings.items()})


def _leaves(mapping: Node, is_leaf: Callable[[Node], bool] = lambda _: False, above: KeyPath = ()) -> Settings:
    """`a: {b: …}` and `a.b: …` are the same key, and the later counts."""
    leaves: Settings = {}
    for name, child in mapping.entries.items():
        path = (*above, name)
        if isinstance(child.value, dict) and child.value and not is_leaf(child):
            leaves |= _leaves(child, is_leaf, path)
        else:
            leaves[dotted(path)] = child
    return leaves


def _require_mapping(node: Node, key: str, example: str, findings: Findings) -> bool:
    if isinstance(node.value, dict):
        return True
    findings.add(("sweep", key), f"sweep.{key} must be a mapping", f"write {key}: {example}")
    return False


def _grid_axes(grid: Node | None, findings: Findings) -> Iterator[Axis]:
    if grid is None or not _require_mapping(grid, "grid", _GRID, findings):
        return
    for key, node in _leaves(grid).items():
        if isinstance(node.value, list) and node.value:
            yield [{key: value} for value in node.value]
        elif not node.is_null:
            findings.add_at(node, f"sweep.grid has no list of values for {key}", "write them as [a, b]")


def _variant_axes(variants: Node | None, findings: Findings) -> Iterator[Axis]:
    if variants is None:
        return
    is_list = isinstance(variants.value, list) and variants.value
    if is_list and all(isinstance(variant.value, dict) for variant in variants.items()):
        yield [_leaves(variant) for variant in variants.items()]
    else:
        example = "[{deepspeed: zero2}, {deepspeed: zero3, resources.gpus: 8}]"
        findings.add(("sweep", "variants"), "sweep.variants must be a list of mappings", f"write it like {example}")


def _random_axes(section: Node | None, seed: Any, findings: Findings) -> Iterator[Axis]:
    if section is None or not _require_mapping(section, "random", _RANDOM, findings):
        return
    spaces = _leaves(section, draws.is_distribution)
    count = _take_number(spaces, "count")
    own_seed = _take_number(spaces, "seed")
    if own_seed is not None:
        seed = own_seed
    if type(count) is not int or not 0 < count <= MOST_RUNS or not spaces:
        cause = f"sweep.random needs a count from 1 to {MOST_RUNS:,}, and keys to draw"
        findings.add(("sweep", "random", "count"), cause, f"write random: {_RANDOM}")
        return
    distributions = {key: Distribution.from_node(node) for key, node in spaces.items()}
    are_sound = [distribution.check(key, findings) for key, distribution in distributions.items()]
    if all(are_sound):
        yield [_drawn(distributions, seed, index) for index in range(count)]


def _take_number(spaces: Settings, key: str) -> Any:
    node = spaces.pop(key, None)
    return numbers_in(node) if node else None


def _drawn(distributions: dict[str, Distribution], seed: object, index: int) -> Settings:
    """Each key and run has its own seed, so that a larger count or another key leaves the earlier draws alone."""
    return {key: distribution.draw(f"{seed} {key} {index}") for key, distribution in distributions.items()}


def _seed_axes(node: Node | None, written: WrittenExperiment, findings: Findings) -> Iterator[Axis]:
    if node is None:
        return
    seeds = numbers_in(node)
    if type(seeds) is int and seeds <= MOST_RUNS:
        seeds = list(range(seeds))
    if not (isinstance(seeds, list) and seeds and all(type(seed) is int for seed in seeds)):
        cause = "sweep.seeds must be a count, or a list of whole numbers"
        findings.add(("sweep", "seeds"), cause, "write seeds: [1, 2, 3]")
        return
    key = _seed_key(written)
    yield [{key: Node(str(seed), node.origin)} for seed in seeds]


def _seed_key(written: WrittenExperiment) -> str:
    task = written.section("task")
    if task and task.text == GENERATE_TASK:
        return "generation.seed"
    args = written.section("args")
    has_listed_args = args is not None and isinstance(args.value, list)
    is_program = any(written.section(key) for key in ("command", "script", "module"))
    if is_program and not has_listed_args:
        return "args.seed"
    return "training.seed"


def _check_keys(axes: list[Axis], written: WrittenExperiment, findings: Findings) -> None:
    seen: set[str] = set()
    for axis in axes:
        varied: Settings = {}
        for settings in axis:
            varied |= settings
        for key, node in varied.items():
            fixed = written.root.find(*compose.path_of(key, written.root))
            if key.partition(".")[0] in _SHARED:
                findings.add_at(node, f"the runs of a sweep share their {key}", "submit one sweep for each")
            elif key in seen:
                findings.add_at(node, f"this sweep varies {key} twice", "remove one")
            elif fixed and fixed.origin.is_command_line:
                remedy = f"write sweep.grid.{key}=[…] to change its values"
                findings.add_at(fixed, f"{key} is varied by the sweep", remedy)
        seen.update(varied)
