"""The entries of deleted runs, which keep their hours on the bill. They are a record, so each field has its name."""

import json
import stat
from pathlib import Path
from typing import Any, TypeVar

from jobctl.core.state.energy import Use
from jobctl.core.state.waste import Loss
from jobctl.core.store import files, homes
from jobctl.core.store.run import IDENTITY_FILE, Run
from jobctl.login.accounting.ledger import Charge, Entry, Price

_Tuple = TypeVar("_Tuple", Entry, Charge, Price, Loss, Use)


def write(run: Run, entry: Entry) -> None:
    homes.make(run.home)
    files.write_bytes(homes.deleted_file(run.home, run.dir.name), _as_json(entry), durable=True, mode=_mode_for(run))


def read(path: Path) -> Entry:
    stored = files.read_required(path)
    charges = []
    for charge in stored["charges"]:
        price = None
        if charge["price"]:
            price = _build(Price, charge["price"])
        losses = [_build(Loss, loss) for loss in charge["losses"]]
        use = _build(Use, charge.get("energy", {}))
        charges.append(_build(Charge, charge | {"price": price, "losses": losses, "energy": use}))
    return _build(Entry, stored | {"charges": charges})


def _build(kind: type[_Tuple], stored: files.Json) -> _Tuple:
    """The fields of a later release are passed over."""
    return kind(**{name: value for name, value in stored.items() if name in kind._fields})


def _as_json(entry: Entry) -> bytes:
    return json.dumps(_by_name(entry)).encode()


def _by_name(value: Any) -> Any:
    if isinstance(value, Entry | Charge | Price | Loss | Use):
        return {name: _by_name(part) for name, part in value._asdict().items()}
    if isinstance(value, list):
        return [_by_name(item) for item in value]
    return value


def _mode_for(run: Run) -> int:
    """No more readable than the run was."""
    mode = stat.S_IMODE((run.dir / IDENTITY_FILE).stat().st_mode)
    folder_mode = run.dir.stat().st_mode
    if not folder_mode & stat.S_IXGRP:
        mode &= ~stat.S_IRWXG
    if not folder_mode & stat.S_IXOTH:
        mode &= ~stat.S_IRWXO
    return mode
