"""The version that each input is held to: a commit on the hub, or the files of a local model as they are now."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.locations import HubRepo, LocalPath, is_on_hub, location_of
from jobctl.core.store import files, in_place, prefetched
from jobctl.core.store.hub_commits import Repository
from jobctl.core.store.prefetched import Download, Pin
from jobctl.core.store.spec import DataFile, DataSource
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.schema import Source
from jobctl.login.config.sources import folders_of_stages
from jobctl.login.jobspec import site


def on_the_hub(loaded: LoadedExperiment) -> list[Download]:
    """Each model, tokenizer and dataset that the experiment takes from there."""
    model = loaded.experiment.model
    wanted = []
    if isinstance(model.location, HubRepo):
        kind = "tokenizer" if model.from_scratch else "model"
        wanted.append(Download(kind, model.location.name, model.revision))
    if isinstance(model.tokenizer_location, HubRepo):
        wanted.append(Download("tokenizer", model.tokenizer_location.name))
    for source in loaded.inputs.sources():
        if is_on_hub(source.name):
            wanted.append(_as_wanted(source))
    return list(dict.fromkeys(wanted))


def prefetched_for(loaded: LoadedExperiment, home: Path) -> dict[Download, Pin | None]:
    return {wanted: prefetched.read(home, wanted) for wanted in on_the_hub(loaded)}


def as_prefetched(loaded: LoadedExperiment, pins: dict[Download, Pin | None]) -> LoadedExperiment:
    """The experiment, with the commits that `prefetch` has downloaded as its revisions."""
    if not any(pins.values()):
        return loaded
    model = loaded.experiment.model
    for wanted, pin in pins.items():
        if pin and wanted.kind != "dataset" and wanted.name == model.name:
            model = model.updated(revision=pin.revision)
        if pin and wanted.revision != pin.revision:
            loaded.findings.notes.append(f"{pin.name} is taken as it was prefetched, at {pin.revision[:12]}")

    def from_its_download(source: DataSource) -> DataSource:
        pin = pins.get(_as_wanted(source))
        if pin is None:
            return source
        return dataclasses.replace(source, revision=pin.revision, options=source.options | {"saved": pin.path})

    return with_pinned_sources(loaded.with_experiment(model=model), from_its_download)


def with_pinned_sources(loaded: LoadedExperiment, pinned: Callable[[DataSource], DataSource]) -> LoadedExperiment:
    """Each source is replaced, and the experiment states its new revision."""
    data = loaded.experiment.data
    before = loaded.inputs
    after = before.with_each_source(pinned)
    key = "train" if data.train else "prompts"
    inputs = _with_revisions(data.inputs, before.train_data, after.train_data)
    sets = {}
    for name, sources in data.eval.items():
        sets[name] = _with_revisions(sources, before.eval_data.get(name, []), after.eval_data.get(name, []))
    loaded = loaded.with_experiment(data=data.updated(**{key: inputs}, eval=sets))
    return dataclasses.replace(loaded, inputs=after)


def _with_revisions(written: list[Source], before: list[DataSource], after: list[DataSource]) -> list[Source]:
    sources = list(written)
    for index, (source, old, new) in enumerate(zip(written, before, after, strict=False)):
        if new is not old:
            sources[index] = source.updated(revision=new.revision)
    return sources


def commits(loaded: LoadedExperiment, hub: Hub, known: dict[str, str]) -> dict[str, str]:
    """By each repository's key. `known` are those of the run that this one goes on with, or repeats."""
    pinned = dict(known)
    if loaded.is_script or loaded.findings.problems:
        return pinned

    def pin(repository: Repository) -> None:
        commit = known.get(repository.key)
        if repository.may_move and commit is None:
            commit = _commit_now(hub, repository, _is_offline(loaded))
        if commit:
            pinned[repository.key] = commit
            hub.hold(repository.name, repository.revision, commit, repository.kind)

    for wanted in on_the_hub(loaded):
        kind = "dataset" if wanted.kind == "dataset" else "model"
        pin(Repository(kind, wanted.name, wanted.revision))
    base = _base_of_adapter(loaded, hub)
    if base:
        pin(base)
    return pinned


def model_files(loaded: LoadedExperiment) -> list[DataFile]:
    """Those of a local model, its tokenizer, and the base model of a local adapter."""
    if loaded.is_script:
        return []
    folders = loaded.experiment.model.local_folders
    adapter = folders and files.read_json(Path(folders[0], "adapter_config.json"))
    if adapter:
        base = location_of(adapter.get("base_model_name_or_path"))
        if isinstance(base, LocalPath):
            folders.append(base.path)
    stamps = []
    for folder in dict.fromkeys(folders):
        if not folder.startswith(folders_of_stages(loaded.inputs.made_later)):
            stamps += in_place.files_of_model(folder)
    return stamps


def _commit_now(hub: Hub, repository: Repository, is_offline: bool) -> str | None:
    """Nodes that are offline can have only what has been downloaded."""
    if not is_offline:
        commit = hub.commit_of(repository.name, repository.revision, repository.kind)
        if commit:
            return commit
    if repository.kind == "dataset":
        return None
    downloaded = hub.snapshot(repository.name, repository.revision)
    return downloaded.name if downloaded else None


def _is_offline(loaded: LoadedExperiment) -> bool:
    return site.variables(loaded, None).get("HF_HUB_OFFLINE", "0").lower() not in ("", "0", "false")


def _base_of_adapter(loaded: LoadedExperiment, hub: Hub) -> Repository | None:
    model = loaded.experiment.model
    if not (model.name and isinstance(model.location, LocalPath | HubRepo)):
        return None
    with passing_over(Denied, Unanswered, *files.MISREAD, RecursionError):  # the checks report these
        if hub.read(model.name, model.revision, "config.json") is None:
            adapter = json.loads(hub.read(model.name, model.revision, "adapter_config.json") or b"")
            return Repository("model", adapter["base_model_name_or_path"], adapter.get("revision"))
    return None


def _as_wanted(source: DataSource) -> Download:
    return Download("dataset", source.name, source.revision, source.config, source.split)
