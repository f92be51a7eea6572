"""Pushing a run's results from the login node."""

from dataclasses import dataclass

from jobctl.api.locating import Reference, locate_own
from jobctl.api.online import run_online
from jobctl.core.errors import refuse
from jobctl.core.reconcile import publication
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.store import files
from jobctl.core.store import spec as specs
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
    found, launch = run_state.facts.run, run_state.facts.launch
    spec = specs.read(found, launch, with_secrets=True)
    stored = spec.publishing or {"repository": spec.training.get("hub_model_id"), "private": None, "revision": None}
    target = stored | {"repository": to or stored["repository"], "private": private or stored["private"]}
    offline_runs = sorted(map(str, (found.dir / "wandb").glob("offline-run-*")))
    if not target["repository"] and not offline_runs:
        raise refuse(f"{found.id} names no model on the hub, and has no offline W&B run", "add --to you/model")
    if target["repository"] and not run_state.model_dir and (to or not offline_runs):
        raise refuse(f"{found.id} has no final model; it is {run_state.training.state}", "wait until it has completed")
    python = JobPython.of(
        load_profile(str(found.launch_dir(launch) / "profile.yaml"), found.dir), spec.train.gpu_type, found.home
    )
    given = dict(spec.train.env)
    if hub_token := spec.training.get("hub_token"):
        given["HF_TOKEN"] = hub_token
    # Without a secret that is not exported now, the user's own login counts.
    env = {name: value for name, value in given.items() if "${env:" not in value}
    folders, record = [found.home, found.storage], {}
    if target["repository"] and run_state.model_dir:
        run_online(
            python, found.home, ["publish", *publication.arguments(run_state, target)], env, folders, "the upload"
        )
        record = files.read_json(found.publication(launch))
    if offline_runs:  # in one call, which puts the attempts in order
        run_online(python, found.home, ["module", "wandb", "sync", *offline_runs], env, folders, "wandb sync")
    return Published(record.get("repository"), record.get("commit"), len(offline_runs))
