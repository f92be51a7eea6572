"""The command and the environment that a rank is started with, inside the container if there is one."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.backends import containers, ranks
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import placeholders, rank_variables
from jobctl.core.store.placeholders import SECRET_PREFIX
from jobctl.core.store.rank_variables import RankVariables
from jobctl.supervisor import ports
from jobctl.supervisor.context import JobContext


@dataclass(frozen=True)
class Stage:
    """The way to run a program of jobctl's snapshot under the job's Python."""

    runtime: list[str]
    env: dict[str, str]
    needs_srun: bool  # the command begins with options for it

    def command(self, role: str, *args: str) -> list[str]:
        return [*self.runtime, role, *args]


def stage_for(context: JobContext, variables: RankVariables, *, with_project: bool = True) -> Stage:
    run = context.run
    spec = context.spec
    local_dir = _local_dir(context)
    code_dir = None
    if with_project:
        code_dir = context.copy.path()
    container = containers.ContainerLaunch()
    if not context.runs_batch_script:
        container = containers.entry_for(run, spec, context.shape, [local_dir, code_dir])

    ours = dataclasses.replace(variables, local_dir=local_dir, code_dir=code_dir).as_environment()
    if spec.training.get("hub_token"):
        ours["HF_TOKEN"] = spec.training["hub_token"]
    inherited = _inherited_environment(context, overridden={*context.shape.env, *ours})
    env = inherited | context.shape.env | container.env | ours
    runtime = [*container.srun, *container.prefix, spec.python_for(context.shape), str(run.snapshot(spec.runtime))]
    if context.runs_batch_script:  # whose own lines set up its Python
        runtime = supervisor_runtime(context)
    return Stage(runtime, env, needs_srun=bool(container.srun))


def _inherited_environment(context: JobContext, overridden: set[str]) -> dict[str, str]:
    """The supervisor's own variables. A secret whose variable is `overridden` is kept under a second name."""
    env = {}
    for name, value in rank_variables.without_inherited(os.environ).items():
        is_own_secret = name in context.spec.secrets
        if name.startswith(SECRET_PREFIX) and not is_own_secret:
            continue  # another run's, of the same group
        env[name] = value
        if is_own_secret and name in overridden:
            env[placeholders.shadow_variable(name)] = value
    return env


@contextlib.contextmanager
def staged(
    context: JobContext, log_dir: Path, variables: RankVariables, service_variables: dict[str, str]
) -> Iterator[Stage]:
    """The stage for one start of the ranks. The ports that they meet on are held until the block ends."""
    log_dir.mkdir(parents=True, exist_ok=True)
    context.log_dir = log_dir
    stage = stage_for(context, variables)
    with _reserved_ports(context) as rendezvous:
        host = _master_address(context, rendezvous.host)
        variables = dataclasses.replace(
            variables,
            agreement_address=f"{host}:{rendezvous.agreement_port}",
            agreement_password=os.urandom(8).hex(),
            start_id=os.urandom(8).hex(),
            log_dir=log_dir,
        )
        env = stage.env | variables.as_environment() | service_variables
        if not context.runs_batch_script:
            env["MASTER_ADDR"] = host
            env["MASTER_PORT"] = str(rendezvous.torch_port)
            if len(context.clock.nodes) == 1:
                env.setdefault("GLOO_SOCKET_IFNAME", "lo")
        for field, value in placeholders.service_values(context.spec.services, service_variables).items():
            placeholder = "${" + field + "}"
            env = {name: text.replace(placeholder, value) for name, text in env.items()}
        yield dataclasses.replace(stage, env=env)


def _reserved_ports(context: JobContext) -> contextlib.AbstractContextManager[ports.Rendezvous]:
    if context.allocation and not context.allocation.on_first_node:
        return ports.reserved_on(context.clock.nodes[0], supervisor_runtime(context))
    return ports.reserved_here()


def _master_address(context: JobContext, first_host: str) -> str:
    users_choice = context.shape.env.get("MASTER_ADDR")
    if users_choice:
        return users_choice
    if len(context.clock.nodes) == 1:
        return "127.0.0.1"
    return on_fast_network(context, first_host)


def supervisor_runtime(context: JobContext) -> list[str]:
    """The snapshot under the supervisor's own Python, which starts on a node without the job's environment."""
    return [sys.executable, "-I", "-S", str(context.run.snapshot(context.spec.runtime))]


def on_fast_network(context: JobContext, host: str) -> str:
    """The host's name on the network that the profile's host_suffix selects."""
    suffix = context.spec.site.host_suffix
    if not suffix:
        return host
    short_name, _, _ = host.partition(".")
    return short_name + suffix


def _local_dir(context: JobContext) -> str | None:
    if context.allocation is None or not context.spec.site.local_dir:
        return None
    folder = os.path.expandvars(context.spec.site.local_dir)
    if "$" in folder:
        context.say(f"warning: local_dir is {folder}, whose variable is not set in the job; using the temporary folder")
        return None
    if context.spec.site.container:
        with passing_over(SchedulerError):  # starting the ranks will say what is wrong
            ranks.make_folder(context.allocation.nodes, folder)
    return folder or None
