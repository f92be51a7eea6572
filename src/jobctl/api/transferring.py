"""Moving things between the hub and the cluster from the login node, for nodes without internet."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jobctl.api.locating import Reference, locate_own
from jobctl.checks import model
from jobctl.checks.inspection import hub_of
from jobctl.checks.job_python import JobPython, Unreadable
from jobctl.errors import JobctlError, refuse
from jobctl.experiment import sweeps
from jobctl.experiment.load import Loaded, load_profile, read, settle
from jobctl.launch import pins, piping, runtime
from jobctl.reconcile import publication
from jobctl.reconcile.observe import observe_one
from jobctl.runs import files, homes, prefetched
from jobctl.runs import spec as specs
from jobctl.runs.prefetched import Pin

_OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "WANDB_MODE")


@dataclass(frozen=True)
class Published:
    repository: str | None
    commit: str | None
    wandb_runs: int  # offline ones that were synced


def prefetch(file: Reference, overrides: Sequence[str] = (), *, cluster: str | None = None) -> list[Pin]:
    """Downloads the experiment's model and data. Later submissions use these commits, until it is called again."""
    written = read(os.fspath(file), overrides)
    if written.section("sweep"):
        runs = [settle(each.written, cluster) for each in sweeps.expand(written)[1]]
    elif written.section("stages"):
        runs = [
            each.prepared.loaded
            for each in piping.prepare_pipeline(written, overrides, cluster, check=False, force=True).stages
        ]
    else:
        runs = [settle(written, cluster)]
    distinct = {repr([pins.wanted_by(each), each.experiment.evaluation.lm_eval]): each for each in runs}
    return list(dict.fromkeys(pin for loaded in distinct.values() for pin in _prefetch(loaded)))


def _prefetch(loaded: Loaded) -> list[Pin]:
    hub, home = hub_of(loaded, None), homes.home_for(loaded.profile.home)
    python = JobPython.of(
        loaded.profile, loaded.experiment.resources.gpu_type or loaded.profile.resources.gpu_type, home
    )
    model.check(loaded, hub, python, None, None)
    loaded.findings.raise_if_any()
    wanted, lm_eval = pins.wanted_by(loaded), loaded.experiment.evaluation.lm_eval
    if wanted or lm_eval:
        env = {name: value for name, value in (loaded.profile.env | loaded.experiment.env).items() if "\0" not in value}
        request = json.dumps({"wanted": [vars(each) for each in wanted], "lm_eval": lm_eval})
        env |= hub.credentials
        hub.downloads.mkdir(parents=True, exist_ok=True)
        folders = [home, hub.home, hub.downloads]
        _run(python, home, ["prefetch", str(home), request], env | loaded.secrets.needed, folders, "the download")
    return [pin for each in wanted if (pin := prefetched.read(home, each))]


def publish(
    run: Reference | None = None, *, to: str | None = None, private: bool | None = None, cluster: str | None = None
) -> Published:
    """Pushes the run's model to the hub, under `to` or its hub_model_id, and syncs its offline W&B runs."""
    view = observe_one(locate_own(run, cluster))
    found, launch = view.facts.run, view.facts.launch
    spec = specs.read(found, launch, with_secrets=True)
    stored = spec.publishing or {"repository": spec.training.get("hub_model_id"), "private": None, "revision": None}
    target = stored | {"repository": to or stored["repository"], "private": private or stored["private"]}
    offline_runs = sorted(map(str, (found.dir / "wandb").glob("offline-run-*")))
    if not target["repository"] and not offline_runs:
        raise refuse(f"{found.id} names no model on the hub, and has no offline W&B run", "add --to you/model")
    if target["repository"] and not view.model_dir and (to or not offline_runs):
        raise refuse(f"{found.id} has no final model; it is {view.training.state}", "wait until it has completed")
    python = JobPython.of(
        load_profile(str(found.launch_dir(launch) / "profile.yaml"), found.dir), spec.train.gpu_type, found.home
    )
    env = {name: value for name, value in spec.train.env.items() if "${env:" not in value}
    if hub_token := spec.training.get("hub_token"):
        env["HF_TOKEN"] = hub_token
    folders, record = [found.home, found.storage], {}
    if target["repository"] and view.model_dir:
        _run(python, found.home, ["publish", *publication.arguments(view, target)], env, folders, "the upload")
        record = files.read_json(found.publication(launch))
    if offline_runs:  # in one call, which puts the attempts in order
        _run(python, found.home, ["module", "wandb", "sync", *offline_runs], env, folders, "wandb sync")
    return Published(record.get("repository"), record.get("commit"), len(offline_runs))


def _run(
    python: JobPython, home: Path, role: list[str], env: Mapping[str, str], folders: list[Path], what: str
) -> None:
    """In the job's Python, which has the hub's libraries. Its progress goes to stderr."""
    snapshot = runtime.snapshot()
    snapshot.store(home)
    try:
        argv, own = python.command([*map(str, folders)])
    except Unreadable:
        argv, own = [sys.executable], {}
    online = {name: value for name, value in (os.environ | env | own).items() if name not in _OFFLINE}
    if subprocess.run([*argv, str(home / "snapshots" / snapshot.name), *role], env=online, stdout=2).returncode:
        raise JobctlError(f"{what} failed, for the reason above; it can be repeated")
