"""The settings of `task: generate`."""

import os
from pathlib import Path

from jobctl.core.store.files import Json
from jobctl.core.store.spec import Generating
from jobctl.login.config.document import label
from jobctl.login.config.load import LoadedExperiment

OWN_KEYS = {"batch_size": 8, "seed": 0}  # under `generation`, with their defaults
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")
_LEAST = {"batch_size": 1, "seed": 0, "max_new_tokens": 1, "min_new_tokens": 0, "num_beams": 1, "top_k": 0}
_NUMBERS = ("temperature", "top_p", "min_p", "typical_p", "repetition_penalty")
_REFUSED = {
    "num_return_sequences": "each row gets one generation; for more, sweep over seeds",
    "max_length": "it would count the padding too; set generation.max_new_tokens",
    "return_dict_in_generate": "remove it",
}


def spec(loaded: LoadedExperiment) -> Generating:
    given = {name: value for name, value in loaded.experiment.generation.items() if value is not None}
    _check_values(loaded, given)
    _check_output(loaded)
    settings = OWN_KEYS | given
    arguments = {name: value for name, value in given.items() if name not in OWN_KEYS}
    return Generating(_with_do_sample(arguments), settings["batch_size"], settings["seed"], loaded.experiment.output)


def _with_do_sample(arguments: Json) -> Json:
    """transformers ignores a temperature unless it is told to sample, and refuses one of 0."""
    if arguments.get("temperature") == 0:
        return {name: value for name, value in arguments.items() if name not in _SAMPLING} | {"do_sample": False}
    if arguments.keys() & _SAMPLING:
        return {"do_sample": True} | arguments
    return arguments


def _check_values(loaded: LoadedExperiment, given: Json) -> None:
    for name, value in given.items():
        path = ("generation", name)
        cause = f"generation.{name} cannot be {value!r}"
        if name in _REFUSED:
            loaded.findings.add(path, f"generation.{name} cannot be set", _REFUSED[name])
        elif name in _LEAST and (type(value) is not int or value < _LEAST[name]):
            loaded.findings.add(path, cause, f"give a whole number of {_LEAST[name]} or more")
        elif name in _NUMBERS and (type(value) not in (int, float) or value < 0):
            loaded.findings.add(path, cause, "give a number of 0 or more")
        elif name.endswith("_p") and value > 1:
            loaded.findings.add(path, cause, "give a number from 0 to 1")


def _check_output(loaded: LoadedExperiment) -> None:
    if loaded.experiment.output is None:
        return
    output = Path(loaded.experiment.output)
    inputs = [os.path.realpath(file.path) for file in loaded.inputs.data_files()]
    folder = next(parent for parent in output.parents if os.path.exists(parent))
    if os.path.realpath(output) in inputs:
        flaw = "is the file of prompts"
    elif os.path.isdir(output):
        flaw = "is a folder"
    elif not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        flaw = "cannot be written"
    else:
        return
    loaded.findings.add(("output",), f"the output, {label(output)}, {flaw}", "name another file")
