"""cache/digests-USER: the runs of a home, by a digest of their settings, data and code."""

import re
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import Run


def add(run: Run, digest: str) -> None:
    with passing_over(OSError), open(f"{run.home}/cache/digests-{run.identity.user}", "a") as index:
        index.write(f"{digest} {run.id}\n")


def read(home: Path) -> dict[str, list[str]]:
    """The ids of everybody's runs, oldest first."""
    found: dict[str, list[str]] = {}
    for name in files.names_in(home / "cache"):
        if not name.startswith("digests-"):
            continue
        with passing_over(OSError):
            text = (home / "cache" / name).read_text(errors="replace")
            for digest, run_id in re.findall(r"^(\w{20}) (\w+)$", text, re.M):
                found.setdefault(digest, []).append(run_id)
    return found
