"""The command line. It parses and prints; each command is a module, loaded only when it is called."""

import importlib
import os
import sys
from typing import Any

import click

import jobctl
from jobctl.api import remote
from jobctl.errors import JobctlError

_COMMANDS = (
    "init", "doctor", "import", "estimate", "plan", "smoke", "debug", "prefetch", "submit", "run", "generate",
    "status", "watch", "show", "logs", "why", "shell", "wait", "save", "resume", "eval", "cancel", "publish",
    "compare", "report", "diff", "usage", "rerun", "export", "clean", "list", "schema",
)  # fmt: skip


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]  # `list` here is a command's module, once that is loaded

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"jobctl.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["args"] = [*args] if args and args[0] in _COMMANDS else []
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            if (code := remote.hand_over(ctx.meta["args"])) is not None:
                raise SystemExit(code)
            return super().invoke(ctx)
        except JobctlError as error:
            from jobctl.cli import output

            output.message(str(error))
            raise SystemExit(error.exit_code) from None
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(0) from None
        except OSError as error:
            from jobctl.cli import output

            output.echo(f"{error.filename or 'jobctl'}: {error.strerror or error}", err=True)
            raise SystemExit(1) from None
        except KeyboardInterrupt as interruption:
            if interruption.args:
                click.echo(f"\n{interruption}", err=True)
            raise SystemExit(130) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(jobctl.__version__, prog_name="jobctl")
def main() -> None:
    """Fine-tuning experiments on SLURM, from one YAML file.

    A RUN is named by its id, the start of its id, its name, a SLURM job id or its directory.
    Without one, a command takes your newest run.
    """
