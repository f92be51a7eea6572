"""The names and ids that a shell can complete."""

import json
import os
import re
import time
from pathlib import Path

from jobctl.api.locating import homes_to_search
from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import current_user

_MOST = 25  # of names, and of ids
_PATIENCE_S = 1.0  # for the records that the index lacks; the next Tab goes on from there
_ONE_WORD = re.compile(r"\w[\w.+@/-]*")  # click's scripts quote nothing, so any other name is offered by its id

Known = dict[str, list[str]]  # by id: the name, the user, and run, sweep or pipeline


def complete(start: str, *, cluster: str | None = None) -> dict[str, str]:
    """The words that begin with `start`, each with what it stands for: the user's own first, and the newest."""
    deadline, user = time.monotonic() + _PATIENCE_S, current_user()
    known = [each for home in homes_to_search(cluster) for each in _known_in(home, user, deadline).items()]
    known.sort(key=lambda each: (each[1][1] == user, each[0]), reverse=True)
    names: dict[str, str] = {}
    ids: dict[str, str] = {}
    for id_, (name, owner, kind) in known:
        if start or owner == user:
            if name.startswith(start) and name not in names and _ONE_WORD.fullmatch(name):
                names[name] = f"{kind} {id_}"
            if id_.startswith(start) and _ONE_WORD.fullmatch(id_):
                ids[id_] = f"{kind} {name}"
    return _newest(names) | _newest(ids)


def _newest(words: dict[str, str]) -> dict[str, str]:
    """With the first and last by the alphabet, or the shell would insert a common start that is too long."""
    kept = [*list(words)[:_MOST], min(words), max(words)] if words else []
    return {word: words[word] for word in kept}


def _known_in(home: Path, user: str, deadline: float) -> Known:
    """A record never changes, so the index in HOME/cache needs only the folders' listings to be up to date."""
    path = home / "cache" / f"names-{user}.json"
    indexed: Known = {}
    found: Known = {}
    with passing_over(OSError):
        indexed = files.read_json(path) or {}
    for folder, record in (("groups", "group.json"), ("runs", "run.json")):
        for id_ in reversed(files.names_in(home / folder)):
            if id_ in indexed:
                found[id_] = indexed[id_]
            elif time.monotonic() < deadline:
                # Passed over: one still being written, or a colleague's private one.
                with passing_over(OSError, ValueError), open(os.path.join(home, folder, id_, record)) as file:
                    identity = json.load(file)
                    found[id_] = [identity["name"], identity["user"], identity.get("kind", "run")]
    if found != indexed:
        with passing_over(OSError):  # a read-only home
            files.write_text(path, json.dumps(found))
    return found
