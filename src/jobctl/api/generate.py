"""Answering a file of prompts with a model."""

import os
from collections.abc import Sequence
from pathlib import Path

from jobctl.api.locating import Reference, homes_to_search
from jobctl.api.recorded_command import equivalent_command
from jobctl.api.submit import Submissions, submit_one, with_backend
from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.errors import InputError, refuse
from jobctl.core.locations import RUN_PREFIX, RunCheckpoint
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state.run_state import RunState
from jobctl.core.store import homes
from jobctl.core.store.run import IDENTITY_FILE, Run
from jobctl.login.config import compose, written


def generate(
    model: Reference,
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    output: Reference | None = None,
    cluster: str | None = None,
    local: bool = False,
    check: bool = True,
    force: bool = False,
    command: Sequence[str] | None = None,
) -> Submissions:
    """Submits a run with `task: generate`. `model` is a run, a hub id or a folder."""
    model = os.fspath(model)
    file = os.fspath(file)
    output_path = os.fspath(output) if output else None
    flags = {"output": output_path, "cluster": cluster, "local": local, "no_check": not check, "force": force}
    argv = command or equivalent_command("generate", model, [file, *overrides], **flags)
    name, notes = _model_name(model, cluster)
    settings = {
        "name": f"generate-{Path(file).name.partition('.')[0]}",
        "task": GENERATE_TASK,
        "model.name": name,
        "data.prompts.name": file,
        "output": output_path,
    }
    given = compose.settings({key: value for key, value in settings.items() if value})
    experiment = written.from_command_line(GENERATE_TASK, with_backend([*given, *overrides], local))
    experiment.require_one_run()
    return submit_one(experiment, cluster, argv, check=check, force=force, notes=notes)


def _model_name(model: str, cluster: str | None) -> tuple[str, list[str]]:
    """The model as model.name takes it, and what the user should know of that choice."""
    named = RunCheckpoint(model.removeprefix(RUN_PREFIX), which="")
    if "@" in model and not os.path.exists(model):
        named = RunCheckpoint.parse(model)
    run = _run_named(named.run, cluster, must_exist=model.startswith(RUN_PREFIX))
    if run is None:
        return model, []
    run_state = observe_one(run)
    if run_state.facts.spec.generating:
        raise refuse(f"{run.id} has generated, and holds no model", "name the run that trained one")
    if not named.which and run_state.facts.spec.program and run_state.model_dir:
        return str(run_state.model_dir), []
    default = "latest" if run_state.best_step is None else "best"
    return RunCheckpoint(run.id, named.which or default).as_model_name, _on_preprocessing(run_state)


def _run_named(name: str, cluster: str | None, *, must_exist: bool) -> Run | None:
    is_other_folder = os.path.exists(name) and not os.path.isfile(os.path.join(name, IDENTITY_FILE))
    if is_other_folder and not must_exist:
        return None
    try:
        return homes.find(homes_to_search(cluster), name)
    except InputError:
        if must_exist:
            raise
        return None


def _on_preprocessing(run_state: RunState) -> list[str]:
    spec = run_state.facts.spec
    if spec.data.get("preprocess") or any(source.options.get("preprocess") for source in spec.train_data):
        run_id = run_state.facts.run.id
        return [f"{run_id} was trained on preprocessed data; add data.preprocess=… if prompts need the same"]
    return []
