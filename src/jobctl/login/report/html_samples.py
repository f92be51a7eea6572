"""The generations that a report shows."""

import stat
from typing import Any, NamedTuple

from jobctl.core.debug_log import passing_over
from jobctl.core.state.run_state import RunState
from jobctl.core.store import evaluations, files

_MOST_SAMPLES = 5
_MOST_CHARACTERS = 1000


class Sample(NamedTuple):
    prompt: str
    prediction: str
    reference: str


class Samples(NamedTuple):
    step: int
    rows: list[Sample]  # empty where the data is private


def of_best_step(run_state: RunState) -> Samples | None:
    """Those of the best step, or else of the latest that has any."""
    facts = run_state.facts
    steps = sorted((each.step for each in facts.evaluations), key=lambda step: (step == run_state.best_step, step))
    for step in reversed(steps):
        with passing_over(OSError):  # a colleague may not read them
            rows = files.read_events(evaluations.samples_file(facts.run, step))
            if not rows:
                continue
            if not facts.spec.data_mode & stat.S_IROTH:  # a page is made to be passed on
                return Samples(step, [])
            return Samples(step, [_sample(row) for row in rows[:_MOST_SAMPLES]])
    return None


def _sample(row: files.Json) -> Sample:
    return Sample(*(_shortened(_as_text(row.get(name))) for name in Sample._fields))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    if isinstance(value, dict) and "role" in value:
        return f"{value['role']}: {_as_text(value.get('content'))}"
    if value is None:
        return ""
    return str(value)


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}"
