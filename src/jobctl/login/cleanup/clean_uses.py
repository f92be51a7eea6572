"""What the runs in some homes still rely on: paths, other runs and snapshots."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.errors import InputError
from jobctl.core.store import attempts, files, homes, spec
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, all_sources

_SNAPSHOT = re.compile(rb"[a-z]+-[0-9a-f]{20}(?:-[ug]\d+)?\.zip")
_LONGEST_PATH_CHARACTERS = 1000


@dataclass
class Uses:
    """All that the runs of some homes name."""

    runs_naming: dict[Path, set[str]] = field(default_factory=dict)  # a path → the ids of the runs that name it
    runs_naming_within: dict[Path, set[str]] = field(default_factory=dict)  # those that name it or something in it
    later_stage_of: dict[str, str] = field(default_factory=dict)  # a run's id → that of a stage that awaits it
    snapshots: set[str] = field(default_factory=set)
    unreadable: dict[Path, Path] = field(default_factory=dict)  # a home → a run in it that may name any snapshot

    def run_naming(self, path: Path, owner: Run) -> str | None:
        """Another run that names the path, a part of it, or a folder of the owner's that holds it."""
        real_path = path.resolve()
        storage = owner.storage.resolve()
        run_dir = owner.dir.resolve()
        run_ids = set(self.runs_naming_within.get(real_path, ()))
        for folder in real_path.parents:
            if folder.is_relative_to(storage) or folder.is_relative_to(run_dir):
                run_ids.update(self.runs_naming.get(folder, ()))
        run_ids.discard(owner.id)
        return min(run_ids, default=None)


def read(searched: list[Path], *, without: Collection[Path] = ()) -> Uses:
    """`without` are the real paths of runs that are about to be deleted."""
    uses = Uses()
    for home in searched:
        for run_id in homes.run_ids(home):
            folder = homes.run_dir(home, run_id)
            if without and folder.resolve() in without:
                continue
            try:
                _add_run(uses, Run.open(folder))
            except (InputError, OSError, *files.MISREAD):  # private, newer, or still being written
                if os.path.exists(folder):
                    uses.unreadable[home] = folder
        try:
            for path in (home / "groups").rglob("*.json"):
                uses.snapshots.update(name.decode() for name in _SNAPSHOT.findall(path.read_bytes()))
        except OSError:
            uses.unreadable[home] = home / "groups"
    return uses


def _add_run(uses: Uses, run: Run) -> None:
    launches = run.launches()
    for launch in launches:
        _add_spec(uses, run, spec.read(run, launch))
    for amendment in run.amendments():
        _add_spec(uses, run, spec.read(run, 0, amendment))
    # Until a later stage has completed it may be started or resumed, and only then takes its weights.
    if not attempts.has_completed(run, launches[-1]):
        for earlier_id in run.earlier_stage_ids:
            uses.later_stage_of[earlier_id] = run.id


def _add_spec(uses: Uses, run: Run, job_spec: JobSpec) -> None:
    snapshots = [job_spec.runtime, job_spec.code.snapshot]
    snapshots += [file.snapshot for file in job_spec.data_files()]
    uses.snapshots.update(name for name in snapshots if name)
    for written in set(_paths_in(job_spec)):
        path = Path(os.path.realpath(os.path.join(job_spec.workdir, written)))
        uses.runs_naming.setdefault(path, set()).add(run.id)
        for folder in (path, *path.parents):
            uses.runs_naming_within.setdefault(folder, set()).add(run.id)


def _paths_in(job: JobSpec) -> Iterator[str]:
    """Every word of a spec that may be a path. A program's arguments may hold one anywhere, as in --init=PATH."""
    settings: list[object] = [job.model, job.training, job.start_from, job.train.env, job.trainer, job.rewards]
    settings += [source.name for source in all_sources(job.train_data, job.eval_data)]
    settings += [file.path for file in job.data_files()]
    if job.program:
        settings += [job.program.command, job.program.args, job.program.values]
    if job.evaluating:
        settings += [job.evaluating.commands, job.evaluating.lm_eval]
    for text in _texts(settings):
        words = {text, text.partition("=")[2], *re.split(r"""[\s=,:"']+""", text)}
        yield from (word for word in words if "/" in word and len(word) < _LONGEST_PATH_CHARACTERS)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
