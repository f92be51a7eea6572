"""From a laptop: with `host` in the profile, a command is handed whole to the jobctl there."""

import itertools
import os
from pathlib import Path

ON_HOST = "JOBCTL_ON_HOST"
_OWN = ("init", "import", "schema", "run")  # which are about this machine
_TAKE_A_FILE = ("submit", "plan", "smoke", "debug", "prefetch")


def hand_over(args: list[str]) -> int | None:
    """The command's exit code, or None if it is to run here."""
    options = list(itertools.takewhile(lambda word: word != "--", args))
    if not args or args[0] in _OWN or os.environ.get(ON_HOST) or {"--local", "--help", "-h"} & set(options):
        return None
    cluster, rest = _without_cluster(options)
    file = None
    if args[0] in _TAKE_A_FILE:
        file = next(filter(os.path.isfile, rest[1:]), None)
    named = cluster or os.environ.get("JOBCTL_CLUSTER")
    if not (file or named):
        return None
    from jobctl.login.config import hosts  # PyYAML is slow to import

    destination = hosts.destination(file, rest, cluster)
    if destination is None:
        return None
    from jobctl.login import shipping  # only a laptop needs it

    return shipping.run_there(destination, [*rest, *args[len(options) :]], Path(file) if file else None)


def _without_cluster(args: list[str]) -> tuple[str | None, list[str]]:
    cluster = None
    rest = []
    words = iter(args)
    for word in words:
        if word == "--cluster" or word.startswith("--cluster="):
            cluster = word.partition("=")[2] or next(words, None)
        else:
            rest.append(word)
    return cluster, rest
