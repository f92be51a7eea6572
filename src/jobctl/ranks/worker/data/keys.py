"""What shapes a table on the shelf. Too little here makes a run train on another's data, and say nothing."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import time
from typing import Any

from jobctl.core.catalog import ARGUMENTS_THAT_SHAPE_ROWS
from jobctl.core.data.recipe import Recipe
from jobctl.core.store.spec import DataSource
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker.data import pieces
from jobctl.ranks.worker.data.pieces import Survey
from jobctl.ranks.worker.data.workshop import Key

_LIBRARIES = "datasets pyarrow transformers tokenizers trl jinja2 numpy sentencepiece tiktoken mistral-common"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OPTIONS_OF_THE_MIX = ("weight", "late")


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def of_content(source: DataSource, surveys: list[Survey]) -> Key:
    """The source's records as they are stored, wherever its files lie."""
    options = {name: value for name, value in source.options.items() if name not in _OPTIONS_OF_THE_MIX}
    if not source.files:
        is_pinned = _COMMIT.fullmatch(source.revision or "") is not None
        return Key([source.name, source.config, source.split, source.revision, options], is_pinned)
    formats = [pieces.format_in(source, file) for file in source.files]
    return Key([[survey.sha256 for survey in surveys], formats, options])


def of_reading(recipe: Recipe) -> Any:
    """The recipe has a say in how a table's header is read, too."""
    return [repr(recipe.rules), list(recipe.columns.items()), repr(recipe.steps), library_versions()]


def of_conforming(context: RankContext, source: DataSource, recipe: Recipe) -> Any:
    spec = context.spec
    inputs: list[Any] = [sorted(recipe.labels or []), [spec.training.get(name) for name in ARGUMENTS_THAT_SHAPE_ROWS]]
    if recipe.rules.model.takes_images:  # a row has its images' whole paths, and the processor its own template
        inputs += [[os.path.dirname(file.path) for file in source.files], spec.model["name"], spec.commits]
    if recipe.runs_own_code:
        inputs.append(_of_own_code(context))
    return inputs


def _of_own_code(context: RankContext) -> Any:
    """The user's function may read any file or variable, so only runs that were submitted together share its rows."""
    run = context.run
    spec = context.spec
    submission = [run.group_id or run.id, context.launch, spec.code.taken_at, run.earlier_stage_ids]
    return [submission, spec.code.snapshot, spec.train.env, bool(spec.data.get("parallel_preprocess"))]


def day_if_dated(context: RankContext, template: str | None) -> str | None:
    """The day of the launch, if the chat template writes the date into its text."""
    if "strftime_now" not in (template or ""):
        return None
    return time.strftime("%Y-%m-%d", time.localtime(context.run.read_launch(context.launch)["at"]))
