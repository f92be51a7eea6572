"""Where runs are kept, and finding one by what the user calls it."""

import heapq
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError, refuse, suggest
from jobctl.core.store import files, jobs
from jobctl.core.store.run import Run, current_user

FOLDERS = ("runs", "groups", "snapshots", "prefetched", "cache", "bad-nodes", "backlog")


def config_dir() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "jobctl"


def home_for(profile_home: str | None) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("JOBCTL_HOME") or profile_home or "~/jobctl")))


def make(home: Path) -> None:
    """In a home that a group shares, its folders get the home's own mode, whatever the first user's umask."""
    home.mkdir(parents=True, exist_ok=True)
    if (mode := home.stat().st_mode) & stat.S_IWGRP:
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


def newest_first(homes: list[Path]) -> Iterator[Run]:
    return newest_among({home: files.names_in(home / "runs") for home in homes})


def newest_among(names: dict[Path, list[str]]) -> Iterator[Run]:
    """`names` are those of each home's runs, in order."""
    for name, home in heapq.merge(
        *(zip(reversed(own), itertools.repeat(home)) for home, own in names.items()), reverse=True
    ):
        # Passed over: a run still being written, a colleague's private one, one from a newer release.
        with passing_over(InputError, PermissionError):
            yield Run.open(home / "runs" / name)


def find(homes: list[Path], reference: str | None) -> Run:
    """By id, name (the newest), job id, directory or a unique start of an id. None is the user's newest."""
    if reference is None:
        return _newest_own(homes)
    for home in homes if reference.replace("-", "").replace("_", "").isalnum() else ():
        if os.path.isdir(home / "runs" / reference):
            return Run.open(home / "runs" / reference)
    if "/" in reference and os.path.isfile(os.path.join(reference, "run.json")):
        return Run.open(Path(reference).resolve())
    runs, user = [], current_user()
    for run in newest_first(homes):
        if (run.identity.name, run.identity.user) == (reference, user):
            return run
        runs.append(run)
    if named := next((run for run in runs if run.identity.name == reference), None):
        return named
    if reference[:1].isdecimal():
        for run in runs:
            if any(job.job_id == reference for job in jobs.read_all(run)):
                return run
    if reference and os.path.isfile(os.path.join(reference, "run.json")):
        return Run.open(Path(reference).resolve())
    started = [run for run in runs if reference and run.id.startswith(reference)]
    if len(started) == 1:
        return started[0]
    if started:
        some = ", ".join(run.id for run in started[:5])
        raise refuse(f"{len(started)} run ids start with {reference}", f"give more of the id: {some}")
    hint = suggest(reference, {run.identity.name for run in runs})
    remedy = hint if hint.endswith("?") else "`jobctl status --all` lists the runs"
    raise refuse(f"there is no run {reference!r} in {_describe(homes)}", remedy)


def _newest_own(homes: list[Path]) -> Run:
    user = current_user()
    for run in newest_first(homes):
        if run.identity.user == user:
            return run
    raise refuse(f"you have no runs in {_describe(homes)}", "start one with `jobctl submit FILE`")


def _describe(homes: list[Path]) -> str:
    return " or ".join(map(str, homes))
