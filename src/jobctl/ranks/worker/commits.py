"""Holds a rank to the run's commits on the hub."""

import dataclasses
import os
from pathlib import Path

import huggingface_hub

from jobctl.core.debug_log import passing_over
from jobctl.core.store import hub_commits
from jobctl.core.store.files import Json
from jobctl.core.store.hub_commits import Repository
from jobctl.core.store.prefetched import Wanted
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import prefetch, ranks

_TIMEOUT_S = 30


def model_settings(context: RankContext) -> Json:
    spec = context.spec
    model = hub_commits.of_model(spec)
    revision = _revision(context, model)
    is_first_start = context.resume_from is None and context.eval_step is None
    if is_first_start and model.name and not os.path.isabs(model.name):
        kind = "tokenizer" if spec.model["from_scratch"] else "model"
        ranks.on_first(lambda: _download(Wanted(kind, model.name, revision)))
    return spec.model | {
        "revision": revision,
        "tokenizer_revision": _revision(context, hub_commits.of_tokenizer(spec)),
        "commits": spec.commits,
    }


def spec_with_pinned_data(context: RankContext) -> JobSpec:
    def held(source: DataSource) -> DataSource:
        return dataclasses.replace(source, revision=_revision(context, hub_commits.of_source(source)))

    spec = context.spec
    return dataclasses.replace(
        spec,
        train_data=list(map(held, spec.train_data)),
        eval_data={name: list(map(held, sources)) for name, sources in spec.eval_data.items()},
    )


def _download(wanted: Wanted) -> None:
    """Once, and not by every rank at the same time, which the hub answers with 429."""
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        with passing_over(Exception):  # loading it will find it in the cache, or say what is wrong
            prefetch.download_model(wanted)


def _revision(context: RankContext, repository: Repository) -> str | None:
    if not repository.may_move:
        return repository.revision
    pinned = context.spec.commits.get(repository.key)
    return pinned or ranks.on_first(lambda: _find(context, repository)) or repository.revision


def _find(context: RankContext, repository: Repository) -> str | None:
    """A launch that begins at step 0 asks again, since the data may have been mended."""
    run, launch, spec = context.run, context.launch, context.spec
    goes_on = context.resumed_step > 0 or context.eval_step is not None
    launches = range(launch, 0 if goes_on else launch - 1, -1)
    if known := hub_commits.found_by_job(run, launches, spec, repository):
        return known
    commit = _ask(repository)
    hub_commits.write_found(run, launch, spec, repository, commit)
    return commit


def _ask(repository: Repository) -> str | None:
    kind, name, revision = repository
    with passing_over(Exception):  # loading it will find it in the cache, or say what is wrong
        return str(huggingface_hub.repo_info(name, repo_type=kind, revision=revision, timeout=_TIMEOUT_S).sha)
    cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision) if kind == "model" else None
    return Path(cached).parent.name if isinstance(cached, str) else None
