"""The command line that a call of the Python interface stands for, which goes into the record."""

import os
from collections.abc import Sequence

from jobctl.api.locating import Reference


def equivalent_command(
    verb: str,
    subject: Reference | None,
    overrides: Sequence[str],
    words: Sequence[str] = (),
    /,
    **options: str | int | None,
) -> list[str]:
    """`words` are what follows `--`."""
    argv = ["jobctl", verb, *overrides]
    if subject is not None:
        argv.insert(2, os.fspath(subject))
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            argv.append(flag)
        elif value is not None and value is not False:
            argv.append(f"{flag}={value}")
    if words:
        argv += ["--", *words]
    return argv
