"""HOME/prefetched/: the commit at which each model and dataset was downloaded, and the datasets themselves."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from jobctl.core.store import files


@dataclass(frozen=True)
class Download:
    """A model, tokenizer or dataset, as an experiment names it."""

    kind: str  # model | tokenizer | dataset
    name: str
    revision: str | None = None
    config: str | None = None
    split: str | None = None

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(list(vars(self).values())).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Pin:
    """The commit that was downloaded, and where it lies."""

    kind: str
    name: str
    revision: str  # a commit
    path: str


def dataset_dir(home: Path, pinned: Download) -> Path:
    return home / "prefetched" / pinned.key


def write(home: Path, wanted: Download, pin: Pin) -> None:
    """Stores the pin under the name that was wanted, and under the commit, by which a run's record asks for it."""
    files.write_json(_pin_path(home, wanted), pin)
    files.write_json(_pin_path(home, replace(wanted, revision=pin.revision)), pin)


def read(home: Path, wanted: Download) -> Pin | None:
    """None if it was never downloaded, or has been deleted since."""
    pin = files.read_as(Pin, _pin_path(home, wanted))
    if pin is None or not Path(pin.path).exists():
        return None
    return pin


def _pin_path(home: Path, wanted: Download) -> Path:
    return home / "prefetched" / f"{wanted.key}.json"
