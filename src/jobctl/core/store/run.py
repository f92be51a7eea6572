"""One run directory: its identity, and where everything in it lies."""

import functools
import os
import pwd
import time
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.errors import refuse
from jobctl.core.store import files

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Identity:
    """run.json, which never changes."""

    format: int
    id: str
    name: str
    user: str
    created_at: float
    scratch: str | None = None  # holds checkpoints/ and model/ in place of the run directory
    origin: files.Json = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    dir: Path
    identity: Identity
    is_guessed: bool = False  # run.json is damaged

    @classmethod
    def open(cls, folder: Path) -> "Run":
        data = files.read_json(folder / "run.json")
        if data is None and not os.path.lexists(folder / "run.json"):
            raise refuse(f"{folder} is not a run directory", "`jobctl status --all` lists the runs")
        try:
            if data["format"] > FORMAT_VERSION:
                raise refuse(f"{folder} was written by a newer jobctl (format {data['format']})", "upgrade jobctl")
            return cls(folder, files.build(Identity, data))
        except files.MISREAD:
            status = folder.stat()
            guessed = Identity(FORMAT_VERSION, folder.name, folder.name, _name_of(status.st_uid), status.st_mtime)
            return cls(folder, guessed, is_guessed=True)

    @property
    def id(self) -> str:
        return self.identity.id

    @property
    def group_id(self) -> str | None:
        return self.identity.origin.get("group")

    @property
    def home(self) -> Path:
        return self.dir.parent.parent

    @property
    def storage(self) -> Path:
        return Path(self.identity.scratch) if self.identity.scratch else self.dir

    @property
    def checkpoints_dir(self) -> Path:
        return self.storage / "checkpoints"

    @property
    def model_dir(self) -> Path:
        return self.storage / "model"

    @property
    def jobs_dir(self) -> Path:
        return self.dir / "jobs"

    def launch_dir(self, number: int) -> Path:
        return self.dir / "launches" / str(number)

    def spec_dir(self, launch: int, amendment: int) -> Path:
        """An amendment is one `jobctl eval RUN key=value`, with a spec of its own. 0 is none."""
        return self.dir / "amendments" / str(amendment) if amendment else self.launch_dir(launch)

    def debug_log(self, job_key: str) -> Path:
        return self.dir / "debug" / f"{job_key}.log"

    def attempt_dir(self, number: int) -> Path:
        return self.dir / "attempts" / str(number)

    def evaluation_dir(self, step: int) -> Path:
        return self.dir / "evals" / str(step)

    def publication(self, launch: int) -> Path:
        return self.launch_dir(launch) / "published.json"

    def snapshot(self, name: str) -> Path:
        return self.home / "snapshots" / name

    def last_launch(self) -> int:
        return max(files.numbers_in(self.dir / "launches"), default=1)

    def read_launch(self, launch: int, amendment: int = 0) -> files.Json:
        """launch.json: the command, and the experiment as it was resolved."""
        path = self.spec_dir(launch, amendment) / "launch.json"
        record = files.read_required(path)
        if not {"command", "experiment", "at"} <= record.keys():
            raise files.damaged(f"{path} is damaged")
        return record


def new_id() -> str:
    return new_ids(1)[0]


def new_ids(count: int) -> list[str]:
    """Milliseconds in base 36, then three random digits. They sort by time, and never look like a job id."""
    first = int(time.time() * 1000) * 36**3 + int.from_bytes(os.urandom(4), "big") % 36**3
    digits = "0123456789abcdefghijklmnopqrstuvwxyz"
    return ["".join(digits[number // 36**i % 36] for i in range(10, -1, -1)) for number in range(first, first + count)]


@functools.cache
def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # containers often lack the user's entry
        return str(uid)


def current_user() -> str:
    return _name_of(os.getuid())
