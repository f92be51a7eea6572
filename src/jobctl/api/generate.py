"""Answering a file of prompts with a model."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from jobctl.api.locating import Reference, homes_to_search
from jobctl.api.submit import Submissions, equivalent_command, submit_one, with_backend
from jobctl.core.catalog import GENERATE_TASK
from jobctl.core.errors import InputError, refuse
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.state.run_state import RunState
from jobctl.core.store import homes
from jobctl.core.store.run import Run
from jobctl.login.config import load
from jobctl.login.config.inputs import RUN_PREFIX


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
    model, file = os.fspath(model), os.fspath(file)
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
    given = [f"{key}={_as_text(value)}" for key, value in settings.items() if value]
    written = load.from_command_line(GENERATE_TASK, with_backend([*given, *overrides], local))
    load.require_one_run(written)
    return submit_one(written, cluster, argv, check=check, force=force, notes=notes)


def _as_text(value: str) -> str:
    """So that an override takes a name as it stands."""
    return json.dumps(value.replace("${", "$${"), ensure_ascii=False)


def _model_name(model: str, cluster: str | None) -> tuple[str, list[str]]:
    """As model.name takes it, and what the user should know of that choice."""
    name, at, which = model.removeprefix(RUN_PREFIX).rpartition("@")
    if not at or os.path.exists(model):
        name, which = model.removeprefix(RUN_PREFIX), ""
    run = _run_named(name, cluster, must_exist=model.startswith(RUN_PREFIX))
    if run is None:
        return model, []
    run_state = observe_one(run)
    if run_state.facts.spec.generating:
        raise refuse(f"{run.id} has generated, and holds no model", "name the run that trained one")
    if not which and run_state.facts.spec.program and run_state.model_dir:
        return str(run_state.model_dir), []
    which = which or ("latest" if run_state.best_step is None else "best")
    return f"{RUN_PREFIX}{run.id}@{which}", _on_preprocessing(run_state)


def _run_named(name: str, cluster: str | None, *, must_exist: bool) -> Run | None:
    is_other_folder = os.path.exists(name) and not os.path.isfile(os.path.join(name, "run.json"))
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
        return [
            f"{run_state.facts.run.id} was trained on preprocessed data; add data.preprocess=… if prompts need the same"
        ]
    return []
