"""Where runs are kept, and finding one by what the user calls it."""

import heapq
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError, closest_name, refuse
from jobctl.core.store import files, jobs
from jobctl.core.store.run import IDENTITY_FILE, Run, current_user

FOLDERS = ("runs", "groups", "snapshots", "prefetched", "cache", "bad-nodes", "backlog", "deleted")
GROUP_FILE = "group.json"


def config_dir() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "jobctl"


def home_for(profile_home: str | None) -> Path:
    home = os.environ.get("JOBCTL_HOME") or profile_home or "~/jobctl"
    return Path(os.path.abspath(os.path.expanduser(home)))


def make(home: Path) -> None:
    """In a home that a group shares, its folders get the home's own mode, whatever the first user's umask."""
    home.mkdir(parents=True, exist_ok=True)
    mode = home.stat().st_mode
    if mode & stat.S_IWGRP:
        for name in FOLDERS:
            with passing_over(FileExistsError):
                (home / name).mkdir()
                (home / name).chmod(stat.S_IMODE(mode))
    with passing_over(OSError):
        (home / "cache").mkdir()
    remember(home)


def remember(home: Path) -> None:
    """Lets `status` find the runs under a profile's `home` without being told the profile."""
    if home not in known_homes():
        with passing_over(OSError):  # --cluster still finds them
            config_dir().mkdir(parents=True, exist_ok=True)
            files.append_event(config_dir() / "homes.jsonl", {"home": str(home)})


def known_homes(profile_home: str | None = None) -> list[Path]:
    if os.environ.get("JOBCTL_HOME"):
        return [home_for(None)]
    remembered = [Path(event["home"]) for event in files.read_events(config_dir() / "homes.jsonl")]
    return list(dict.fromkeys([home_for(profile_home), home_for(None), *remembered]))


def run_ids(home: Path) -> list[str]:
    """Oldest first."""
    return files.names_in(home / "runs")


def run_dir(home: Path, run_id: str) -> Path:
    return home / "runs" / run_id


def deleted_file(home: Path, run_id: str) -> Path:
    """What a deleted run has cost."""
    return home / "deleted" / f"{run_id}.json"


def deleted_ids(home: Path) -> list[str]:
    return [name.removesuffix(".json") for name in files.names_in(home / "deleted") if name.endswith(".json")]


def identity_files(home: Path) -> Iterator[tuple[str, str]]:
    """The id of each group and then each run, newest first, with the path of the file that has its name and user."""
    for folder, file_name in ((home / "groups", GROUP_FILE), (home / "runs", IDENTITY_FILE)):
        for id_ in reversed(files.names_in(folder)):
            yield id_, f"{folder}/{id_}/{file_name}"


def newest_first(homes: list[Path]) -> Iterator[Run]:
    return newest_among({home: run_ids(home) for home in homes})


def newest_among(ids_by_home: dict[Path, list[str]]) -> Iterator[Run]:
    """These runs, newest first. Each home's ids are given oldest first."""
    per_home = [zip(reversed(ids), itertools.repeat(home)) for home, ids in ids_by_home.items()]
    for run_id, home in heapq.merge(*per_home, reverse=True):
        # Passed over: a run still being written, a colleague's private one, one from a newer release.
        with passing_over(InputError, PermissionError):
            yield Run.open(run_dir(home, run_id))


def find(homes: list[Path], reference: str | None) -> Run:
    """The run with this id, name (the newest), job id, directory or unique start of an id. None: the user's newest."""
    if reference is None:
        return _newest_own(homes)
    run = _with_id(homes, reference)
    if run:
        return run
    if "/" in reference and _is_path_of_run(reference):
        return Run.open(Path(reference).resolve())
    user = current_user()
    runs = []
    for run in newest_first(homes):
        if run.identity.name == reference and run.identity.user == user:
            return run
        runs.append(run)
    run = _with_name(runs, reference) or _with_job_id(runs, reference)
    if run:
        return run
    if reference and _is_path_of_run(reference):
        return Run.open(Path(reference).resolve())
    run = _with_start_of_id(runs, reference)
    if run:
        return run
    raise _no_such_run(homes, runs, reference)


def _is_path_of_run(reference: str) -> bool:
    return os.path.isfile(os.path.join(reference, IDENTITY_FILE))


def _with_id(homes: list[Path], reference: str) -> Run | None:
    may_be_id = reference.replace("-", "").replace("_", "").isalnum()
    if not may_be_id:
        return None
    for home in homes:
        if os.path.isdir(run_dir(home, reference)):
            return Run.open(run_dir(home, reference))
    return None


def _with_name(runs: list[Run], name: str) -> Run | None:
    return next((run for run in runs if run.identity.name == name), None)


def _with_job_id(runs: list[Run], job_id: str) -> Run | None:
    if not job_id[:1].isdecimal():
        return None
    for run in runs:
        if any(job.job_id == job_id for job in jobs.read_all(run)):
            return run
    return None


def _with_start_of_id(runs: list[Run], start: str) -> Run | None:
    if not start:
        return None
    matching = [run for run in runs if run.id.startswith(start)]
    if len(matching) > 1:
        some_ids = ", ".join(run.id for run in matching[:5])
        raise refuse(f"{len(matching)} run ids start with {start}", f"give more of the id: {some_ids}")
    return next(iter(matching), None)


def _no_such_run(homes: list[Path], runs: list[Run], reference: str) -> InputError:
    cause = f"there is no run {reference!r} in {_describe(homes)}"
    closest = closest_name(reference, {run.identity.name for run in runs})
    if closest is None:
        return refuse(cause, "`jobctl status --all` lists the runs")
    return refuse(cause, f"did you mean {closest}?")


def _newest_own(homes: list[Path]) -> Run:
    user = current_user()
    for run in newest_first(homes):
        if run.identity.user == user:
            return run
    raise refuse(f"you have no runs in {_describe(homes)}", "start one with `jobctl submit FILE`")


def _describe(homes: list[Path]) -> str:
    return " or ".join(map(str, homes))
