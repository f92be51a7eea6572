"""What a rank is started with: its command, inside the container if there is one, and its variables."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.backends import containers, ranks
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store import placeholders
from jobctl.core.store.placeholders import SECRET_PREFIX
from jobctl.supervisor import ports
from jobctl.supervisor.context import JobContext

_PER_START = (
    "JOBCTL_ATTEMPT",
    "JOBCTL_EVAL_STEP",
    "JOBCTL_AMENDMENT",
    "JOBCTL_RESUME_FROM",
    "JOBCTL_RESUME_STEP",
    "JOBCTL_JOB_ID",
    "JOBCTL_LOCAL_DIR",
    "JOBCTL_CODE_DIR",
)


@dataclass(frozen=True)
class Stage:
    runtime: list[str]
    env: dict[str, str]
    needs_srun: bool  # the command begins with options for it

    def command(self, role: str, *args: str) -> list[str]:
        return [*self.runtime, role, *args]


def stage_for(context: JobContext, *, with_project: bool = True) -> Stage:
    run, spec, local_dir = context.run, context.spec, _local_dir(context)
    copy = context.copy.path() if with_project else None
    entry = containers.entry_for(run, spec, context.shape, [local_dir, copy])
    ours = {
        "JOBCTL_RUN_DIR": str(run.dir),
        "JOBCTL_RUN_ID": run.id,
        "JOBCTL_LAUNCH": str(context.launch),
        **({"JOBCTL_JOB_ID": context.here.job_id} if context.here else {}),
        **({"JOBCTL_LOCAL_DIR": local_dir} if local_dir else {}),
        **({"JOBCTL_CODE_DIR": copy} if copy else {}),
    }
    # A run that a rank of another run submitted must not inherit that one's place.
    inherited = {name: value for name, value in os.environ.items() if name not in _PER_START}
    for name in [each for each in inherited if each.startswith(SECRET_PREFIX) and each not in spec.secrets]:
        del inherited[name]  # another run's, of the same group
    if hub_token := spec.training.get("hub_token"):
        ours["HF_TOKEN"] = hub_token
    shadowed = inherited.keys() & spec.secrets & (context.shape.env | ours).keys()
    inherited |= {placeholders.shadowed(name): inherited[name] for name in shadowed}
    runtime = [*entry.srun, *entry.prefix, spec.python_for(context.shape), str(run.snapshot(spec.runtime))]
    return Stage(runtime, inherited | context.shape.env | entry.env | ours, bool(entry.srun))


@contextlib.contextmanager
def staged(context: JobContext, log_dir: Path, variables: dict[str, str]) -> Iterator[Stage]:
    """With a place for the ranks to meet, which is held until the block ends."""
    log_dir.mkdir(parents=True, exist_ok=True)
    context.log_dir = log_dir
    stage, nodes = stage_for(context), context.stay.nodes
    elsewhere = context.here is not None and not context.here.on_first_node
    with ports.reserved_on(nodes[0], supervisor_runtime(context)) if elsewhere else ports.reserved_here() as meeting:
        host = context.shape.env.get("MASTER_ADDR") or (
            "127.0.0.1" if len(nodes) == 1 else on_fast_network(context, meeting.host)
        )
        ours = {
            "MASTER_ADDR": host,
            "MASTER_PORT": str(meeting.torch_port),
            "JOBCTL_AGREEMENT_ADDRESS": f"{host}:{meeting.agreement_port}",
            "JOBCTL_AGREEMENT_PASSWORD": os.urandom(8).hex(),
            "JOBCTL_START_ID": os.urandom(8).hex(),
            "JOBCTL_LOG_DIR": str(log_dir),
        }
        defaults = {"GLOO_SOCKET_IFNAME": "lo"} if len(nodes) == 1 else {}
        env = defaults | stage.env | ours | variables
        for field, value in placeholders.service_values(context.spec.services, variables).items():
            env = {name: text.replace(f"${{{field}}}", value) for name, text in env.items()}
        yield Stage(stage.runtime, env, stage.needs_srun)


def supervisor_runtime(context: JobContext) -> list[str]:
    """The supervisor's, which starts on a node without the job's environment."""
    return [sys.executable, "-I", "-S", str(context.run.snapshot(context.spec.runtime))]


def on_fast_network(context: JobContext, host: str) -> str:
    suffix = context.spec.site.host_suffix
    return host.partition(".")[0] + suffix if suffix else host


def _local_dir(context: JobContext) -> str | None:
    if not (context.here and context.spec.site.local_dir):
        return None
    folder = os.path.expandvars(context.spec.site.local_dir)
    if "$" in folder:
        context.say(f"warning: local_dir is {folder}, whose variable is not set in the job; using the temporary folder")
        return None
    if context.spec.site.container:
        with passing_over(SchedulerError):  # starting the ranks will say what is wrong
            ranks.make_folder(context.here.nodes, folder)
    return folder
