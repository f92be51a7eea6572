"""The versions of the packages that this Python sees."""

from __future__ import annotations

import os
import sys


def installed(search: list[str] | None = None) -> dict[str, str]:
    """From the names of the dist-info folders: importlib.metadata would open hundreds of files."""
    versions: dict[str, str] = {"python": ".".join(map(str, sys.version_info[:3]))}
    for folder in search or sys.path:
        if not os.path.isdir(folder):
            continue
        for entry in sorted(os.listdir(folder)):
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                versions.setdefault(name.lower().replace("_", "-"), version)
    return versions


def installed_for(python: str) -> dict[str, str]:
    """Those that another Python sees."""
    import subprocess  # slow to import

    code = "import sys; print(sys.version.split()[0]); print('\\n'.join(sys.path))"
    version, *search = subprocess.check_output([python, "-c", code], text=True, timeout=30).splitlines()
    return installed(search) | {"python": version}
