"""Reporting a file that an experiment names, and that does not exist."""

import os
from pathlib import Path

from jobctl.core.errors import suggest
from jobctl.login.config.document import KeyPath, label
from jobctl.login.config.findings import Findings, dotted


def report_missing(key: KeyPath, name: str, findings: Findings, where: KeyPath | None = None) -> None:
    """`where` is the line to blame, if it is not the key's own."""
    path = Path(name)
    neighbours = []
    if os.access(path.parent, os.R_OK) and path.parent.is_dir():
        neighbours = os.listdir(path.parent)
    remedy = suggest(path.name, neighbours, otherwise="a relative path starts at the file that names it")
    findings.add(where or key, f"{dotted(key)}: {label(path)} does not exist", remedy)
