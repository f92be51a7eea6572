import click

import jobctl
from jobctl.cli import options


class _ShellCommand(click.Command):
    """The first word after `--` is no run, though click would take it for one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" not in args:
            return super().parse_args(ctx, args)
        end = args.index("--")
        rest = super().parse_args(ctx, args[:end])
        ctx.params["program"] = (*(ctx.params["program"] or ()), *args[end + 1 :])
        return rest


@click.command("shell", cls=_ShellCommand)
@options.run
@click.argument("program", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--node", help="Which of the job's nodes; by default, the first.")
@options.cluster
def command(run: str | None, program: tuple[str, ...], node: str | None, cluster: str | None) -> None:
    """Open a shell, or run a command, in a running job's environment."""
    raise SystemExit(jobctl.shell(run, program, node=node, cluster=cluster))
