"""What an experiment takes from the hub, and the commit that each part is held to."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.hub import Denied, Hub, Unanswered
from jobctl.core.store import files, prefetched
from jobctl.core.store.hub_commits import Repository
from jobctl.core.store.prefetched import Pin, Wanted
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.login.config import own_code
from jobctl.login.config.inputs import RUN_PREFIX
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec import site


def wanted_by(loaded: LoadedExperiment) -> list[Wanted]:
    model = loaded.experiment.model
    kind = "tokenizer" if model.from_scratch else "model"
    named = [Wanted(kind, model.name or "", model.revision), Wanted("tokenizer", model.tokenizer_path or "")]
    named += map(_of_source, loaded.inputs.sources())
    return [
        each
        for each in dict.fromkeys(named)
        if each.name and not (os.path.isabs(each.name) or each.name.startswith(RUN_PREFIX))
    ]


def apply(loaded: LoadedExperiment, home: Path) -> list[Pin | None]:
    """Writes the commits into the experiment. Returns the pin, if any, of each thing that it takes from the hub."""
    experiment = loaded.experiment
    pins = {wanted: prefetched.read(home, wanted) for wanted in wanted_by(loaded)}
    for wanted, pin in pins.items():
        if pin and wanted.kind != "dataset" and wanted.name == experiment.model.name:
            experiment.model.revision = pin.revision
        if pin and wanted.revision != pin.revision:
            loaded.findings.notes.append(f"{pin.name} is taken as it was prefetched, at {pin.revision[:12]}")

    def as_prefetched(source: DataSource) -> DataSource:
        if pin := pins.get(_of_source(source)):
            return dataclasses.replace(source, revision=pin.revision, options=source.options | {"saved": pin.path})
        return source

    pin_sources(loaded, as_prefetched)
    return list(pins.values())


def commits(loaded: LoadedExperiment, hub: Hub, known: dict[str, str]) -> dict[str, str]:
    """By each repository's key. `known` are those of the run that this one goes on with, or repeats."""
    found = {}

    def pin(repository: Repository) -> None:
        commit = known.get(repository.key)
        if repository.may_move and commit is None:
            commit = _commit_now(hub, repository, _is_offline(loaded))
        if commit:
            found[repository.key] = commit
            hub.hold(repository.name, repository.revision, commit, repository.kind)

    for wanted in [] if loaded.is_script or loaded.findings.problems else wanted_by(loaded):
        repository = Repository("dataset" if wanted.kind == "dataset" else "model", wanted.name, wanted.revision)
        pin(repository)
    if base := _base_of_adapter(loaded, hub):
        pin(base)
    return known | found


def _commit_now(hub: Hub, repository: Repository, is_offline: bool) -> str | None:
    """Nodes that are offline can have only what has been downloaded."""
    kind, name, revision = repository
    commit = None if is_offline else hub.commit_of(name, revision, kind)
    if commit or kind == "dataset":
        return commit
    downloaded = hub.snapshot(name, revision)
    return downloaded.name if downloaded else None


def _is_offline(loaded: LoadedExperiment) -> bool:
    return site.variables(loaded, None).get("HF_HUB_OFFLINE", "0").lower() not in ("", "0", "false")


def _base_of_adapter(loaded: LoadedExperiment, hub: Hub) -> Repository | None:
    name, revision = loaded.experiment.model.name, loaded.experiment.model.revision
    if not name or name.startswith(RUN_PREFIX) or loaded.is_script or loaded.findings.problems:
        return None
    with passing_over(Denied, Unanswered, *files.MISREAD, RecursionError):  # the checks report these
        if hub.read(name, revision, "config.json") is None:
            adapter = json.loads(hub.read(name, revision, "adapter_config.json") or b"")
            return Repository("model", adapter["base_model_name_or_path"], adapter.get("revision"))
    return None


def pin_sources(loaded: LoadedExperiment, pinned: Callable[[DataSource], DataSource]) -> None:
    """Replaces each source, and writes its revision into the experiment."""
    experiment, inputs = loaded.experiment, loaded.inputs
    sets = [(experiment.data.inputs, inputs.train_data)]
    sets += [
        (experiment.data.eval[name], sources)
        for name, sources in inputs.eval_data.items()
        if name in experiment.data.eval
    ]
    for written, sources in sets:
        for index, (as_written, source) in enumerate(zip(written, sources, strict=False)):
            if (new := pinned(source)) is not source:
                sources[index], as_written.revision = new, new.revision


def offline_if_safe(spec: JobSpec, loaded: LoadedExperiment) -> JobSpec:
    """The user's own code, a benchmark or a kernel may fetch more."""
    model, training = loaded.experiment.model, loaded.experiment.training
    fetches = (
        model.trust_remote_code or model.unsloth or model.attn_implementation or training.get("chat_template_path")
    )
    if (
        spec.program
        or own_code.named_in(loaded.experiment)
        or fetches
        or (spec.evaluating and spec.evaluating.has_benchmarks)
    ):
        return spec
    shapes = {name: getattr(spec, name) for name in ("train", "eval")}
    offline = {
        name: dataclasses.replace(shape, env=site.OFFLINE | shape.env) for name, shape in shapes.items() if shape
    }
    return dataclasses.replace(spec, **offline)


def _of_source(source: DataSource) -> Wanted:
    return Wanted("dataset", source.name, source.revision, source.config, source.split)
