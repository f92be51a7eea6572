"""Which runs of a sweep are so alike that work for one holds for the others.

Each key is the whole experiment less what is named here, so a new setting counts until somebody says otherwise.
"""

import functools
from typing import Any

from jobctl.login.config.load import LoadedExperiment
from jobctl.login.config.validation import as_data

# These change neither what the model and the data must be like, nor what a run costs.
_TUNING = ("learning_rate", "seed", "data_seed", "weight_decay", "warmup_steps", "lr_scheduler_type", "max_grad_norm")


class Likeness:
    def __init__(self, loaded: LoadedExperiment) -> None:
        experiment = as_data(loaded.experiment)
        del experiment["name"]
        self._experiment = experiment
        self._rest = repr([as_data(loaded.profile), loaded.inputs])

    @functools.cached_property
    def apart_from_tuning(self) -> str:
        training = {key: value for key, value in self._experiment["training"].items() if key not in _TUNING}
        return repr(self._experiment | {"training": training}) + self._rest

    @functools.cached_property
    def of_code(self) -> str:
        """For work on the code that an experiment names. Numbers and a program's own settings name none."""
        settings = {key: value for key, value in self._experiment.items() if key not in ("args", "env")}
        return repr(_without_numbers(settings)) + self._rest


def _without_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_numbers(item) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return 0
