"""The commit at which a run takes each model, tokenizer and dataset from the hub.

`submit` pins them in the spec. Where the hub did not answer it, the first job records what it finds.
"""

from pathlib import Path
from typing import NamedTuple

from jobctl.core.locations import is_on_hub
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
        return is_on_hub(self.name) and not is_commit


def source_repository(source: DataSource) -> Repository:
    if source.files:  # they are local, so it has no name on the hub
        return Repository("dataset", "", source.revision)
    return Repository("dataset", source.name, source.revision)


def model_repository(spec: JobSpec) -> Repository:
    return Repository("model", spec.model.get("name") or "", spec.model.get("revision"))


def tokenizer_repository(spec: JobSpec) -> Repository:
    return Repository("model", spec.model.get("tokenizer_path") or "")


def recorded(run: Run, launch: int, spec: JobSpec, repository: Repository) -> str | None:
    """The commit that the spec pins, or else the one that the latest job found."""
    return spec.commits.get(repository.key) or found_by_job(run, range(launch, 0, -1), spec, repository)


def found_by_job(run: Run, launches: range, spec: JobSpec, repository: Repository) -> str | None:
    """The commit that a job recorded, in the first of these launches that has a record."""
    for launch in launches:
        record = files.read_json(_path(run, launch, spec, repository))
        if record:
            commit: str | None = record["revision"]
            return commit
    return None


def write_found(run: Run, launch: int, spec: JobSpec, repository: Repository, commit: str | None) -> None:
    files.write_json(_path(run, launch, spec, repository), {"revision": commit})


def _path(run: Run, launch: int, spec: JobSpec, repository: Repository) -> Path:
    if repository == model_repository(spec):
        return run.launch_dir(launch) / "model.json"
    name = f"{repository.name}@{repository.revision or ''}.json".replace("/", "--")
    return run.launch_dir(launch) / f"{repository.kind}s" / name
