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
from jobctl.supervisor.post import Post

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


def of(post: Post, *, with_project: bool = True) -> Stage:
    run, spec, local_dir = post.run, post.spec, _local_dir(post)
    copy = post.copy.path() if with_project else None
    entry = containers.entry_for(run, spec, post.shape, [local_dir, copy])
    ours = {
        "JOBCTL_RUN_DIR": str(run.dir),
        "JOBCTL_RUN_ID": run.id,
        "JOBCTL_LAUNCH": str(post.launch),
        **({"JOBCTL_JOB_ID": post.here.job_id} if post.here else {}),
        **({"JOBCTL_LOCAL_DIR": local_dir} if local_dir else {}),
        **({"JOBCTL_CODE_DIR": copy} if copy else {}),
    }
    # A run that a rank of another run submitted must not inherit that one's place.
    inherited = {name: value for name, value in os.environ.items() if name not in _PER_START}
    for name in [each for each in inherited if each.startswith(SECRET_PREFIX) and each not in spec.secrets]:
        del inherited[name]  # another run's, of the same group
    if hub_token := spec.training.get("hub_token"):
        ours["HF_TOKEN"] = hub_token
    shadowed = inherited.keys() & spec.secrets & (post.shape.env | ours).keys()
    inherited |= {placeholders.shadowed(name): inherited[name] for name in shadowed}
    runtime = [*entry.srun, *entry.prefix, spec.python_for(post.shape), str(run.snapshot(spec.runtime))]
    return Stage(runtime, inherited | post.shape.env | entry.env | ours, bool(entry.srun))


@contextlib.contextmanager
def staged(post: Post, log_dir: Path, variables: dict[str, str]) -> Iterator[Stage]:
    """With a place for the ranks to meet, which is held until the block ends."""
    log_dir.mkdir(parents=True, exist_ok=True)
    post.log_dir = log_dir
    stage, nodes = of(post), post.stay.nodes
    elsewhere = post.here is not None and not post.here.on_first_node
    with ports.reserved_on(nodes[0], own_runtime(post)) if elsewhere else ports.reserved_here() as meeting:
        host = post.shape.env.get("MASTER_ADDR") or (
            "127.0.0.1" if len(nodes) == 1 else on_fast_network(post, meeting.host)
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
        for field, value in placeholders.service_values(post.spec.services, variables).items():
            env = {name: text.replace(f"${{{field}}}", value) for name, text in env.items()}
        yield Stage(stage.runtime, env, stage.needs_srun)


def own_runtime(post: Post) -> list[str]:
    """The supervisor's, which starts on a node without the job's environment."""
    return [sys.executable, "-I", "-S", str(post.run.snapshot(post.spec.runtime))]


def on_fast_network(post: Post, host: str) -> str:
    suffix = post.spec.site.host_suffix
    return host.partition(".")[0] + suffix if suffix else host


def _local_dir(post: Post) -> str | None:
    if not (post.here and post.spec.site.local_dir):
        return None
    folder = os.path.expandvars(post.spec.site.local_dir)
    if "$" in folder:
        post.say(f"warning: local_dir is {folder}, whose variable is not set in the job; using the temporary folder")
        return None
    if post.spec.site.container:
        with passing_over(SchedulerError):  # starting the ranks will say what is wrong
            ranks.make_folder(post.here.nodes, folder)
    return folder
