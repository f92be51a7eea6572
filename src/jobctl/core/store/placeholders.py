"""Values that are filled in only inside the job: the run's directory, and secrets.

In memory a placeholder is its name between NULs, which no real value can hold. On disk it is `${name}`,
and a literal `${` is `$${`, as in an experiment file.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jobctl.core.store.run import Run

RUN_FIELDS = ("run.dir", "run.id", "run.checkpoints", "run.model", "run.deepspeed")
SECRET_PREFIX = "JOBCTL_SECRET_"  # of the variable for a secret that has none of its own
SERVICE_FIELD = re.compile(r"services\.(\w+)\.(url|host|port)")
REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)\}")
_MARKED = re.compile("\0([^\0]*)\0")


def is_one_runs_secret(variable: str) -> bool:
    """Whether a submission made this variable up, for a value that not all of its runs share."""
    return re.fullmatch(rf"{SECRET_PREFIX}\w+_[0-9A-F]{{6}}", variable) is not None


def shadow_variable(variable: str) -> str:
    """The variable that keeps the shell's value of a secret, if `env` gives `variable` another value."""
    return f"{SECRET_PREFIX}SHADOWED_{variable}"


def mark(name: str) -> str:
    return f"\0{name}\0"


def marked_names(text: str) -> list[str]:
    return _MARKED.findall(text)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_text(item, change) for item in value]
    return value


def to_stored(value: Any) -> Any:
    return map_text(value, _stored_text)


def _stored_text(text: str) -> str:
    if "$" not in text and "\0" not in text:
        return text
    text = text.replace("${", "$${")
    # Each mark gets another closing character, so that a NUL now only opens one.
    text = _MARKED.sub(lambda mark: f"\0{mark[1]}\1", text)
    # A literal $ just before a placeholder would read as the escape, so it gets a name of its own.
    text = re.sub(r"\$+(?=\0)", lambda dollars: "${$}" * len(dollars[0]), text)
    return re.sub("\0([^\1]*)\1", r"${\1}", text)


def from_stored(value: Any, known: Mapping[str, str]) -> Any:
    """Fills in what is `known`, and leaves the other placeholders readable."""
    known = {**known, "$": "$"}

    def fill(reference: re.Match[str]) -> str:
        name = reference[1]
        if name is None:  # the escape, $${
            return "${"
        return known.get(name, reference[0])

    return map_text(value, lambda text: REFERENCE.sub(fill, text))


def run_values(run: Run, launch: int) -> dict[str, str]:
    values = (run.dir, run.id, run.checkpoints_dir, run.model_dir, run.deepspeed_file(launch))
    return dict(zip(RUN_FIELDS, map(str, values)))


def service_variable(service: str, field: str) -> str:
    return f"JOBCTL_SERVICE_{service}_{field}".upper()


def service_values(services: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """The placeholders' values for the services that have started."""
    values = {}
    for service in services:
        for field in ("url", "host", "port"):
            variable = service_variable(service, field)
            if variable in env:
                values[f"services.{service}.{field}"] = env[variable]
    return values
