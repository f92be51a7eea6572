"""Holds a rank to the run's commits on the hub."""

import dataclasses

import huggingface_hub

from jobctl.core.debug_log import passing_over
from jobctl.core.locations import is_on_hub
from jobctl.core.store import hub_commits
from jobctl.core.store.files import Json
from jobctl.core.store.hub_commits import Repository
from jobctl.core.store.prefetched import Download
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import models, prefetch, ranks

_TIMEOUT_S = 30


def model_settings(context: RankContext) -> Json:
    """The spec's `model`, with the revisions pinned to commits."""
    spec = context.spec
    model = hub_commits.model_repository(spec)
    revision = _revision(context, model)
    is_first_start = context.resume_from is None and context.eval_step is None
    if is_first_start and is_on_hub(model.name):
        kind = "tokenizer" if spec.model["from_scratch"] else "model"
        ranks.on_first(lambda: _download(Download(kind, model.name, revision)))
    return spec.model | {
        "revision": revision,
        "tokenizer_revision": _revision(context, hub_commits.tokenizer_repository(spec)),
        "commits": spec.commits,
    }


def spec_with_pinned_data(context: RankContext) -> JobSpec:
    def pinned(source: DataSource) -> DataSource:
        return dataclasses.replace(source, revision=_revision(context, hub_commits.source_repository(source)))

    train_data = [pinned(source) for source in context.spec.train_data]
    eval_data = {}
    for name, sources in context.spec.eval_data.items():
        eval_data[name] = [pinned(source) for source in sources]
    return dataclasses.replace(context.spec, train_data=train_data, eval_data=eval_data)


def _download(wanted: Download) -> None:
    """Call on one rank. The hub answers with 429 if all download at the same time."""
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        with passing_over(Exception):  # loading it will find it in the cache, or say what is wrong
            prefetch.download_model(wanted)


def _revision(context: RankContext, repository: Repository) -> str | None:
    if not repository.may_move:
        return repository.revision
    pinned = context.spec.commits.get(repository.key)
    if pinned:
        return pinned
    commit = ranks.on_first(lambda: _find_commit(context, repository))
    return commit or repository.revision


def _find_commit(context: RankContext, repository: Repository) -> str | None:
    """The commit that an earlier job of the run has recorded, or else the hub's answer, which it records."""
    goes_on = context.resumed_step > 0 or context.eval_step is not None
    # A launch that begins at step 0 asks again, since the data may have been mended.
    oldest_launch = 1 if goes_on else context.launch
    newest_first = range(context.launch, oldest_launch - 1, -1)
    recorded = hub_commits.found_by_job(context.run, newest_first, context.spec, repository)
    if recorded:
        return recorded
    commit = _ask_hub(repository)
    hub_commits.write_found(context.run, context.launch, context.spec, repository, commit)
    return commit


def _ask_hub(repository: Repository) -> str | None:
    kind, name, revision = repository
    with passing_over(Exception):  # loading it will find it in the cache, or say what is wrong
        return str(huggingface_hub.repo_info(name, repo_type=kind, revision=revision, timeout=_TIMEOUT_S).sha)
    if kind != "model":
        return None
    return models.cached_commit(name, revision)
