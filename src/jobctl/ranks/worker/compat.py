"""Patches of other libraries. Each fails at once if its target is gone, since it would else do nothing, unseen."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jobctl.ranks.worker.failure import Failure


def require(owner: Any, *names: str) -> None:
    """For what jobctl overrides, replaces or sets."""
    for name in names:
        if not hasattr(owner, name):
            raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")


def replace(owner: Any, name: str, value: Any) -> None:
    require(owner, name)
    setattr(owner, name, value)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    from unittest import mock  # slow to import

    require(owner, *values)
    with mock.patch.multiple(owner, **values):
        yield


def unsupported(fact: str) -> Failure:
    return Failure(
        "config_mismatch",
        f"{fact} in the installed version, so jobctl cannot train correctly with it; "
        "install the versions in jobctl's constraints.txt, or upgrade jobctl",
    )
