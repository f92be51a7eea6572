"""The Python interface, and all that the command line calls. The `jobctl` package exports its functions."""

from typing import Any

import jobctl


def __getattr__(name: str) -> Any:
    if name not in jobctl.__all__:
        raise AttributeError(f"module 'jobctl.api' has no attribute {name!r}")
    return getattr(jobctl, name)
