"""HOME/groups/ID/: a sweep or a pipeline. Its members are runs like any other."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import files, homes
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run

SWEEP, PIPELINE = "sweep", "pipeline"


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
    run: str
    key: str  # a stage's name, or a digest of what the run trains
    shape: str = ""  # members of one shape can share a job array


@dataclass(frozen=True)
class Roster:
    """One submission of the group. It is written before its runs, so that none can be lost."""

    members: list[Member]  # in the order in which they start
    max_parallel: int | None = None


@dataclass(frozen=True)
class Array:
    """Written before sbatch is called, and again with its answer."""

    key: str
    name: str
    runs: list[str]  # by task number
    gpus: int
    submitted_at: float
    host: str
    pid: int
    job_id: str | None = None
    cluster: str | None = None


@dataclass(frozen=True)
class Campaign:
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
        """Of all its submissions. A later run takes the place of an earlier one with its key."""
        members: dict[str, Member] = {}
        stored: Json = {}
        for number in files.numbers_in(self.dir / "rosters"):
            stored = files.read_json(self.dir / "rosters" / str(number)) or stored
            members |= {each["key"]: files.build(Member, each) for each in stored.get("members", [])}
        return Roster(list(members.values()), stored.get("max_parallel"))

    def add(self, roster: Roster) -> None:
        number = max(files.numbers_in(self.dir / "rosters"), default=0) + 1
        stored = {"members": [vars(each) for each in roster.members], "max_parallel": roster.max_parallel}
        files.write_json(self.dir / "rosters" / str(number), stored)

    def run(self, run_id: str) -> Run | None:
        """None if its submission was cut short, or it has been deleted."""
        with passing_over(InputError):
            return Run.open(self.home / "runs" / run_id)
        return None

    def runs(self) -> list[Run]:
        return [run for run_id in sorted(each.run for each in self.roster().members) if (run := self.run(run_id))]

    def array_dir(self, key: str) -> Path:
        return self.dir / "arrays" / key.split("-")[1]

    def arrays(self) -> list[Array]:
        folders = (self.dir / "arrays" / str(number) for number in files.numbers_in(self.dir / "arrays"))
        return [array for folder in folders if (array := files.read_as(Array, folder / "array.json"))]


def create(home: Path, identity: Group) -> Campaign:
    homes.make(home)
    files.write_json(home / "groups" / identity.id / "group.json", identity)
    return Campaign(home / "groups" / identity.id, identity)


def at(folder: Path) -> Campaign | None:
    with passing_over(PermissionError, *files.MISREAD):  # a colleague's private one, or a damaged one
        if identity := files.read_as(Group, folder / "group.json"):
            return Campaign(folder, identity)
    return None


def of(run: Run) -> Campaign | None:
    return at(run.home / "groups" / run.group_id) if run.group_id else None


def newest_first(searched: list[Path]) -> Iterator[Campaign]:
    found = [(name, home) for home in searched for name in files.names_in(home / "groups")]
    return filter(None, (at(home / "groups" / name) for name, home in sorted(found, reverse=True)))
