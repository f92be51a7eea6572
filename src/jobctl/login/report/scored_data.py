"""The data that a run's score comes from, so that scores from different data are not taken for comparable."""

import hashlib
import json
import os
from typing import NamedTuple

from jobctl.core.data.holdout import HOLDOUT
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import hub_commits
from jobctl.core.store import spec as specs
from jobctl.core.store.facts import Facts
from jobctl.core.store.spec import DataSource, JobSpec

_OF_BENCHMARKS_DATA = ("limit", "num_fewshot")


class ScoredData(NamedTuple):
    words: str
    id: str  # of its content, so that a copy of a file is the same data


def behind(metric: str, facts: Facts) -> ScoredData | None:
    spec = _spec_that_gave(metric, facts)
    rule = spec.evaluating
    if rule is None:
        return None
    origin = metric.removeprefix(rule.prefix).partition("/")[0]  # a set or a benchmark, unless there is a lone set
    if origin in rule.commands:
        return _scored_data(f"the command {origin}", rule.commands[origin])
    if rule.lm_eval and origin in rule.lm_eval.get("tasks", []):
        settings = {key: value for key, value in rule.lm_eval.items() if key in _OF_BENCHMARKS_DATA}
        return _scored_data(f"the benchmark {origin}", sorted(settings.items()))
    sets = spec.eval_data
    if origin in sets:
        sets = {origin: sets[origin]}
    elif origin == HOLDOUT:
        sets = {}
    sources = [source for of_set in sets.values() for source in of_set]
    names = [os.path.basename(source.name) for source in sources]
    content: list[object] = [_content_of(source, facts) for source in sources]
    held_out = spec.data.get("holdout")
    if held_out and origin not in spec.eval_data:
        names.append(f"rows held out of {', '.join(os.path.basename(source.name) for source in spec.train_data)}")
        content += [held_out, *(_content_of(source, facts) for source in spec.train_data)]
    words = ", ".join(names) or "its own evaluation"
    if rule.max_samples:
        words += f" (at most {rule.max_samples} rows)"
    return _scored_data(words, [content, rule.max_samples])


def _spec_that_gave(metric: str, facts: Facts) -> JobSpec:
    """An `eval` on other data puts a prefix before the names of its scores."""
    for amendment in facts.run.amendments():
        with passing_over(InputError, OSError):
            amended = specs.read(facts.run, facts.launch, amendment)
            if amended.evaluating and amended.evaluating.prefix and metric.startswith(amended.evaluating.prefix):
                return amended
    return facts.spec


def _content_of(source: DataSource, facts: Facts) -> object:
    if source.files:
        files = [file.sha256 or [file.path, file.size_bytes, file.modified_at] for file in source.files]
        return [files, source.fraction]
    commit = facts.commit_of(hub_commits.source_repository(source))
    return [source.name, source.config, source.split, commit, source.fraction]


def _scored_data(words: str, content: object) -> ScoredData:
    return ScoredData(words, hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8])
