"""HOME/groups/ID/: a sweep or a pipeline. Its members are runs like any other."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import files, homes, jobs
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run

SWEEP = "sweep"
PIPELINE = "pipeline"
_ARRAY = "array.json"


@dataclass(frozen=True)
class Group:
    """group.json, which never changes."""

    id: str
    name: str
    kind: str
    user: str
    created_at: float
    file: str


@dataclass(frozen=True)
class Member:
    """One run of a group."""

    run: str
    key: str  # a stage's name, or a digest of what the run trains
    shape: str = ""  # members of one shape can share a job array


class Roster(NamedTuple):
    """One submission of the group. It is written before its runs, so that none can be lost."""

    members: list[Member]  # in the order in which they start
    max_parallel: int | None = None


@dataclass(frozen=True)
class Array:
    """A job array of a sweep. It is written before sbatch is called, and again with its answer."""

    key: str
    name: str
    runs: list[str]  # by task number
    gpus: int
    submitted_at: float
    host: str
    pid: int
    job_id: str | None = None
    cluster: str | None = None


class GroupDir(NamedTuple):
    """A group in its folder."""

    dir: Path
    identity: Group

    @property
    def id(self) -> str:
        return self.identity.id

    @property
    def home(self) -> Path:
        return self.dir.parent.parent

    def roster(self) -> Roster:
        """The members of all its submissions. A later run takes the place of an earlier one with its key."""
        by_key: dict[str, Member] = {}
        latest: Json = {}
        for number in files.numbers_in(self.dir / "rosters"):
            latest = files.read_json(self.dir / "rosters" / str(number)) or latest
            for stored in latest.get("members", []):
                by_key[stored["key"]] = files.build(Member, stored)
        return Roster(list(by_key.values()), latest.get("max_parallel"))

    def all_run_ids(self) -> set[str]:
        """Also of the runs whose place a later one has taken."""
        run_ids = set()
        for number in files.numbers_in(self.dir / "rosters"):
            stored = files.read_mapping(self.dir / "rosters" / str(number))
            run_ids |= {member["run"] for member in stored.get("members", [])}
        return run_ids

    def add(self, roster: Roster) -> None:
        number = max(files.numbers_in(self.dir / "rosters"), default=0) + 1
        stored = {"members": [vars(member) for member in roster.members], "max_parallel": roster.max_parallel}
        files.write_json(self.dir / "rosters" / str(number), stored)

    def run(self, run_id: str) -> Run | None:
        """None if its submission was cut short, or it has been deleted."""
        with passing_over(InputError):
            return Run.open(self.home / "runs" / run_id)
        return None

    def runs(self) -> list[Run]:
        """The members that exist, oldest first."""
        runs = []
        for run_id in sorted(member.run for member in self.roster().members):
            run = self.run(run_id)
            if run:
                runs.append(run)
        return runs

    def array_dir(self, key: str) -> Path:
        return self.dir / "arrays" / key.split("-")[1]

    def arrays(self) -> list[Array]:
        folder = self.dir / "arrays"
        return files.read_each_as(Array, [folder / str(number) / _ARRAY for number in files.numbers_in(folder)])

    def new_array_key(self) -> str:
        number = max(files.numbers_in(self.dir / "arrays"), default=0) + 1
        return f"array-{number}-{os.urandom(3).hex()}"

    def read_array(self, key: str) -> Array | None:
        """None if the array was given up for lost, even if another has its number now."""
        array = files.read_as(Array, self.array_dir(key) / _ARRAY)
        if array is None or array.key != key:
            return None
        return array

    def write_array(self, array: Array) -> None:
        files.write_json(self.array_dir(array.key) / _ARRAY, array)

    def create_array(self, array: Array, runs: list[Run], job_key: str) -> bool:
        """Makes the array's folder, with a link to each task's log. False if another process has taken its number."""
        folder = self.array_dir(array.key)
        draft = files.aside(folder)
        files.write_json(draft / _ARRAY, array)
        for task, run in enumerate(runs):
            run.jobs_dir.mkdir(exist_ok=True)
            os.symlink(jobs.log_path(run, job_key), f"{draft}/{task}")
        try:
            draft.rename(folder)  # which fails if the folder holds files
        except OSError:
            shutil.rmtree(draft)
            return False
        return True


def group_dir(home: Path, group_id: str) -> Path:
    return home / "groups" / group_id


def create(home: Path, identity: Group) -> GroupDir:
    homes.make(home)
    files.write_json(home / "groups" / identity.id / homes.GROUP_FILE, identity)
    return GroupDir(home / "groups" / identity.id, identity)


def open_group(folder: Path) -> GroupDir | None:
    with passing_over(PermissionError, *files.MISREAD):  # a colleague's private one, or a damaged one
        identity = files.read_as(Group, folder / homes.GROUP_FILE)
        if identity:
            return GroupDir(folder, identity)
    return None


def group_of(run: Run) -> GroupDir | None:
    if not run.group_id:
        return None
    return open_group(run.home / "groups" / run.group_id)


def newest_first(searched: list[Path]) -> Iterator[GroupDir]:
    ids_and_homes = []
    for home in searched:
        ids_and_homes += [(group_id, home) for group_id in files.names_in(home / "groups")]
    for group_id, home in sorted(ids_and_homes, reverse=True):
        group = open_group(home / "groups" / group_id)
        if group:
            yield group
