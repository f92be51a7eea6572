"""Reading a run's stored experiment again, with changes. The files that it began with may be gone."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import checkpoints, hub_commits
from jobctl.core.store.facts import Facts
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource, all_sources
from jobctl.login.config import own_code
from jobctl.login.config.inputs import RUN_PREFIX, Inputs
from jobctl.login.config.load import LoadedExperiment, load
from jobctl.login.jobspec import deepspeed
from jobctl.login.snapshot import code
from jobctl.login.submit.prepare import PreparedRun, prepare


def keys_of(overrides: Sequence[str]) -> set[str]:
    return {text.partition("=")[0] for text in overrides}


def load_again(facts: Facts, overrides: Sequence[str], cluster: str | None) -> tuple[LoadedExperiment, Json]:
    """Also returns the record of the last launch."""
    earlier, folder = facts.spec, facts.run.launch_dir(facts.launch)
    before = facts.launch_record
    inputs = Inputs(
        list(earlier.train_data),
        dict(earlier.eval_data),
        earlier.deepspeed and (earlier.deepspeed if earlier.program else deepspeed.released(earlier.deepspeed)),
        earlier.model.get("chat_template"),
        earlier.accelerate,
    )
    loaded = load(folder / "experiment.yaml", overrides, cluster or str(folder / "profile.yaml"), inputs)
    loaded.file = Path(before["file"])
    if cluster is None:
        loaded.experiment.cluster = before["experiment"].get("cluster")
    return loaded, before


def new_own_code(loaded: LoadedExperiment, facts: Facts) -> list[own_code.Named]:
    """What the overrides name, and the last launch did not."""
    stored = (facts.run.launch_dir(facts.launch) / "experiment.yaml").read_text(encoding="utf-8")
    return [each for each in own_code.named_in(loaded.experiment) if ":" in each.name and each.name not in stored]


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
    earlier, model = facts.spec, loaded.experiment.model
    snapshot = None if new_code else same_code(facts)
    prepared = prepare(
        loaded,
        check=check,
        home=facts.run.home,
        snapshot=snapshot,
        workdir=earlier.workdir,
        model_folder=_with_tokenizer(facts),
        merged_step=merged_step,
        commits=_commits_kept(facts, keys),
    )
    spec = dataclasses.replace(prepared.spec, start_from=earlier.start_from)
    if not keys & {"model", "model.name", "model.tokenizer_path"}:
        spec = dataclasses.replace(spec, model_files=earlier.model_files)
    if earlier.model and (model.name is None or model.name.startswith(RUN_PREFIX)):  # found at the first launch
        found = {key: earlier.model.get(key) for key in ("name", "revision", "from_scratch")}
        spec = dataclasses.replace(spec, model=spec.model | found)
    return dataclasses.replace(prepared, spec=spec)


def commits_of(facts: Facts) -> dict[str, str]:
    """Those that were pinned, and those that a job found."""
    spec = facts.spec
    repositories = [hub_commits.of_model(spec), hub_commits.of_tokenizer(spec)]
    repositories += map(hub_commits.of_source, all_sources(spec.train_data, spec.eval_data))
    found = {each.key: facts.commit_of(each) for each in repositories if each.may_move}
    return spec.commits | {key: commit for key, commit in found.items() if commit}


def _commits_kept(facts: Facts, keys: set[str]) -> dict[str, str]:
    """Data that may have been mended is taken as it is now."""
    mended: list[DataSource] = []
    if _failed_on_its_data(facts) and not facts.checkpoints:
        mended = all_sources(facts.spec.train_data, facts.spec.eval_data)
    elif "data.train" in keys:
        mended = facts.spec.train_data
    dropped = {hub_commits.of_source(each).key for each in mended}
    return {key: commit for key, commit in commits_of(facts).items() if key not in dropped}


def _failed_on_its_data(facts: Facts) -> bool:
    if facts.outcome is None or facts.outcome.diagnosis is None:
        return False
    return facts.outcome.diagnosis.cause == "bad_data"


def _with_tokenizer(facts: Facts) -> Path | None:
    """The latest checkpoint, which the checks read since the run's first model may be gone."""
    folders = [checkpoints.path(facts.run, each.step) for each in facts.checkpoints[-1:]]
    return next((folder for folder in folders if (folder / "config.json").exists()), None)


def same_code(facts: Facts) -> code.Snapshot:
    spec, diff = facts.spec, b""
    with passing_over(FileNotFoundError):
        diff = (facts.run.launch_dir(facts.launch) / "git.diff").read_bytes()
    return code.Snapshot(
        spec.code, spec.program.script if spec.program else None, None, facts.launch_record["git"], diff
    )
