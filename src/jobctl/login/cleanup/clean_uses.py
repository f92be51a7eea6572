"""What the runs in some homes still rely on: paths, other runs and snapshots."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jobctl.core.errors import InputError
from jobctl.core.store import attempts, files, spec
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, all_sources

_SNAPSHOT = re.compile(rb"[a-z]+-[0-9a-f]{20}(?:-[ug]\d+)?\.zip")


@dataclass
class Uses:
    paths: dict[Path, set[str]] = field(default_factory=dict)  # → the ids of the runs that name it
    below: dict[Path, set[str]] = field(default_factory=dict)  # → those that name it or something in it
    awaited: dict[str, str] = field(default_factory=dict)  # a run's id → that of a later stage
    snapshots: set[str] = field(default_factory=set)
    unreadable: dict[Path, Path] = field(default_factory=dict)  # a home → a run in it that may name any snapshot

    def user_of(self, path: Path, owner: Run) -> str | None:
        """Another run that names the path, a part of it, or a folder of the owner's that holds it."""
        real, tops = path.resolve(), (owner.storage.resolve(), owner.dir.resolve())
        above = [folder for folder in real.parents if any(map(folder.is_relative_to, tops))]
        users = self.below.get(real, set()).union(*(self.paths.get(folder, ()) for folder in above))
        return min(users - {owner.id}, default=None)


def read(homes: list[Path]) -> Uses:
    uses = Uses()
    for home in homes:
        for name in files.names_in(home / "runs"):
            try:
                _add(uses, Run.open(home / "runs" / name))
            except (InputError, OSError, *files.MISREAD):  # private, newer, or still being written
                if os.path.exists(home / "runs" / name):
                    uses.unreadable[home] = home / "runs" / name
        try:
            for path in (home / "groups").rglob("*.json"):
                uses.snapshots.update(map(bytes.decode, _SNAPSHOT.findall(path.read_bytes())))
        except OSError:
            uses.unreadable[home] = home / "groups"
    return uses


def _add(uses: Uses, run: Run) -> None:
    launches = files.numbers_in(run.dir / "launches")
    numbers = [(launch, 0) for launch in launches] + [(0, each) for each in files.numbers_in(run.dir / "amendments")]
    for each in (spec.read(run, *number) for number in numbers):
        uses.snapshots.update(
            filter(None, [each.runtime, each.code.snapshot, *(f.snapshot for f in each.data_files())])
        )
        for path in {Path(os.path.realpath(os.path.join(each.workdir, name))) for name in _paths_in(each)}:
            uses.paths.setdefault(path, set()).add(run.id)
            for folder in (path, *path.parents):
                uses.below.setdefault(folder, set()).add(run.id)
    # Until a later stage has completed it may be started or resumed, and only then takes its weights.
    outcome = attempts.read_outcome(run, launches[-1])
    if not (outcome and outcome.state == "completed"):
        uses.awaited |= dict.fromkeys(run.identity.origin.get("after", []), run.id)


def _paths_in(job: JobSpec) -> Iterator[str]:
    """A program's arguments and variables may hold a path anywhere, as in --init=PATH."""
    sources = all_sources(job.train_data, job.eval_data)
    named: list[object] = [job.model, job.training, job.start_from, job.train.env, job.trainer, job.rewards]
    named += [[each.name for each in sources], [file.path for file in job.data_files()]]
    named += [job.program.args, job.program.values] if job.program else []
    named += [job.evaluating.commands, job.evaluating.lm_eval] if job.evaluating else []
    for text in _texts(named):
        words = {text, text.partition("=")[2], *re.split(r"""[\s=,:"']+""", text)}
        yield from (word for word in words if "/" in word and len(word) < 1000)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
