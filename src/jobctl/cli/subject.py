"""What `submit`, `plan`, `run` and `debug` take: an experiment, a batch script, or a command after `--`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from jobctl.cli import options

_SHORT_FOR = {
    "name": "name",
    "nodes": "resources.nodes",
    "gpus": "resources.gpus",
    "time": "resources.time",
    "partition": "resources.partition",
    "account": "resources.account",
}


class Subject(NamedTuple):
    file: str | None
    overrides: list[str]
    words: list[str]  # after `--`


class SubjectCommand(click.Command):
    """Keeps what follows `--` apart, where click would add it to the other arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            end = args.index("--")
            ctx.meta["words"] = args[end + 1 :]
            args = args[:end]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND|ARGS...]"]


def takes_subject(function: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these arguments and options, as its one parameter `subject`."""

    @functools.wraps(function)
    def with_subject(file: str | None, overrides: tuple[str, ...], **others: Any) -> None:
        file, overrides = options.run_and_overrides(file, overrides)
        values = {key: others.pop(name) for name, key in _SHORT_FOR.items()}
        short = [f"{key}={value}" for key, value in values.items() if value is not None]
        words = click.get_current_context().meta.get("words", [])
        function(subject=Subject(file, [*overrides, *short], words), **others)

    decorated: Callable[..., None] = with_subject
    for name, key in reversed(_SHORT_FOR.items()):
        decorated = click.option(f"--{name}", metavar="VALUE", help=f"Short for {key}=VALUE.")(decorated)
    decorated = options.overrides(decorated)
    return click.argument("file", required=False, shell_complete=options.complete_file)(decorated)
