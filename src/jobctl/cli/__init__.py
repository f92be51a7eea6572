"""The command line. It parses and prints; each command is a module, loaded only when it is called."""

import importlib
import itertools
import os
import sys
from typing import Any

import click

import jobctl
from jobctl.api import remote
from jobctl.cli import output
from jobctl.core import debug_log
from jobctl.core.errors import JobctlError

_SECTIONS = {
    "Setting up": ("audit", "init", "doctor", "import", "list", "schema"),
    "Before a run": ("estimate", "plan", "smoke", "debug", "prefetch"),
    "Starting": ("submit", "run", "generate"),
    "While it runs": ("status", "watch", "show", "logs", "why", "shell", "wait", "save", "cancel"),
    "Going on": ("resume", "eval", "rerun"),
    "Afterwards": ("compare", "report", "diff", "usage", "publish", "export"),
    "Tidying": ("tag", "clean", "delete"),
}
_COMMANDS = tuple(itertools.chain(*_SECTIONS.values()))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]  # `list` here is a command's module, once that is loaded

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return _load(cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["args"] = _command_words(args)
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(len(name) for name in _COMMANDS)
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), _summary_of(name)) for name in names])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            remote_exit_code = remote.hand_over(ctx.meta["args"])
            if remote_exit_code is not None:
                raise SystemExit(remote_exit_code)
            return super().invoke(ctx)
        except JobctlError as error:
            output.message(str(error))
            raise SystemExit(error.exit_code) from None
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(0) from None
        except OSError as error:
            output.echo(f"{error.filename or 'jobctl'}: {error.strerror or error}", err=True)
            raise SystemExit(1) from None
        except KeyboardInterrupt as interruption:
            if interruption.args:
                click.echo(f"\n{interruption}", err=True)
            raise SystemExit(130) from None


def _command_words(args: list[str]) -> list[str]:
    """A copy of the arguments from the command's name on, or none if they name no command."""
    if args[:1] == ["--verbose"]:
        args = args[1:]
    if not args or args[0] not in _COMMANDS:
        return []
    return args.copy()


def _load(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"jobctl.cli.{name}").command
    return command


def _summary_of(name: str) -> str:
    """The first sentence of the command's help, whole."""
    return _load(name).get_short_help_str(limit=sys.maxsize)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(jobctl.__version__, prog_name="jobctl")
@click.option("--verbose", is_flag=True, help="Show each call of SLURM, and each error that is passed over.")
def main(verbose: bool) -> None:
    """Fine-tuning experiments on SLURM, from one YAML file.

    A RUN is named by its id, the start of its id, its name, a SLURM job id or its directory.
    Without one, a command takes your newest run.
    """
    if verbose:
        debug_log.write_to_stderr()
