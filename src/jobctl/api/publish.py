"""Pushing a run's results from the login node."""

from dataclasses import dataclass

from jobctl.api.locating import Reference, locate_own
from jobctl.api.online import run_online
from jobctl.core.errors import refuse
from jobctl.core.reconcile import publication
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.store import files
from jobctl.core.store import spec as specs
from jobctl.core.store.spec import Publishing
from jobctl.login.checks.job_python import JobPython
from jobctl.login.config.load import load_profile


@dataclass(frozen=True)
class Published:
    repository: str | None
    commit: str | None
    wandb_runs: int  # offline ones that were synced


def publish(
    run: Reference | None = None, *, to: str | None = None, private: bool | None = None, cluster: str | None = None
) -> Published:
    """Pushes the run's model to the hub, under `to` or its hub_model_id, and syncs its offline W&B runs."""
    run_state = observe_one(locate_own(run, cluster))
    located = run_state.facts.run
    launch = run_state.facts.launch
    spec = specs.read(located, launch, with_secrets=True)
    stored = spec.publishing or Publishing(repository=spec.training.get("hub_model_id"), private=None, revision=None)
    target = stored.copy()
    target["repository"] = to or stored["repository"]
    target["private"] = private or stored["private"]
    offline_runs = sorted(map(str, located.wandb_dir.glob("offline-run-*")))
    if not target["repository"] and not offline_runs:
        raise refuse(f"{located.id} names no model on the hub, and has no offline W&B run", "add --to you/model")
    if target["repository"] and not run_state.model_dir and (to or not offline_runs):
        raise refuse(
            f"{located.id} has no final model; it is {run_state.training.state}", "wait until it has completed"
        )
    profile = load_profile(str(located.profile_file(launch)), located.dir)
    python = JobPython.from_profile(profile, spec.train.gpu_type, located.home)

    def call(role: list[str], what: str) -> None:
        run_online(python, located.home, role, _variables_of(spec), [located.home, located.storage], what)

    record = {}
    if target["repository"] and run_state.model_dir:
        call(["publish", *publication.arguments(run_state, target)], "the upload")
        record = files.read_json(located.publication(launch))
    if offline_runs:  # in one call, which puts the attempts in order
        call(["module", "wandb", "sync", *offline_runs], "wandb sync")
    return Published(record.get("repository"), record.get("commit"), len(offline_runs))


def _variables_of(spec: specs.JobSpec) -> dict[str, str]:
    """Less a secret that is not exported now, in whose place the user's own login counts."""
    variables = dict(spec.train.env)
    if spec.training.get("hub_token"):
        variables["HF_TOKEN"] = spec.training["hub_token"]
    return {name: value for name, value in variables.items() if "${env:" not in value}
