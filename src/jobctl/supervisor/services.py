"""Servers that training needs, on nodes of their own. They start anew with each attempt, and end with it."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.backends import ranks
from jobctl.core.debug_log import passing_over
from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import files, placeholders
from jobctl.core.store.attempts import Diagnosis
from jobctl.core.store.files import Json
from jobctl.core.units import short_duration
from jobctl.supervisor import ports, staging
from jobctl.supervisor.context import JobContext

_ASK_EVERY_S, _ANSWER_S, _EXIT_S = 0.5, 3, 15


@dataclass(frozen=True)
class _Server:
    name: str
    settings: Json
    host: str
    port: int
    log: Path
    process: subprocess.Popen[bytes]

    def is_healthy(self) -> bool:
        """Straight to it: urllib would go through the site's proxy."""
        with passing_over(OSError), socket.create_connection((self.host, self.port), _ANSWER_S) as connection:
            if self.settings["health"] == "port":
                return True
            connection.sendall(f"GET {self.settings['health']} HTTP/1.0\r\nHost: {self.host}\r\n\r\n".encode())
            return connection.makefile("rb").readline().partition(b" ")[2].startswith((b"2", b"3"))
        return False

    def fault(self, cause: str, what: str) -> Diagnosis:
        evidence = files.read_tail(self.log, 2000).decode(errors="replace").splitlines()[-10:]
        return diagnose(cause, f"the service {self.name} {what}", advice=f"read {self.log}", evidence=evidence)


class Services:
    def __init__(self) -> None:
        self.servers: list[_Server] = []

    @property
    def variables(self) -> dict[str, str]:
        return {
            placeholders.service_variable(each.name, field): value
            for each in self.servers
            for field, value in (
                ("url", f"http://{each.host}:{each.port}"),
                ("host", each.host),
                ("port", str(each.port)),
            )
        }

    def await_health(self, context: JobContext) -> Diagnosis | None:
        """One that never comes up would not at a second try either."""
        began = time.monotonic()
        for server in self.servers:
            while not server.is_healthy():
                if server.process.poll() is not None or context.terminated_by or context.cancel_requested:
                    return server.fault("user_code", "ended before it was healthy")
                if time.monotonic() - began > server.settings["timeout_s"]:
                    return server.fault(
                        "user_code", f"was not healthy within {short_duration(server.settings['timeout_s'])}"
                    )
                time.sleep(_ASK_EVERY_S)
            context.say(f"the service {server.name} is healthy at {server.host}:{server.port}")
        return None

    def lost(self) -> Diagnosis | None:
        return next(
            (each.fault("network", "has ended") for each in self.servers if each.process.poll() is not None), None
        )


@contextlib.contextmanager
def started(context: JobContext, log_dir: Path) -> Iterator[Services]:
    services, spare = Services(), context.here.nodes[context.shape.nodes :] if context.here else []
    context.log_dir = log_dir
    try:
        for name, settings in context.spec.services.items():
            nodes, spare = spare[: settings["nodes"]], spare[settings["nodes"] :]
            services.servers.append(_start(context, name, settings, nodes, log_dir / f"service-{name}.log"))
        yield services
    finally:
        for server in services.servers:
            with passing_over(subprocess.TimeoutExpired):
                server.process.communicate(timeout=_EXIT_S)  # the end of its input tells it to stop
            server.process.terminate()


def _start(context: JobContext, name: str, settings: Json, nodes: list[str], log: Path) -> _Server:
    stage = staging.stage_for(context)
    with ports.reserved_on(nodes[0], staging.supervisor_runtime(context)) if nodes else ports.reserved_here() as free:
        host = staging.on_fast_network(context, free.host) if nodes else "127.0.0.1"
    command = stage.command("serve", name, host, str(free.torch_port))
    env = stage.env | {"JOBCTL_START_ID": f"{context.run.id}-{name}-{time.time_ns()}"}
    with log.open("ab") as output:
        if nodes:
            process = ranks.start_service(context.shape, nodes, command, env, output)
        elif context.here and "gpus" in settings:
            process = ranks.start_sharing(context.shape, command, env, output)
        else:
            process = ranks.start_local(context.shape, command, env, output, tasks=1)[0]
    return _Server(name, settings, host, free.torch_port, log, process)
