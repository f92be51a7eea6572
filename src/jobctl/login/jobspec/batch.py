"""global_batch_size = per_device_train_batch_size × ranks × gradient_accumulation_steps."""

from jobctl.core.store.files import Json
from jobctl.core.units import counted
from jobctl.login.config.findings import Findings

TOTAL = "global_batch_size"
PER_DEVICE = "per_device_train_batch_size"
ACCUMULATION = "gradient_accumulation_steps"
KEYS = (TOTAL, PER_DEVICE, ACCUMULATION)
_TRAINERS_BATCH = 8


def sizes(training: Json, ranks: int, findings: Findings) -> Json:
    """All three, with the missing ones derived. Empty after a problem."""
    if not _are_counts(training, findings):
        return {}
    total = training.get(TOTAL)
    per_device = training.get(PER_DEVICE)
    accumulation = training.get(ACCUMULATION)
    if total is None:
        per_device = per_device or _TRAINERS_BATCH
        total = per_device * ranks * (accumulation or 1)
    elif not _divides(training, ranks, findings):
        return {}
    per_rank = total // ranks
    if per_device is None and accumulation:
        per_device = per_rank // accumulation
    elif per_device is None:
        per_device = max(size for size in range(1, _TRAINERS_BATCH + 1) if per_rank % size == 0)
    return {TOTAL: total, PER_DEVICE: per_device, ACCUMULATION: per_rank // per_device}


def _are_counts(training: Json, findings: Findings) -> bool:
    for key in KEYS:
        value = training.get(key)
        if value is not None and (type(value) is not int or value < 1):
            cause = f"training.{key} must be a whole number above 0, not {value!r}"
            findings.add(("training", key), cause, "write it without quotes")
    return not any(findings.has_problem("training", key) for key in KEYS)


def _divides(training: Json, ranks: int, findings: Findings) -> bool:
    """Whether the factors that are given fit the total. Reports it if not."""
    total = training[TOTAL]
    given = [key for key in (PER_DEVICE, ACCUMULATION) if training.get(key)]
    product = ranks
    for key in given:
        product *= training[key]
    factors = " × ".join([counted(ranks, "rank"), *(f"{key} {training[key]}" for key in given)])
    if len(given) == 2:
        if total == product:
            return True
        cause = f"training.{TOTAL} is {total}, which is not {factors}"
        choices = f"{product}, or remove {ACCUMULATION}"
    else:
        if total % product == 0:
            return True
        cause = f"training.{TOTAL} is {total}, which is not a multiple of {factors}"
        lower = total // product * product
        choices = " or ".join(str(size) for size in (lower, lower + product) if size)
    findings.add(("training", TOTAL), cause, f"set it to {choices}")
    return False
