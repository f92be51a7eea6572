"""Reading a run's stored experiment again, with changes. The files that it began with may be gone."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jobctl.experiment import own_code
from jobctl.experiment.inputs import RUN_PREFIX, Inputs
from jobctl.experiment.load import Loaded, load
from jobctl.jobspec import deepspeed
from jobctl.launch import code, record
from jobctl.launch.prepare import Prepared, prepare
from jobctl.runs import checkpoints
from jobctl.runs.facts import Facts
from jobctl.runs.files import Json


def keys_of(overrides: Sequence[str]) -> set[str]:
    return {text.partition("=")[0] for text in overrides}


def load_again(facts: Facts, overrides: Sequence[str], cluster: str | None) -> tuple[Loaded, Json]:
    """Also returns the record of the last launch."""
    earlier, folder = facts.spec, facts.run.launch_dir(facts.launch)
    before = record.read_launch(folder)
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


def new_own_code(loaded: Loaded, facts: Facts) -> list[own_code.Named]:
    """What the overrides name, and the last launch did not."""
    stored = (facts.run.launch_dir(facts.launch) / "experiment.yaml").read_text(encoding="utf-8")
    return [each for each in own_code.named_in(loaded.experiment) if ":" in each.name and each.name not in stored]


def prepare_again(
    facts: Facts, loaded: Loaded, before: Json, *, new_code: bool, check: bool, merged_step: int | None = None
) -> Prepared:
    earlier, model = facts.spec, loaded.experiment.model
    snapshot = None if new_code else _same_code(facts, before)
    prepared = prepare(
        loaded,
        check=check,
        home=facts.run.home,
        snapshot=snapshot,
        workdir=earlier.workdir,
        model_folder=_with_tokenizer(facts),
        merged_step=merged_step,
    )
    spec = dataclasses.replace(prepared.spec, start_from=earlier.start_from)
    if earlier.model and (model.name is None or model.name.startswith(RUN_PREFIX)):  # found at the first launch
        found = {key: earlier.model.get(key) for key in ("name", "revision", "from_scratch")}
        spec = dataclasses.replace(spec, model=spec.model | found)
    return dataclasses.replace(prepared, spec=spec)


def _with_tokenizer(facts: Facts) -> Path | None:
    """The latest checkpoint, which the checks read since the run's first model may be gone."""
    folders = [checkpoints.path(facts.run, each.step) for each in facts.checkpoints[-1:]]
    return next((folder for folder in folders if (folder / "config.json").exists()), None)


def _same_code(facts: Facts, before: Json) -> code.Snapshot:
    spec, diff = facts.spec, b""
    with contextlib.suppress(FileNotFoundError):
        diff = (facts.run.launch_dir(facts.launch) / "git.diff").read_bytes()
    return code.Snapshot(spec.code, spec.program.script if spec.program else None, None, before["git"], diff)
