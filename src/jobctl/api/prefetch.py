"""Downloading a run's inputs on the login node."""

import json
import os
from collections.abc import Sequence

from jobctl.api.locating import Reference
from jobctl.api.online import run_online
from jobctl.core.store import homes
from jobctl.core.store.prefetched import Pin
from jobctl.login.checks import model
from jobctl.login.checks.inspection import hub_of, variables_known_here
from jobctl.login.checks.job_python import JobPython
from jobctl.login.config import sweeps
from jobctl.login.config.load import LoadedExperiment, Loader
from jobctl.login.config.written import WrittenExperiment, read
from jobctl.login.submit import pins, pipelines


def prefetch(file: Reference, overrides: Sequence[str] = (), *, cluster: str | None = None) -> list[Pin]:
    """Downloads the experiment's model and data. Later submissions use these commits, until it is called again."""
    runs = _runs_of(read(os.fspath(file), overrides), overrides, cluster)
    distinct = {repr([pins.on_the_hub(run), run.experiment.evaluation.lm_eval]): run for run in runs}
    downloaded = []
    for loaded in distinct.values():
        downloaded += _prefetch(loaded)
    return list(dict.fromkeys(downloaded))


def _runs_of(written: WrittenExperiment, overrides: Sequence[str], cluster: str | None) -> list[LoadedExperiment]:
    loader = Loader(cluster)
    if written.section("sweep"):
        return [loader.load(point.written) for point in sweeps.expand(written).points]
    if written.section("stages"):
        pipeline = pipelines.prepare_pipeline(written, overrides, cluster, check=False, force=True)
        return [stage.prepared.loaded for stage in pipeline.stages]
    return [loader.load(written)]


def _prefetch(loaded: LoadedExperiment) -> list[Pin]:
    hub = hub_of(loaded, None)
    home = homes.home_for(loaded.profile.home)
    python = JobPython.from_profile(loaded.profile, loaded.gpu_type, home)
    model.check(loaded, hub, python, None, None)
    loaded.findings.raise_if_any()
    wanted = pins.on_the_hub(loaded)
    lm_eval = loaded.experiment.evaluation.lm_eval
    if wanted or lm_eval:
        request = json.dumps({"wanted": list(map(vars, wanted)), "lm_eval": lm_eval})
        env = variables_known_here(loaded) | hub.credentials | loaded.secrets.needed
        hub.downloads.mkdir(parents=True, exist_ok=True)
        folders = [home, hub.home, hub.downloads]
        run_online(python, home, ["prefetch", str(home), request], env, folders, "the download")
    return [pin for pin in pins.prefetched_for(loaded, home).values() if pin]
