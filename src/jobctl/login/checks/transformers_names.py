"""The names under `generation` and `model.config`, against the source of the job's transformers."""

import re

from jobctl.core.debug_log import passing_over
from jobctl.core.errors import suggest
from jobctl.core.store.files import Json
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.config.document import KeyPath
from jobctl.login.config.findings import dotted
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.jobspec.generating import OWN_KEYS

_POPPED = re.compile(r'self\.(\w+) = kwargs\.pop\(\s*"\1"')
_DECLARED = re.compile(r'^    (\w+): |^ +self\.(\w+) = |^        "(\w+)": "\w+",?$', re.M)


def check_generation(loaded: LoadedExperiment, python: JobPython) -> None:
    with passing_over(Unreadable):
        source = python.find("transformers.generation.configuration_utils")
        known = source and _POPPED.findall(source.read_text(encoding="utf-8"))
        if not known:
            return
        for name in loaded.experiment.generation.keys() - {*known, *OWN_KEYS}:
            cause = f"generation.{name} is not an argument of transformers' generate"
            loaded.findings.add(("generation", name), cause, suggest(name, [*known, *OWN_KEYS]))


def check_model_config(loaded: LoadedExperiment, config: Json, python: JobPython) -> None:
    """`config` is the model's own. It may leave out a value that has its class's default."""
    with passing_over(Unreadable):
        _check_section(loaded, ("model", "config"), loaded.experiment.model.config or {}, config, python)


def _check_section(loaded: LoadedExperiment, path: KeyPath, overrides: Json, config: Json, python: JobPython) -> None:
    for name, value in overrides.items():
        where = (*path, name)
        stored = config.get(name)
        if name.endswith("_config") and isinstance(value, dict) and isinstance(stored, dict):
            _check_section(loaded, where, value, stored, python)
        elif name not in config:
            declared = _declared_by(str(config.get("model_type")), python)
            if declared and name not in declared:
                cause = f"{dotted(where)} is not a value of this model's config"
                loaded.findings.add(where, cause, suggest(name, {*config, *declared}))
        elif type(stored) in (int, float, bool) and isinstance(value, str):
            cause = f"{dotted(where)} cannot be {value!r}, since the model has {stored}"
            loaded.findings.add(where, cause, "write it without quotes or units")


def _declared_by(model_type: str, python: JobPython) -> set[str]:
    """Empty if the class's source is not at hand."""
    folder = python.find(f"transformers.models.{model_type.replace('-', '_')}")
    base = python.find("transformers.configuration_utils")
    if not (folder and base):
        return set()
    sources = list(folder.glob("configuration_*.py"))
    if not sources:
        return set()
    names: set[str] = set()
    for source in (*sources, base):
        names.update(map("".join, _DECLARED.findall(source.read_text(encoding="utf-8"))))
    return names
