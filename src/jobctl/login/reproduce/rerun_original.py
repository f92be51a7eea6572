"""The launch that a rerun repeats, and what is found to differ from it."""

import dataclasses
import os
import stat
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.errors import Problem, refuse
from jobctl.core.store import facts, files, hub_commits, placeholders, spec
from jobctl.core.store.attempts import Attempt
from jobctl.core.store.export_archive import Source, stays_inside
from jobctl.core.store.facts import Facts
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run, current_user
from jobctl.core.store.spec import JobSpec
from jobctl.login.config.compose import Setting
from jobctl.login.config.keys import is_within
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
    """The launch that is repeated."""

    source: Source
    facts: Facts  # with the spec of that launch
    launch: Json  # its launch.json

    @classmethod
    def read(cls, source: Source, launch: int | None = None) -> "Original":
        try:
            recorded = facts.read(source.run)
        except files.MISREAD as error:
            raise files.damaged(f"the record in {source.run.dir} is damaged ({error!r})") from None
        if launch is not None and launch != recorded.launch:
            if not 1 <= launch < recorded.launch:
                raise refuse(f"{source.run.id} has no launch {launch}", f"its last is {recorded.launch}")
            recorded = dataclasses.replace(recorded, launch=launch, spec=spec.read(source.run, launch))
        return cls(source, recorded, source.run.read_launch(recorded.launch))

    @property
    def run(self) -> Run:
        return self.source.run

    @property
    def spec(self) -> JobSpec:
        return self.facts.spec

    @property
    def experiment(self) -> Json:
        experiment: Json = placeholders.from_stored(self.launch["experiment"], {})
        return experiment

    @property
    def origin(self) -> Json:
        """The run's origin. A pipeline's stage learns whose weights it takes only when it starts."""
        return self.run.identity.origin | (files.read_json(self.run.inherited_file) or {})

    @property
    def attempts(self) -> list[Attempt]:
        """The attempts up to the end of this launch."""
        return [attempt for attempt in self.facts.attempts if attempt.launch <= self.facts.launch]

    @property
    def began_at(self) -> float:
        """When it last loaded its model, and did not go on from a checkpoint."""
        for attempt in reversed(self.attempts):
            if not attempt.resumed_from_step:
                return attempt.started_at
        return float(self.launch["at"])

    @property
    def model_commit(self) -> str | None:
        return self.facts.commit_of(hub_commits.model_repository(self.spec))

    @property
    def profile_path(self) -> Path:
        return self.run.profile_file(self.facts.launch)

    @property
    def is_archive(self) -> bool:
        return self.source.archive is not None

    @property
    def is_colleagues(self) -> bool:
        return self.run.identity.user != current_user()

    @property
    def words_for_missing(self) -> str:
        """The words for an input that cannot be read. An archive's inputs may never have been on this machine."""
        if self.is_archive:
            return "is not here"
        return "is gone, or cannot be read"

    @property
    def is_private(self) -> bool:
        """Whether its code or data is not for everybody to read."""
        if self.source.archive:
            return not os.stat(str(self.source.archive.filename)).st_mode & stat.S_IROTH
        names = [self.spec.code.snapshot, *(file.snapshot for file in self.spec.data_files())]
        return any(archives.mode_of(name) != readers.ANYONE for name in names if name)

    def has_snapshot(self, name: str | None) -> bool:
        return bool(name and self.run.snapshot(name).is_file())

    def snapshot(self, name: str | None) -> Archive | None:
        """The snapshot, or None if it is gone. Its name is checked against its content, since other runs share it."""
        if name is None or not self.has_snapshot(name):
            return None
        path = self.run.snapshot(name)
        members = _read_members(path)
        archive = archives.named_by_content(path.name.partition("-")[0], members)
        matches_its_name = name.startswith(archive.name.removesuffix(".zip"))
        if not matches_its_name or not _unpacks_safely(members):
            raise refuse(f"the snapshot {name} of {self.run.id} is damaged", "restore it from a backup or an export")
        return dataclasses.replace(archive, name=name)


def _read_members(path: Path) -> list[Member]:
    try:
        with zipfile.ZipFile(path) as packed:
            return [Member(info.filename, packed.read(info), info.external_attr >> 16) for info in packed.infolist()]
    except (zipfile.BadZipFile, zlib.error):
        return []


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
    settings: list[Setting] = field(default_factory=list)  # the user's overrides count over these
    differences: list[Difference] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def replaces(self, key: str) -> bool:
        """Whether the user overrides this key, or a section that holds it."""
        return any(is_within(key, overridden) for overridden in self.keys)

    def touches(self, key: str) -> bool:
        """Whether the user overrides this key, whole or in part."""
        return self.replaces(key) or any(is_within(overridden, key) for overridden in self.keys)

    def set(self, key: str, value: str | Path | bool | None) -> None:
        if isinstance(value, Path):
            value = str(value)
        self.settings.append(Setting(key, value))

    def note_difference(self, kind: str, name: str, detail: str, *, held: bool = False) -> None:
        self.differences.append(Difference(kind, name, detail, held))

    def add_problem(self, cause: str, remedy: str) -> None:
        self.problems.append(Problem("", cause, remedy))
