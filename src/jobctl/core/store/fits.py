"""What made a run fit in its GPUs' memory, for the next run of the same kind to start from."""

import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec

_KEPT_S = 30 * 86400  # the GPU may only have been shared that day, and libraries get leaner
# The arguments in which runs may differ, and still need the same memory.
_WITHOUT_EFFECT = (
    "learning_rate", "lr_scheduler", "warmup", "weight_decay", "adam_", "max_grad_norm", "beta", "seed", "data_seed",
    "max_steps", "num_train_epochs", "logging_", "report_to", "run_name", "hub_",
)  # fmt: skip


@dataclass(frozen=True)
class Fit:
    micro_batch: int | None = None
    recomputes: bool = False
    run_id: str = ""  # that found it
    found_at: float = 0.0


def remember(run: Run, spec: JobSpec, micro_batch: int | None, *, recomputes: bool) -> None:
    with passing_over(OSError):
        files.write_json(_path(run, spec), Fit(micro_batch, recomputes, run.id, time.time()))


def recall(run: Run, spec: JobSpec) -> Fit | None:
    with passing_over(OSError, ValueError, TypeError):
        fit = files.read_as(Fit, _path(run, spec))
        if fit and time.time() - fit.found_at < _KEPT_S:
            return fit
    return None


def _path(run: Run, spec: JobSpec) -> Path:
    training = {name: value for name, value in spec.training.items() if not name.startswith(_WITHOUT_EFFECT)}
    data = [[source.name, source.size_bytes, source.fraction] for source in spec.train_data]
    shape = spec.train
    gpus = [spec.cluster, shape.sbatch.get("partition"), shape.sbatch.get("constraint"), shape.gpu_type, shape.ranks]
    sharding = [(spec.deepspeed or {}).get("zero_optimization"), spec.accelerate]
    kind = [spec.task, spec.model, training, data, spec.data, spec.trainer, sharding, gpus]
    digest = hashlib.sha256(json.dumps(kind, sort_keys=True).encode()).hexdigest()
    return run.home / "cache" / f"fit-{run.identity.user}-{digest[:24]}.json"
