"""The command line that a call of the Python interface stands for, which goes into the record."""

import os
from collections.abc import Sequence

from jobctl.api.locating import Reference


def equivalent_command(
    verb: str, subject: Reference, overrides: Sequence[str], **options: str | int | None
) -> list[str]:
    argv = ["jobctl", verb, os.fspath(subject), *overrides]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            argv.append(flag)
        elif value is not None and value is not False:
            argv.append(f"{flag}={value}")
    return argv
