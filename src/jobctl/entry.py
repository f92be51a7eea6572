"""The programs that a snapshot of jobctl can run: `python SNAPSHOT ROLE ARGS…`."""

import importlib
import runpy
import sys

_ROLES = {
    "job": "jobctl.supervisor.keeper",
    "supervise": "jobctl.supervisor.main",
    "reserve-ports": "jobctl.supervisor.ports",
    "listen": "jobctl.supervisor.listener",
    "rank": "jobctl.ranks.starter.main",
    "work": "jobctl.ranks.worker.main",
    "launch": "jobctl.ranks.starter.launcher",
    "prefetch": "jobctl.ranks.worker.prefetch",
    "publish": "jobctl.ranks.worker.publish",
    "serve": "jobctl.ranks.starter.service",
    "function": "jobctl.ranks.starter.function",
}


def main() -> None:
    role, *args = sys.argv[1:]
    if role == "module":
        # `python -m` would put the working directory, and so the live checkout, on sys.path.
        sys.argv = args
        runpy.run_module(args[0], run_name="__main__", alter_sys=True)
        return
    program = importlib.import_module(_ROLES[role])
    sys.exit(program.main(*args))
