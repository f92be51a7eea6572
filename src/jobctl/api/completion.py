"""The names and ids that a shell can complete."""

import json
import re
import time
from pathlib import Path
from typing import NamedTuple

from jobctl.api.locating import homes_to_search
from jobctl.core.debug_log import passing_over
from jobctl.core.store import homes
from jobctl.core.store.index import Index, Table
from jobctl.core.store.run import current_user

_MOST_WORDS = 25  # of names, and of ids
_PATIENCE_S = 1.0  # for the records that the index lacks; the next Tab goes on from there
_ONE_WORD = re.compile(r"\w[\w.+@/-]*")  # click's scripts quote nothing, so any other name is offered by its id


class _Candidate(NamedTuple):
    id: str
    name: str
    user: str
    kind: str  # run | sweep | pipeline


_NAMES = Table("names", "1", _Candidate._make)


def complete(start: str, *, cluster: str | None = None) -> dict[str, str]:
    """The words that begin with `start`, each with what it stands for: the user's own first, and the newest."""
    deadline = time.monotonic() + _PATIENCE_S
    user = current_user()
    candidates = []
    for home in homes_to_search(cluster):
        candidates += _candidates_in(home, deadline)
    if not start:
        candidates = [candidate for candidate in candidates if candidate.user == user]
    candidates.sort(key=lambda candidate: (candidate.user == user, candidate.id), reverse=True)
    names: dict[str, str] = {}
    ids: dict[str, str] = {}
    for candidate in candidates:
        if _completes(candidate.name, start):
            names.setdefault(candidate.name, f"{candidate.kind} {candidate.id}")
        if _completes(candidate.id, start):
            ids[candidate.id] = f"{candidate.kind} {candidate.name}"
    return _first_few(names) | _first_few(ids)


def _completes(word: str, start: str) -> bool:
    return word.startswith(start) and _ONE_WORD.fullmatch(word) is not None


def _first_few(words: dict[str, str]) -> dict[str, str]:
    """With the first and last by the alphabet, or the shell would insert a common start that is too long."""
    if not words:
        return {}
    offered = [*list(words)[:_MOST_WORDS], min(words), max(words)]
    return {word: words[word] for word in offered}


def _candidates_in(home: Path, deadline: float) -> list[_Candidate]:
    index = Index(_NAMES, home)
    candidates = []
    for id_, path in homes.identity_files(home):
        if index.holds(id_):
            candidates.append(index.value(id_))
        elif time.monotonic() < deadline:
            # Passed over: one still being written, or a colleague's private one.
            with passing_over(OSError, ValueError), open(path) as file:
                identity = json.load(file)
                candidate = _Candidate(id_, identity["name"], identity["user"], identity.get("kind", "run"))
                index.put(id_, candidate)
                candidates.append(candidate)
    index.save()
    return candidates
