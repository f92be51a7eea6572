"""Knowing an experiment again, so that it is not paid for twice unawares."""

import hashlib
import json

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import InputError
from jobctl.core.store import attempts, digests, placeholders
from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.login.submit.prepare import PreparedRun

# They change where and how a run goes, and not what it learns.
_CIRCUMSTANCES = ("name", "tags", "resources", "recovery", "budget", "notify", "cluster", "backend")
_SPLIT_OF_THE_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")


def digest(prepared: PreparedRun, more: object = None) -> str:
    """A digest of the settings and the data."""
    experiment = _without(prepared.experiment, _CIRCUMSTANCES)
    experiment["training"] = _without(experiment.get("training", {}), _SPLIT_OF_THE_BATCH)
    experiment["evaluation"] = _without(experiment.get("evaluation", {}), ("resources",))
    data = [file.sha256 or [file.size_bytes, file.modified_at] for file in prepared.spec.data_files()]
    text = json.dumps([experiment, data, more], sort_keys=True)
    for variable in filter(placeholders.is_one_runs_secret, prepared.spec.secrets):  # which is new each time
        text = text.replace(variable, variable.rpartition("_")[0])
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def remember(run: Run, prepared: PreparedRun) -> None:
    digests.add(run, _digest_with_code(prepared))


def point_out(prepared: PreparedRun) -> None:
    if prepared.loaded.experiment.parent:  # which may have moved on
        return
    for run_id in reversed(prepared.shared.earlier_runs(prepared.home).get(_digest_with_code(prepared), [])):
        with passing_over(InputError, OSError):
            run = Run.open(prepared.home / "runs" / run_id)
            if attempts.has_completed(run, run.last_launch()):
                prepared.notes.append(f"run {run.id} has completed this same experiment; see `jobctl show {run.id}`")
                return


def _digest_with_code(prepared: PreparedRun) -> str:
    spec = prepared.spec
    code = None
    if spec.program or spec.runs_own_code:
        code = [spec.code.snapshot, spec.train.ranks]
    versions = [spec.commits, [vars(file) for file in spec.model_files]]
    return digest(prepared, [code, versions])


def _without(section: Json, keys: tuple[str, ...]) -> Json:
    return {key: value for key, value in section.items() if key not in keys}
