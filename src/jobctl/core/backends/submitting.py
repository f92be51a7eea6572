"""sbatch, and what its refusals mean."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jobctl.core.backends import clusters, commands, queries
from jobctl.core.backends.commands import CommandFailed, CommandMissing, call, flags, submission_environment
from jobctl.core.debug_log import passing_over
from jobctl.core.errors import SchedulerError
from jobctl.core.store.jobs import Submission
from jobctl.core.store.spec import Options

# After these, the controller may or may not have done what was asked.
_NO_ANSWER = re.compile(
    r"timed out|Zero Bytes|Unexpected message|Communication connection|Connection reset|missing socket"
    r"|(send|receive|shutdown) failure",
    re.I,
)
_NOT_NOW = re.compile(r"Unable to contact|temporarily|standby mode|Rate limit exceeded", re.I)
_TOO_MANY = re.compile(r"MaxSubmitJob|GrpSubmitJobs", re.I)
_REMEDIES = {
    "invalid partition": "set resources.partition to one that `sinfo -s` lists",
    "invalid account": "set resources.account to one that `sacctmgr show assoc user=$USER` lists",
    "invalid qos": "set resources.qos to one that `sacctmgr show assoc user=$USER format=qos` lists",
    "submitjob": "you are at the site's limit of queued jobs; wait for one to end, or cancel one",
    "time limit is invalid": "lower resources.time; `sinfo -o '%P %l'` gives each partition's limit",
    "maxwall": "lower resources.time; the run saves and continues in a new job at each limit",
    "invalid feature": "set resources.constraint to a feature that `sinfo -o '%P %f'` lists",
    "memory specification": "lower resources.memory; `sinfo -o '%P %m'` gives each node's megabytes",
    "node count": "lower resources.nodes; `sinfo -s` gives each partition's size",
    "node configuration": "no node has these GPUs, CPUs and memory; compare resources with `sinfo -o '%P %G %c %m'`",
    "generic resource": "check resources.gpu_type and the profile's gpu_request against `sinfo -o '%P %G'`",
    "invalid job array": "this site allows no job arrays; submit the runs one by one",
    "invalid node name": "check resources.exclude against `sinfo -N`",
    "unrecognized option": "check the names under resources.sbatch against `man sbatch`",
    "unable to contact": "SLURM's controller is not answering; try again later",
    "was not found": "run this on a cluster's login node, or add --local to train on this machine",
}


def is_silence(words: str) -> bool:
    """Whether a refusal only says that the controller is out of reach."""
    return bool(_NO_ANSWER.search(words) or _NOT_NOW.search(words))


def _remedy_for(words: str) -> str:
    for sign, remedy in _REMEDIES.items():
        if sign in words.lower():
            return remedy
    return "compare the #SBATCH lines of `jobctl plan` with your site's guide"


class Refused(SchedulerError):
    """No job was queued. `words` are SLURM's own."""

    def __init__(self, words: str) -> None:
        super().__init__(f"{words}\n  {_remedy_for(words)}")
        self.words = words
        self.is_about_count = bool(_TOO_MANY.search(words))
        self.is_about_arrays = "job array" in words
        self.is_about_nodes = "node" in words.lower()
        self.temporary = self.is_about_count or is_silence(words)


class Unanswered(SchedulerError):
    """The job may or may not be queued."""


class Request(NamedTuple):
    """A batch script, and all that it is started with."""

    script: Path
    args: list[str]
    in_script: Options
    extra: Options  # known only now, so passed on the command line
    env: Mapping[str, str]
    avoided_nodes: Sequence[str] = ()  # excluded, unless SLURM then refuses the job


Sender = Callable[[Request], str]


def sbatch(request: Request) -> str:
    argv = ["sbatch", "--parsable", *flags(request.extra), str(request.script), *request.args]
    output = call(argv, env=request.env, timeout_s=120)
    # Sites' wrappers print banners around the id.
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", output, re.M)
    if not ids:
        raise CommandFailed(f"Unexpected message from sbatch: {output.strip()}")
    return str(ids[-1])


def held_job(options: Options, name: str) -> str:
    """Queues a job that never starts."""
    options = options | {"hold": True, "job-name": name, "output": "/dev/null"}
    env = submission_environment(options, {})
    return sbatch(Request(Path("--wrap=true"), [], {}, options, env))


def queue_job(request: Request, submission: Submission, send: Sender) -> str:
    """Queues the job on its cluster, and returns its id. Raises Refused or Unanswered."""
    with clusters.on(submission.cluster):
        if commands.target.get():  # submitit cannot be told another cluster
            send = sbatch
        if request.avoided_nodes:
            avoiding = request._replace(extra=request.extra | {"exclude": ",".join(request.avoided_nodes)})
            try:
                return _send_once(avoiding, submission, send)
            except Refused as refusal:
                if not refusal.is_about_nodes:
                    raise
        return _send_once(request, submission, send)


def _send_once(request: Request, submission: Submission, send: Sender) -> str:
    """Queues the job at most once: sbatch can time out and still have queued it."""
    try:
        return send(request)
    except CommandMissing as error:
        raise Refused(str(error)) from None
    except CommandFailed as error:
        words = str(error)
    if not _NO_ANSWER.search(words):
        raise Refused(words)
    for pause_s in (0, 2, 5):
        time.sleep(pause_s)
        with passing_over(SchedulerError):
            job_id = queries.find_by_name(submission.name, submission.user, age_s=0)
            if job_id:
                return job_id
    raise Unanswered(words)


def output_pattern(path: Path) -> str:
    """A path as --output reads it: a backslash anywhere turns patterns off, else % starts one."""
    text = str(path)
    if "\\" in text:
        return text.replace("\\", "\\\\")
    return text.replace("%", "%%")


def fits_in_script(value: str | bool) -> bool:
    """No quoting puts a line break into an #SBATCH line."""
    return not re.search(r"[\n\r]", str(value))
