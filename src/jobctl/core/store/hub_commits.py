"""The commit at which a run takes each model, tokenizer and dataset from the hub.

`submit` pins them in the spec. Where the hub did not answer it, the first job records what it finds.
"""

import os
from pathlib import Path
from typing import NamedTuple

from jobctl.core.store import files
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataSource, JobSpec


class Repository(NamedTuple):
    kind: str  # model | dataset; a tokenizer lies in a model's
    name: str
    revision: str | None = None

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.name}@{self.revision or ''}"

    @property
    def may_move(self) -> bool:
        """On the hub, and not named by a commit."""
        revision = self.revision or ""
        is_commit = len(revision) == 40 and set(revision) <= set("0123456789abcdef")
        return bool(self.name) and not (os.path.isabs(self.name) or is_commit)


def of_source(source: DataSource) -> Repository:
    return Repository("dataset", "" if source.files else source.name, source.revision)


def of_model(spec: JobSpec) -> Repository:
    return Repository("model", spec.model.get("name") or "", spec.model.get("revision"))


def of_tokenizer(spec: JobSpec) -> Repository:
    return Repository("model", spec.model.get("tokenizer_path") or "")


def recorded(run: Run, launch: int, spec: JobSpec, repository: Repository) -> str | None:
    return spec.commits.get(repository.key) or found_by_job(run, range(launch, 0, -1), spec, repository)


def found_by_job(run: Run, launches: range, spec: JobSpec, repository: Repository) -> str | None:
    records = (files.read_json(_path(run, launch, spec, repository)) for launch in launches)
    return next((record["revision"] for record in records if record), None)


def write_found(run: Run, launch: int, spec: JobSpec, repository: Repository, commit: str | None) -> None:
    files.write_json(_path(run, launch, spec, repository), {"revision": commit})


def _path(run: Run, launch: int, spec: JobSpec, repository: Repository) -> Path:
    if repository == of_model(spec):
        return run.launch_dir(launch) / "model.json"
    name = f"{repository.name}@{repository.revision or ''}.json".replace("/", "--")
    return run.launch_dir(launch) / f"{repository.kind}s" / name
