"""Plain output. Results go to stdout, and messages to stderr."""

import dataclasses
import json
import os
import re
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TextIO

import click

if TYPE_CHECKING:
    from jobctl import RunStatus
    from jobctl.login.report.comparison import Compared

# How GPU-hours were counted, by gpu_hours_source.
HOURS_SOURCES = {
    "clock": "by jobctl's own clock, a GPU to each rank, since SLURM has no record of the GPUs",
    "mixed": "partly by jobctl's own clock, where SLURM has no record of the GPUs",
}
CHECKLIST_INDENT = 19  # the column at which the detail of a verdict starts
NO_BREAK = "\0"  # stands for a space while text is wrapped
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]")


def print_json(value: Any) -> None:
    json.dump(value, sys.stdout, indent=2, default=dataclasses.asdict)  # piece by piece, since it may be large
    click.echo()


def echo(text: str = "", *, err: bool = False) -> None:
    """Prints lines that are never wrapped."""
    click.echo(escape_controls(text), err=err)


def say(text: str, indent: int = 2) -> None:
    """Prints wrapped text to stdout."""
    click.echo(wrapped(text, indent))


def message(text: str) -> None:
    """Prints wrapped text to stderr."""
    click.echo(wrapped(text, stream=sys.stderr), err=True)


def print_notes(notes: list[str]) -> None:
    for note in notes:
        message(f"note: {note}")


def print_verdict(name: str, ok: bool | None, detail: str) -> None:
    """Prints one line of a checklist."""
    if ok is None:
        mark = "-"
        colour = None
    elif ok:
        mark = "ok"
        colour = "green"
    else:
        mark = "FAILED"
        colour = "red"
    if os.environ.get("NO_COLOR"):
        colour = None
    line = wrapped(f"{mark:<6} {name:<11} {visible(detail)}", CHECKLIST_INDENT)
    click.echo(click.style(mark, colour) + line.removeprefix(mark))


def wrapped(text: str, indent: int = 2, stream: TextIO | None = None) -> str:
    """The text at a terminal's width, with each `command` whole. A pipe gets whole lines, which can be searched."""
    text = escape_controls(text)
    if not (stream or sys.stdout).isatty():
        return text
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    text = re.sub(r"`[^`\n]*`", lambda command: command[0].replace(" ", NO_BREAK), text)
    return "\n".join(wrapper.fill(line) for line in text.split("\n")).replace(NO_BREAK, " ")


def visible(text: str) -> str:
    """The text on one line. A name may hold a line break or an escape sequence, which must not act on the terminal."""
    return escape_controls(text).replace("\n", "\\n").replace("\t", "\\t")


def escape_controls(text: str) -> str:
    """The text with control characters spelt out, apart from line breaks and tabs."""
    return _CONTROL_CHARACTER.sub(lambda character: repr(character[0])[1:-1], text)


def local_time(iso: str | None) -> str | None:
    if not iso:
        return None
    return datetime.fromisoformat(iso).astimezone().strftime("%b %d %H:%M")


def state_name(run: "RunStatus | Compared") -> str:
    if run.cause == "halving":
        return "halved"
    return run.state


def tally(runs: "Sequence[RunStatus]") -> str:
    """The runs' states, such as: 3 running, 1 failed."""
    states = Counter(state_name(run) for run in runs)
    return ", ".join(f"{count} {state}" for state, count in states.items()) or "no runs"


def cause_and_reason(run: "RunStatus") -> str:
    return ": ".join(part for part in (run.cause, run.reason) if part)


def steps(run: "RunStatus") -> str | None:
    """The run's step, such as 40/100, or None before it has one."""
    if run.step is None:
        return None
    if run.max_steps:
        return f"{run.step}/{run.max_steps}"
    return str(run.step)


def figure(value: float | None) -> str | None:
    """A loss or a score to four digits, or None if there is none."""
    if value is None:
        return None
    return f"{value:.4g}"


def score(value: float | None) -> str:
    """A metric's value to four digits. NaN is stored as None."""
    return figure(value) or "nan"


def hours(gpu_hours: float) -> str:
    if gpu_hours >= 100:
        return f"{gpu_hours:,.1f}"
    if gpu_hours >= 1:
        return f"{gpu_hours:.2f}"
    return f"{gpu_hours:.4f}"
