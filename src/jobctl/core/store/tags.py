"""tags.json: what `jobctl tag` has changed of the tags in a run's experiment, and the run's note."""

import os
from dataclasses import dataclass, field

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run

PATTERN = r"\w[\w.:/+=@-]*"
REMEDY = "begin with a letter or a digit, and use only those and _ . : / + = @ -"


@dataclass(frozen=True)
class Edits:
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    note: str | None = None

    def applied_to(self, launch_record: Json) -> list[str]:
        """The run's tags, given the record of its last launch."""
        written = launch_record.get("experiment", {}).get("tags", [])
        return sorted({*written, *self.added}.difference(self.removed))


def read(run: Run) -> Edits:
    with passing_over(PermissionError, *files.MISREAD):
        return files.build(Edits, files.read_mapping(run.tags_file))
    return Edits()


def write(run: Run, edits: Edits) -> None:
    files.write_json(run.tags_file, edits)
    os.utime(run.launch_dir(1).parent)  # the indexes watch this folder, and so read the run again
