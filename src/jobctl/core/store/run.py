"""One run directory: its identity, and where everything in it lies."""

from __future__ import annotations

import functools
import os
import pwd
import time
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.errors import refuse
from jobctl.core.store import files

FORMAT_VERSION = 1
IDENTITY_FILE = "run.json"
_ID_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_ID_LENGTH = 11
_IDS_PER_MILLISECOND = len(_ID_DIGITS) ** 3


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
    """A run in its folder."""

    dir: Path
    identity: Identity
    is_guessed: bool = False  # run.json is damaged, or was not read

    @classmethod
    def open(cls, folder: Path) -> Run:
        data = files.read_json(folder / IDENTITY_FILE)
        if data is None and not os.path.lexists(folder / IDENTITY_FILE):
            raise refuse(f"{folder} is not a run directory", "`jobctl status --all` lists the runs")
        try:
            if data["format"] > FORMAT_VERSION:
                raise refuse(f"{folder} was written by a newer jobctl (format {data['format']})", "upgrade jobctl")
            return cls(folder, files.build(Identity, data))
        except files.MISREAD:
            return cls.unopened(folder)

    @classmethod
    def unopened(cls, folder: Path) -> Run:
        """The run in this folder, with its identity guessed from the folder alone."""
        status = folder.stat()
        identity = Identity(FORMAT_VERSION, folder.name, folder.name, _user_name(status.st_uid), status.st_mtime)
        return cls(folder, identity, is_guessed=True)

    @property
    def id(self) -> str:
        return self.identity.id

    @property
    def group_id(self) -> str | None:
        return self.identity.origin.get("group")

    @property
    def earlier_stage_ids(self) -> list[str]:
        """The runs that this stage of a pipeline follows."""
        return self.identity.origin.get("after") or []

    @property
    def earlier_stage_names(self) -> list[str]:
        return self.identity.origin.get("after_stages") or []

    def earlier_stages(self) -> list[Run]:
        """Less those that have been deleted."""
        folders = [self.dir.with_name(run_id) for run_id in self.earlier_stage_ids]
        return [Run.open(folder) for folder in folders if is_run_dir(folder)]

    @property
    def home(self) -> Path:
        return self.dir.parent.parent

    @property
    def storage(self) -> Path:
        """The folder for large files."""
        if self.identity.scratch:
            return Path(self.identity.scratch)
        return self.dir

    @property
    def checkpoints_dir(self) -> Path:
        return self.storage / "checkpoints"

    @property
    def model_dir(self) -> Path:
        return self.storage / "model"

    @property
    def data_dir(self) -> Path:
        """The data, as a built-in task has prepared it."""
        return self.storage / "data"

    @property
    def start_dir(self) -> Path:
        """Another run's checkpoint, with its optimizer, that this run goes on from."""
        return self.storage / "start"

    @property
    def base_dir(self) -> Path:
        """Another run's weights, which are this run's model."""
        return self.storage / "base"

    @property
    def merged_base_dir(self) -> Path:
        """Those weights with their adapter merged in."""
        return self.storage / "base-merged"

    @property
    def temporary_dir(self) -> Path:
        """For a node that has no disk of its own."""
        return self.storage / "tmp"

    @property
    def own_project_dir(self) -> Path:
        """The project of a rerun that cannot use the checkout."""
        return self.storage / "inputs" / "code"

    @property
    def undelivered_dir(self) -> Path:
        """The files that a job wrote and the project could not take."""
        return self.storage / "undelivered"

    @property
    def copies_dir(self) -> Path:
        """A record for each copy of the project that is in use."""
        return self.dir / "copies"

    @property
    def written_file(self) -> Path:
        """The names of the files that the run's jobs wrote in the project."""
        return self.dir / "written.json"

    @property
    def estimate_file(self) -> Path:
        """The estimate that was made when the run was submitted."""
        return self.launch_dir(1) / "estimate.json"

    @property
    def inherited_file(self) -> Path:
        """What a stage took from those before it."""
        return self.dir / "inherited.json"

    @property
    def tags_file(self) -> Path:
        return self.dir / "tags.json"

    @property
    def best_link(self) -> Path:
        return self.dir / "best"

    @property
    def latest_link(self) -> Path:
        return self.dir / "latest"

    @property
    def doctor_dir(self) -> Path:
        """What the job of `doctor` has found."""
        return self.dir / "doctor"

    @property
    def doctors_mark(self) -> Path:
        """`doctor` leaves it in the storage, for each node to look for."""
        return self.storage / "doctor-was-here"

    @property
    def tensorboard_dir(self) -> Path:
        return self.dir / "tensorboard"

    @property
    def wandb_dir(self) -> Path:
        return self.dir / "wandb"

    @property
    def mlflow_dir(self) -> Path:
        return self.dir / "mlruns"

    @property
    def mlflow_file(self) -> Path:
        """Which of MLflow's runs is this one."""
        return self.dir / "mlflow.json"

    @property
    def jobs_dir(self) -> Path:
        return self.dir / "jobs"

    def launch_dir(self, number: int) -> Path:
        return self.dir / "launches" / str(number)

    def spec_dir(self, launch: int, amendment: int) -> Path:
        """An amendment is one `jobctl eval RUN key=value`, with a spec of its own. 0 is none."""
        if amendment:
            return self.dir / "amendments" / str(amendment)
        return self.launch_dir(launch)

    def batch_script(self, launch: int, amendment: int = 0, *, evaluating: bool = False) -> Path:
        name = "eval.sbatch" if evaluating else "train.sbatch"
        return self.spec_dir(launch, amendment) / name

    def preparing_script(self, launch: int) -> Path:
        return self.launch_dir(launch) / "prepare.sbatch"

    def preparation_dir(self, launch: int) -> Path:
        """The logs of the job that prepares a launch's data."""
        return self.dir / "preparations" / str(launch)

    def experiment_file(self, launch: int) -> Path:
        return self.launch_dir(launch) / "experiment.yaml"

    def profile_file(self, launch: int, amendment: int = 0) -> Path:
        return self.spec_dir(launch, amendment) / "profile.yaml"

    def deepspeed_file(self, launch: int) -> Path:
        return self.launch_dir(launch) / "deepspeed.json"

    def git_diff_file(self, launch: int) -> Path:
        return self.launch_dir(launch) / "git.diff"

    def device_file(self, attempt: int) -> Path:
        return self.attempt_dir(attempt) / "device.json"

    def smoke_file(self, attempt: int) -> Path:
        return self.attempt_dir(attempt) / "smoke.json"

    def lm_eval_report(self, step: int) -> Path:
        return self.evaluation_dir(step) / "lm-eval.json"

    def round_file(self, number: int) -> Path:
        """What a round of iterative SFT has kept."""
        return self.dir / "rounds" / f"{number}.jsonl"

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

    def launches(self) -> list[int]:
        return files.numbers_in(self.dir / "launches")

    def last_launch(self) -> int:
        return max(self.launches(), default=1)

    def prepared_launches(self) -> list[int]:
        return files.numbers_in(self.dir / "preparations")

    def amendments(self) -> list[int]:
        return files.numbers_in(self.dir / "amendments")

    def attempt_numbers(self) -> list[int]:
        return files.numbers_in(self.dir / "attempts")

    def evaluated_steps(self) -> list[int]:
        """The steps that have a folder under evals/, with or without a result."""
        return files.numbers_in(self.dir / "evals")

    def read_launch(self, launch: int, amendment: int = 0) -> files.Json:
        """launch.json: the command, and the experiment as it was resolved."""
        path = self.spec_dir(launch, amendment) / "launch.json"
        record = files.read_required(path)
        if not {"command", "experiment", "at"} <= record.keys():
            raise files.damaged(f"{path} is damaged")
        return record


def is_run_dir(folder: Path) -> bool:
    """False for a run that has been deleted, or is still being written. A fault of the file system is raised."""
    return (folder / IDENTITY_FILE).exists()


def has_had_no_job(folder: Path) -> bool:
    """From the names in a run's folder alone."""
    return not os.path.isdir(folder / "jobs") and not os.path.isdir(folder / "attempts")


def new_id() -> str:
    return new_ids(1)[0]


def new_ids(count: int) -> list[str]:
    """Milliseconds in base 36, then three random digits. They sort by time, and never look like a job id."""
    milliseconds = int(time.time() * 1000)
    random_part = int.from_bytes(os.urandom(4), "big") % _IDS_PER_MILLISECOND
    first = milliseconds * _IDS_PER_MILLISECOND + random_part
    return [_in_base_36(number) for number in range(first, first + count)]


def _in_base_36(number: int) -> str:
    text = ""
    for _ in range(_ID_LENGTH):
        number, digit = divmod(number, len(_ID_DIGITS))
        text = _ID_DIGITS[digit] + text
    return text


@functools.cache
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # containers often lack the user's entry
        return str(uid)


def current_user() -> str:
    return _user_name(os.getuid())
