"""Testing a profile in a job."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jobctl.api.wait import wait
from jobctl.core.backends.submitting import Refused
from jobctl.core.errors import SchedulerError
from jobctl.core.reconcile.observe import observe_one
from jobctl.login.checks import cluster as clusters
from jobctl.login.checks import misfits
from jobctl.login.config import profiles
from jobctl.login.config.load import load, load_profile
from jobctl.login.config.profile_schema import Profile
from jobctl.login.report.status import RunStatus
from jobctl.login.setup import health
from jobctl.login.setup.health import Finding
from jobctl.login.submit import start
from jobctl.login.submit.prepare import prepare

_DOCTOR = """\
name: doctor
module: jobctl.ranks.starter.probe
args: [{device}]
resources: {{nodes: {nodes}, gpus_per_node: {gpus}, time: 10m}}
recovery: {{max_restarts: 0, hang_timeout: 3m, startup_timeout: 3m, chain: 1}}
"""


@dataclass(frozen=True)
class Checkup:
    ok: bool
    run: str
    profile: str | None
    findings: list[Finding]


def doctor(
    overrides: Sequence[str] = (),
    *,
    cluster: str | None = None,
    on_update: Callable[[RunStatus], None] | None = None,
    command: Sequence[str] | None = None,
) -> Checkup:
    """Tests a profile in a short job on two nodes, and waits for it. The job is a run like any other."""
    named = cluster or os.environ.get("JOBCTL_CLUSTER") or profiles.only_one(Path.cwd())
    path = profiles.path_of(named) if named else None
    profile = load_profile(path, Path.cwd())
    gpus = 0 if profile.resources.gpus_per_node == 0 else 1
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "doctor.yaml")
        file.write_text(_DOCTOR.format(device=profile.device, nodes=_node_count(profile), gpus=gpus))
        loaded = load(file, overrides, path).with_profile(requeue=True)  # in order to try it
        prepared = prepare(loaded, check=True, mode="doctor")
    run = start.create(prepared, command or ["jobctl", "doctor", *overrides])
    run.doctors_mark.touch()
    start.submit_first(run, prepared)
    wait(run.dir, on_update=on_update)
    findings = health.findings_of(observe_one(run), may_submit=profile.submit_from_job, may_requeue=profile.requeue)
    return Checkup(all(finding.ok is not False for finding in findings), run.id, path, findings)


def _node_count(profile: Profile) -> int:
    """Two, unless the partition has only one."""
    try:
        partitions = misfits.chosen(profile.resources, clusters.Cluster(None).layout())
    except SchedulerError as error:
        raise Refused(str(error)) from None
    sizes = [sum(nodes.count for nodes in partition.nodes) for partition in partitions]
    return 1 if max(sizes, default=0) == 1 else 2
