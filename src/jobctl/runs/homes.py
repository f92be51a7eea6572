"""Where runs are kept, and finding one by what the user calls it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jobctl.errors import InputError, refuse, suggest
from jobctl.runs import files, jobs
from jobctl.runs.run import Run, current_user


def config_dir() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "jobctl"


def home_for(profile_home: str | None) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("JOBCTL_HOME") or profile_home or "~/jobctl")))


def remember(home: Path) -> None:
    """Lets `status` find the runs under a profile's `home` without being told the profile."""
    if home not in known_homes():
        with contextlib.suppress(OSError):  # --cluster still finds them
            config_dir().mkdir(parents=True, exist_ok=True)
            files.append_event(config_dir() / "homes.jsonl", {"home": str(home)})


def known_homes(profile_home: str | None = None) -> list[Path]:
    if os.environ.get("JOBCTL_HOME"):
        return [home_for(None)]
    remembered = [Path(event["home"]) for event in files.read_events(config_dir() / "homes.jsonl")]
    return list(dict.fromkeys([home_for(profile_home), home_for(None), *remembered]))


def newest_first(homes: list[Path]) -> Iterator[Run]:
    for folder in _folders(homes):
        # Passed over: a run still being written, a colleague's private one, one from a newer release.
        with contextlib.suppress(InputError, PermissionError):
            yield Run.open(folder)


def find(homes: list[Path], reference: str | None) -> Run:
    """By id, name (the newest), job id, directory or a unique start of an id. None is the user's newest."""
    if reference is None:
        return _newest_own(homes)
    folders = _folders(homes)
    if exact := next((folder for folder in folders if folder.name == reference), None):
        return Run.open(exact)
    if "/" in reference and os.path.isfile(os.path.join(reference, "run.json")):
        return Run.open(Path(reference).resolve())
    runs = list(newest_first(homes))
    user = current_user()
    named = [run for run in runs if run.identity.name == reference]
    if named:
        return next((run for run in named if run.identity.user == user), named[0])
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


def _folders(homes: list[Path]) -> list[Path]:
    found = [home / "runs" / name for home in homes for name in files.names_in(home / "runs")]
    return sorted(found, key=lambda folder: folder.name, reverse=True)


def _describe(homes: list[Path]) -> str:
    return " or ".join(map(str, homes))
