"""Taking a run to another cluster."""

import os
from dataclasses import dataclass
from pathlib import Path

from jobctl.api.locating import Reference, locate
from jobctl.core.errors import refuse
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.store import files
from jobctl.login.reproduce import export as exporting
from jobctl.login.reproduce.export import LeftOut


@dataclass(frozen=True)
class Exported:
    id: str
    archive: str
    model_card: str
    size_bytes: int
    left_out: list[LeftOut]
    notes: list[str]


def export(
    run: Reference | None = None,
    output: Reference | None = None,
    *,
    with_inputs: bool = False,
    with_model: bool = False,
    force: bool = False,
    cluster: str | None = None,
) -> Exported:
    """Writes an archive that `rerun` takes, and the model card beside it. `output` is a file or a folder."""
    located = locate(run, cluster)
    path = Path(os.path.abspath(output or "."))
    if path.is_dir() or os.fspath(output or "").endswith("/"):
        path /= f"{located.id}.zip"
    card = path.with_name(f"{path.name.removesuffix('.zip')}.md")
    for target in (path, card):
        if os.path.lexists(target) and not force:
            raise refuse(f"{target} exists", "choose another name with --output, or add --force to replace it")
    contents = exporting.gather(observe_one(located).require_whole(), with_inputs=with_inputs, with_model=with_model)
    path.parent.mkdir(parents=True, exist_ok=True)
    exporting.write(contents, path)
    files.write_text(card, contents.card)
    return Exported(located.id, str(path), str(card), path.stat().st_size, contents.left_out, contents.notes)
