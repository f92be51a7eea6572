"""Servers that training needs, on nodes of their own. They start anew with each attempt, and end with it."""

import contextlib
import dataclasses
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
from jobctl.core.store.spec import Service
from jobctl.core.units import short_duration
from jobctl.supervisor import ports, staging
from jobctl.supervisor.context import JobContext

_ASK_EVERY_S = 0.5
_ANSWER_S = 3
_EXIT_S = 15


@dataclass(frozen=True)
class _Server:
    name: str
    settings: Service
    host: str
    port: int
    log: Path
    process: subprocess.Popen[bytes]

    def is_healthy(self) -> bool:
        # A plain socket, since urllib would go through the site's proxy.
        with passing_over(OSError), socket.create_connection((self.host, self.port), _ANSWER_S) as connection:
            if self.settings["health"] == "port":
                return True
            connection.sendall(f"GET {self.settings['health']} HTTP/1.0\r\nHost: {self.host}\r\n\r\n".encode())
            status_line = connection.makefile("rb").readline()
            _, _, status = status_line.partition(b" ")
            return status.startswith((b"2", b"3"))
        return False

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def fault(self, cause: str, what: str) -> Diagnosis:
        evidence = files.read_tail(self.log, 2000).decode(errors="replace").splitlines()[-10:]
        return diagnose(cause, f"the service {self.name} {what}", advice=f"read {self.log}", evidence=evidence)


class Services:
    def __init__(self) -> None:
        self.servers: list[_Server] = []

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that tell the ranks each server's address."""
        variables = {}
        for server in self.servers:
            address = {"url": f"http://{server.host}:{server.port}", "host": server.host, "port": str(server.port)}
            for field, value in address.items():
                variables[placeholders.service_variable(server.name, field)] = value
        return variables

    def await_health(self, context: JobContext) -> Diagnosis | None:
        """The fault of the first server that does not come up. It is final, since a second try would fare alike."""
        began = time.monotonic()
        for server in self.servers:
            timeout_s = server.settings["timeout_s"]
            while not server.is_healthy():
                if server.has_ended or context.terminated_by or context.cancel_requested:
                    return server.fault("user_code", "ended before it was healthy")
                if time.monotonic() - began > timeout_s:
                    return server.fault("user_code", f"was not healthy within {short_duration(timeout_s)}")
                time.sleep(_ASK_EVERY_S)
            context.say(f"the service {server.name} is healthy at {server.host}:{server.port}")
        return None

    def lost(self) -> Diagnosis | None:
        """The fault of the first server that has ended."""
        for server in self.servers:
            if server.has_ended:
                return server.fault("network", "has ended")
        return None


@contextlib.contextmanager
def started(context: JobContext, log_dir: Path) -> Iterator[Services]:
    services = Services()
    spare_nodes = []
    if context.allocation:
        spare_nodes = context.allocation.nodes[context.shape.nodes :]
    context.log_dir = log_dir
    try:
        for name, settings in context.spec.services.items():
            nodes = spare_nodes[: settings["nodes"]]
            spare_nodes = spare_nodes[settings["nodes"] :]
            services.servers.append(_start(context, name, settings, nodes, log_dir / f"service-{name}.log"))
        yield services
    finally:
        for server in services.servers:
            with passing_over(subprocess.TimeoutExpired):
                server.process.communicate(timeout=_EXIT_S)  # the end of its input tells it to stop
            server.process.terminate()


def _start(context: JobContext, name: str, settings: Service, nodes: list[str], log: Path) -> _Server:
    start_id = f"{context.run.id}-{name}-{time.time_ns()}"
    stage = staging.stage_for(context, dataclasses.replace(context.rank_variables, start_id=start_id))
    host, port = _free_address(context, nodes)
    command = stage.command("serve", name, host, str(port))
    env = stage.env
    with log.open("ab") as output:
        if nodes:
            process = ranks.start_service(context.shape, nodes, command, env, output)
        elif context.allocation and "gpus" in settings:
            process = ranks.start_sharing(context.shape, command, env, output)
        else:
            process = ranks.start_local(context.shape, command, env, output, tasks=1)[0]
    return _Server(name, settings, host, port, log, process)


def _free_address(context: JobContext, nodes: list[str]) -> tuple[str, int]:
    """A host and a port on the service's first node, or on this node if it has none of its own."""
    if not nodes:
        with ports.reserved_here() as free:
            return "127.0.0.1", free.torch_port
    with ports.reserved_on(nodes[0], staging.supervisor_runtime(context)) as free:
        return staging.on_fast_network(context, free.host), free.torch_port
