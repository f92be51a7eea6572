"""From what the caller names to a run, or to an exported archive of one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jobctl.api.locating import Reference, locate
from jobctl.core.errors import refuse
from jobctl.core.store import export_archive
from jobctl.core.store.export_archive import Source


@contextlib.contextmanager
def run_or_archive(reference: Reference | None, cluster: str | None) -> Iterator[Source]:
    if reference is not None and os.path.isfile(reference):
        with export_archive.opened(Path(reference)) as source:
            yield source
    elif os.fspath(reference or "").endswith(".zip"):
        raise refuse(f"{reference} does not exist", "check the path")
    else:
        yield Source(locate(reference, cluster))
