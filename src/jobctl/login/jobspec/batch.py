"""global_batch_size = per_device_train_batch_size × ranks × gradient_accumulation_steps."""

from jobctl.core.store.files import Json
from jobctl.core.units import counted
from jobctl.login.config.findings import Findings

KEYS = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
_TRAINERS_BATCH = 8


def settle(training: Json, ranks: int, findings: Findings) -> None:
    """Fills in whichever of the three are missing."""
    for key in KEYS:
        value = training.get(key)
        if value is not None and (type(value) is not int or value < 1):
            findings.add(
                ("training", key),
                f"training.{key} must be a whole number above 0, not {value!r}",
                "write it without quotes",
            )
    if any(findings.spoils("training", key) for key in KEYS):
        return
    total, per_device, accumulation = (training.get(key) for key in KEYS)
    if total is None:
        per_device, accumulation = per_device or _TRAINERS_BATCH, accumulation or 1
        total = per_device * ranks * accumulation
    factors = [counted(ranks, "rank"), *(f"{key} {training[key]}" for key in KEYS[1:] if training.get(key))]
    known = ranks * (per_device or 1) * (accumulation or 1)
    if total % known or (per_device and accumulation and total != known):
        exact = bool(per_device and accumulation)
        lower = total // known * known
        choices = f"{known}, or remove {KEYS[2]}" if exact else " or ".join(str(n) for n in (lower, lower + known) if n)
        cause = f"training.{KEYS[0]} is {total}, which is not {'' if exact else 'a multiple of '}{' × '.join(factors)}"
        findings.add(("training", KEYS[0]), cause, f"set it to {choices}")
        return
    per_rank = total // ranks
    if per_device is None:
        fitting = max(size for size in range(1, _TRAINERS_BATCH + 1) if per_rank % size == 0)
        per_device = per_rank // accumulation if accumulation else fitting
    training.update(zip(KEYS, (total, per_device, per_rank // per_device), strict=True))
