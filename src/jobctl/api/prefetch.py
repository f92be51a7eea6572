"""Downloading a run's inputs on the login node."""

import json
import os
from collections.abc import Sequence

from jobctl.api.locating import Reference
from jobctl.api.online import run_online
from jobctl.core.store import homes, prefetched
from jobctl.core.store.prefetched import Pin
from jobctl.login.checks import model
from jobctl.login.checks.inspection import hub_of
from jobctl.login.checks.job_python import JobPython
from jobctl.login.config import sweeps
from jobctl.login.config.load import LoadedExperiment, read, settle
from jobctl.login.submit import pins, pipelines


def prefetch(file: Reference, overrides: Sequence[str] = (), *, cluster: str | None = None) -> list[Pin]:
    """Downloads the experiment's model and data. Later submissions use these commits, until it is called again."""
    written = read(os.fspath(file), overrides)
    if written.section("sweep"):
        runs = [settle(each.written, cluster) for each in sweeps.expand(written)[1]]
    elif written.section("stages"):
        runs = [
            each.prepared.loaded
            for each in pipelines.prepare_pipeline(written, overrides, cluster, check=False, force=True).stages
        ]
    else:
        runs = [settle(written, cluster)]
    distinct = {repr([pins.wanted_by(each), each.experiment.evaluation.lm_eval]): each for each in runs}
    return list(dict.fromkeys(pin for loaded in distinct.values() for pin in _prefetch(loaded)))


def _prefetch(loaded: LoadedExperiment) -> list[Pin]:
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
        run_online(python, home, ["prefetch", str(home), request], env | loaded.secrets.needed, folders, "the download")
    return [pin for each in wanted if (pin := prefetched.read(home, each))]
