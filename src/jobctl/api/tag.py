"""Tagging runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jobctl.api.locating import Reference, locate_all, require_own
from jobctl.core.errors import refuse
from jobctl.core.store import tags as stored_tags
from jobctl.core.store import turns
from jobctl.core.store.run import Run


@dataclass(frozen=True)
class Tagged:
    id: str
    name: str
    tags: list[str]
    note: str | None


def tag(
    run: Reference,
    tags: str | Sequence[str] = (),
    *,
    remove: bool = False,
    note: str | None = None,
    cluster: str | None = None,
) -> list[Tagged]:
    """Adds or removes tags, of a run or of each run of a sweep or pipeline. An empty `note` clears the note."""
    if isinstance(tags, str):
        tags = [tags]
    for name in tags:
        if not re.fullmatch(stored_tags.PATTERN, name):
            raise refuse(f"{name!r} cannot be a tag", f"{stored_tags.REMEDY}; free text goes in --note")
    if remove and not tags:
        raise refuse("--remove needs the tags to remove", "name them; --note '' clears the note")
    runs = locate_all(run, cluster)
    if tags or note is not None:
        for own in [require_own(each) for each in runs]:
            with turns.at_tags(own):
                _edit(own, set(tags), remove, note)
    return [_tagged(each) for each in runs]


def _edit(run: Run, names: set[str], remove: bool, note: str | None) -> None:
    edits = stored_tags.read(run)
    added = set(edits.added) - names
    removed = set(edits.removed) - names
    if remove:
        removed |= names
    else:
        added |= names
    edits = replace(edits, added=sorted(added), removed=sorted(removed))
    if note is not None:
        edits = replace(edits, note=note or None)
    stored_tags.write(run, edits)


def _tagged(run: Run) -> Tagged:
    edits = stored_tags.read(run)
    return Tagged(run.id, run.identity.name, edits.applied_to(run.read_launch(run.last_launch())), edits.note)
