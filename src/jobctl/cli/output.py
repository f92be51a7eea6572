"""Plain output. Results go to stdout, and messages to stderr."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any, TextIO

import click

from jobctl.core.backends.submitting import Refused
from jobctl.core.errors import InputError

if TYPE_CHECKING:
    from jobctl import RunStatus

SOURCES = {
    "clock": "by jobctl's own clock, a GPU to each rank, since SLURM has no record of the GPUs",
    "mixed": "partly by jobctl's own clock, where SLURM has no record of the GPUs",
}


def print_json(value: Any) -> None:
    json.dump(value, sys.stdout, indent=2, default=dataclasses.asdict)  # piece by piece, since it may be large
    click.echo()


def echo(text: str = "", *, err: bool = False) -> None:
    """Lines that are never wrapped."""
    click.echo(inert(text), err=err)


def message(text: str) -> None:
    click.echo(wrapped(text, stream=sys.stderr), err=True)


def wrapped(text: str, indent: int = 2, stream: TextIO | None = None) -> str:
    """To a terminal's width, with each `command` whole. A pipe gets whole lines, which can be searched."""
    text = inert(text)
    if not (stream or sys.stdout).isatty():
        return text
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    whole = re.sub(r"`[^`\n]*`", lambda found: found[0].replace(" ", "\0"), text)
    return "\n".join(wrapper.fill(line) for line in whole.split("\n")).replace("\0", " ")


def say(text: str, indent: int = 2) -> None:
    click.echo(wrapped(text, indent))


def print_notes(notes: list[str]) -> None:
    for note in notes:
        message(f"note: {note}")


def visible(text: str) -> str:
    """A name may hold a line break or an escape sequence, which must not act on the terminal."""
    return inert(text).replace("\n", "\\n").replace("\t", "\\t")


def inert(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]", lambda found: repr(found[0])[1:-1], text)


def local_time(iso: str | None) -> str | None:
    return iso and datetime.fromisoformat(iso).astimezone().strftime("%b %d %H:%M")


def verdict(name: str, ok: bool | None, detail: str) -> None:
    """One line of a checklist."""
    mark, colour = {True: ("ok", "green"), False: ("FAILED", "red"), None: ("-", None)}[ok]
    line = wrapped(f"{mark:<6} {name:<11} {visible(detail)}", 19)
    click.echo(click.style(mark, None if os.environ.get("NO_COLOR") else colour) + line.removeprefix(mark))


def tally(runs: "list[RunStatus]") -> str:
    states = Counter("halved" if run.cause == "halving" else run.state for run in runs)
    return ", ".join(f"{count} {state}" for state, count in states.items()) or "no runs"


def hours(gpu_hours: float) -> str:
    return f"{gpu_hours:,.{1 if gpu_hours >= 100 else 2 if gpu_hours >= 1 else 4}f}"


@contextlib.contextmanager
def reassuring() -> Iterator[None]:
    try:
        yield
    except (InputError, Refused) as error:
        message(f"{error}\nNothing was submitted.")
        raise SystemExit(error.exit_code) from None
