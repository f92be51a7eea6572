"""Reading a run's stored experiment again, with changes. The files that it began with may be gone."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.locations import HubRepo, LocalPath
from jobctl.core.store import checkpoints, hub_commits
from jobctl.core.store.facts import Facts
from jobctl.core.store.files import Json
from jobctl.core.store.spec import BatchScript, DataSource, Program, Shape, all_sources
from jobctl.login.config import own_code
from jobctl.login.config.compose import Override, keys_of
from jobctl.login.config.inputs import Inputs
from jobctl.login.config.load import LoadedExperiment, load
from jobctl.login.config.own_code import NamedCode
from jobctl.login.jobspec import deepspeed
from jobctl.login.snapshot import code
from jobctl.login.submit.prepare import Earlier, PreparedRun, prepare


def load_again(facts: Facts, overrides: Sequence[Override], cluster: str | None) -> LoadedExperiment:
    earlier = facts.spec
    config = earlier.deepspeed
    if config and not earlier.program:
        config = deepspeed.released(config)
    inputs = Inputs(
        earlier.train_data, earlier.eval_data, config, earlier.model.get("chat_template"), earlier.accelerate
    )
    profile = cluster or str(facts.run.profile_file(facts.launch))
    loaded = load(facts.run.experiment_file(facts.launch), overrides, profile, inputs)
    if not earlier.batch:
        loaded = _filling_nodes_first(loaded, facts, keys_of(overrides))
    if cluster is None:
        loaded = loaded.with_experiment(cluster=facts.launch_record["experiment"].get("cluster"))
    return dataclasses.replace(loaded, file=Path(facts.launch_record["file"]))


def _filling_nodes_first(loaded: LoadedExperiment, facts: Facts, keys: set[str]) -> LoadedExperiment:
    """A job on one node has its total as its gpus_per_node, which would spread a larger total over many nodes."""
    profile = loaded.profile
    if not (profile.resources.gpus_per_node or profile.gpu_type(loaded.gpu_type).resources.gpus_per_node):
        return loaded

    def has_new_total(section: str, shape: Shape) -> bool:
        return shape.nodes == 1 and f"{section}.gpus" in keys and f"{section}.gpus_per_node" not in keys

    if has_new_total("resources", facts.spec.train):
        loaded = loaded.with_experiment(resources=loaded.experiment.resources.updated(gpus_per_node=None))
    if has_new_total("evaluation.resources", facts.spec.shape(evaluating=True)):
        evaluation = loaded.experiment.evaluation
        evaluation = evaluation.updated(resources=evaluation.resources.updated(gpus_per_node=None))
        loaded = loaded.with_experiment(evaluation=evaluation)
    return loaded


def new_own_code(loaded: LoadedExperiment, facts: Facts) -> list[NamedCode]:
    """What the overrides name, and the last launch did not."""
    stored = facts.run.experiment_file(facts.launch).read_text(encoding="utf-8")
    return [named for named in own_code.named_in(loaded.experiment) if ":" in named.name and named.name not in stored]


def prepare_again(
    facts: Facts,
    loaded: LoadedExperiment,
    keys: set[str],
    *,
    new_code: bool,
    check: bool,
    merged_step: int | None = None,
) -> PreparedRun:
    """`keys` are those that were overridden. What they name is taken as it is now, and the rest as it was."""
    earlier = Earlier(
        home=facts.run.home,
        snapshot=None if new_code else same_code(facts),
        workdir=facts.spec.workdir,
        commits=_commits_kept(facts, keys),
        model_folder=_latest_with_config(facts),
        merged_step=merged_step,
    )
    prepared = prepare(loaded, check=check, earlier=earlier)
    kept: Json = {"start_from": facts.spec.start_from}
    if not keys & {"model", "model.name", "model.tokenizer_path"}:
        kept["model_files"] = facts.spec.model_files
    program = prepared.spec.program
    if program and facts.spec.program and "command" not in keys:
        bin_dir = facts.spec.program.bin_dir or program.bin_dir
        kept["program"] = dataclasses.replace(program, bin_dir=bin_dir, batch=_batch_kept(program, facts, new_code))
    was_inherited = not isinstance(loaded.experiment.model.location, LocalPath | HubRepo)
    if facts.spec.model and was_inherited:
        kept["model"] = prepared.spec.model | original_of(facts.spec.model)
    return prepared.with_spec(**kept)


def _batch_kept(program: Program, facts: Facts, new_code: bool) -> BatchScript | None:
    """What was read from the script's text and from the working directory stays as it was."""
    earlier = facts.spec.batch
    if program.batch is None or earlier is None:
        return program.batch
    batch = dataclasses.replace(program.batch, folder=earlier.folder)
    if new_code:
        return batch
    return dataclasses.replace(
        batch,
        needs_task_prolog=earlier.needs_task_prolog,
        kills_by_name=earlier.kills_by_name,
        tools_allowed_to_fail=earlier.tools_allowed_to_fail,
    )


def original_of(model: Json) -> Json:
    """The keys of a spec's model that say what it was built from."""
    return {key: model.get(key) for key in ("name", "revision", "from_scratch")}


def commits_of(facts: Facts) -> dict[str, str]:
    """Those that were pinned, and those that a job found."""
    spec = facts.spec
    repositories = [hub_commits.model_repository(spec), hub_commits.tokenizer_repository(spec)]
    repositories += map(hub_commits.source_repository, all_sources(spec.train_data, spec.eval_data))
    commits = dict(spec.commits)
    for repository in repositories:
        commit = repository.may_move and facts.commit_of(repository)
        if commit:
            commits[repository.key] = commit
    return commits


def _commits_kept(facts: Facts, keys: set[str]) -> dict[str, str]:
    """Data that may have been mended is taken as it is now."""
    mended: list[DataSource] = []
    if _failed_on_its_data(facts) and not facts.checkpoints:
        mended = all_sources(facts.spec.train_data, facts.spec.eval_data)
    elif "data.train" in keys:
        mended = facts.spec.train_data
    dropped = {hub_commits.source_repository(source).key for source in mended}
    return {key: commit for key, commit in commits_of(facts).items() if key not in dropped}


def _failed_on_its_data(facts: Facts) -> bool:
    if facts.outcome is None or facts.outcome.diagnosis is None:
        return False
    return facts.outcome.diagnosis.cause == "bad_data"


def _latest_with_config(facts: Facts) -> Path | None:
    """The latest checkpoint, which the checks read since the run's first model may be gone."""
    saved = checkpoints.with_model(facts.checkpoints)
    if not saved:
        return None
    folder = checkpoints.path(facts.run, saved[-1].step)
    return folder if (folder / "config.json").exists() else None


def same_code(facts: Facts) -> code.Snapshot:
    diff = b""
    with passing_over(FileNotFoundError):
        diff = facts.run.git_diff_file(facts.launch).read_bytes()
    script = facts.spec.program.script if facts.spec.program else None
    return code.Snapshot(facts.spec.code, script, None, facts.launch_record["git"], diff)
