"""HOME/prefetched/: the commit at which each model and dataset was downloaded, and the datasets themselves."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.store import files


@dataclass(frozen=True)
class Wanted:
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
    kind: str
    name: str
    revision: str  # a commit
    path: str


def dataset_dir(home: Path, pinned: Wanted) -> Path:
    return home / "prefetched" / pinned.key


def write(home: Path, wanted: Wanted, pin: Pin) -> None:
    """Also under the commit, by which a run's record asks for it."""
    for each in (wanted, Wanted(**vars(wanted) | {"revision": pin.revision})):
        files.write_json(home / "prefetched" / f"{each.key}.json", pin)


def read(home: Path, wanted: Wanted) -> Pin | None:
    pin = files.read_as(Pin, home / "prefetched" / f"{wanted.key}.json")
    return pin if pin and Path(pin.path).exists() else None
