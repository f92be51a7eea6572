"""The launch that a rerun repeats, and what is found to differ from it."""

import dataclasses
import os
import stat
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.errors import Problem, refuse
from jobctl.core.reconcile.pipelines import INHERITED
from jobctl.core.store import facts, files, placeholders, spec
from jobctl.core.store.export_archive import Source, stays_inside
from jobctl.core.store.facts import Facts
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec
from jobctl.login.snapshot import archives, readers
from jobctl.login.snapshot.archives import Archive, Member

INPUTS = "inputs"  # in a rerun's storage: what was unpacked or linked for it


@dataclass(frozen=True)
class Difference:
    kind: str  # packages | jobctl | model | data | code | settings | history
    name: str
    detail: str
    held: bool = False  # the rerun uses what was recorded all the same


@dataclass(frozen=True)
class Original:
    source: Source
    facts: Facts  # with the spec of that launch
    launch: Json  # its launch.json

    @classmethod
    def of(cls, source: Source, launch: int | None = None) -> "Original":
        try:
            found = facts.read(source.run)
        except files.MISREAD as error:
            raise files.damaged(f"the record in {source.run.dir} is damaged ({error!r})") from None
        if launch is not None and launch != found.launch:
            if not 1 <= launch < found.launch:
                raise refuse(f"{source.run.id} has no launch {launch}", f"its last is {found.launch}")
            found = dataclasses.replace(found, launch=launch, spec=spec.read(source.run, launch))
        return cls(source, found, source.run.read_launch(found.launch))

    @property
    def run(self) -> Run:
        return self.source.run

    @property
    def spec(self) -> JobSpec:
        return self.facts.spec

    @property
    def experiment(self) -> Json:
        found: Json = placeholders.from_stored(self.launch["experiment"], {})
        return found

    @property
    def origin(self) -> Json:
        """A pipeline's stage learns whose weights it takes only when it starts."""
        return self.run.identity.origin | (files.read_json(self.run.dir / INHERITED) or {})

    @property
    def began_at(self) -> float:
        """When it last loaded its model, and did not go on from a checkpoint."""
        fresh = [
            each for each in self.facts.attempts if each.launch <= self.facts.launch and not each.resumed_from_step
        ]
        return float(fresh[-1].started_at if fresh else self.launch["at"])

    @property
    def is_archive(self) -> bool:
        return self.source.archive is not None

    @property
    def is_private(self) -> bool:
        """Whether its code or data is not for everybody to read."""
        if self.source.archive:
            return not os.stat(str(self.source.archive.filename)).st_mode & stat.S_IROTH
        names = [self.spec.code.snapshot, *(file.snapshot for file in self.spec.data_files())]
        return any(archives.mode_of(name) != readers.ANYONE for name in names if name)

    def snapshot(self, name: str | None) -> Archive | None:
        """None if it is gone. Its name is checked against its content, since other runs will share it."""
        path = self.run.snapshot(name or "-")
        if not path.is_file():
            return None
        try:
            with zipfile.ZipFile(path) as packed:
                members = [
                    Member(each.filename, packed.read(each), each.external_attr >> 16) for each in packed.infolist()
                ]
        except (zipfile.BadZipFile, zlib.error):
            members = []
        found = archives.of(path.name.partition("-")[0], members)
        if not str(name).startswith(found.name.removesuffix(".zip")) or not _unpacks_safely(members):
            raise refuse(f"the snapshot {name} of {self.run.id} is damaged", "restore it from a backup or an export")
        return dataclasses.replace(found, name=str(name))


def _unpacks_safely(members: list[Member]) -> bool:
    names = {member.name for member in members}
    links = tuple(f"{member.name}/" for member in members if stat.S_ISLNK(member.mode))
    return len(names) == len(members) and all(stays_inside(name) and not name.startswith(links) for name in names)


@dataclass
class Draft:
    """A rerun as it is being worked out."""

    original: Original
    keys: set[str]  # that the user overrides
    staging: Path  # becomes inputs/ in the new run's storage
    force: bool
    overrides: list[str] = field(default_factory=list)  # ours, which come before the user's
    differences: list[Difference] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def replaces(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{each}.") for each in self.keys)

    def touches(self, key: str) -> bool:
        return self.replaces(key) or any(each.startswith(f"{key}.") for each in self.keys)

    def set(self, key: str, value: str | os.PathLike[str] | None) -> None:
        self.overrides.append(f"{key}={'null' if value is None else placeholders.to_stored(os.fspath(value))}")

    def differs(self, kind: str, name: str, detail: str, *, held: bool = False) -> None:
        self.differences.append(Difference(kind, name, detail, held))

    def lacks(self, cause: str, remedy: str) -> None:
        self.problems.append(Problem("", cause, remedy))
