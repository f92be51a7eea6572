"""Why a program's run shows no progress."""

from jobctl.core.store import files, train_calls
from jobctl.core.store.attempts import Attempt
from jobctl.core.store.facts import Facts


def why_not_attached(facts: Facts) -> str | None:
    """None if the program reports its steps, has not started, or is a built-in task."""
    program = facts.spec.program
    if program is None or program.attach is None or not facts.attempts or facts.spec.mode:
        return None
    attempt = facts.attempts[-1]
    folder = facts.run.attempt_dir(attempt.number)
    hooks_reason = train_calls.read_why_not_attached(folder)
    if hooks_reason:
        return hooks_reason
    if facts.progress:
        return None
    if not program.attach:
        return "attach is false"
    is_running = attempt.ended_at is None
    if not files.exists(folder / train_calls.HOOK_LOADED):
        so_far = " so far" if is_running else ""
        return f"no Python has loaded the hook{so_far}; -I, -E, -S, a reset PYTHONPATH or a container keeps it out"
    if is_running:
        return "no Trainer has begun to train so far"
    if _died_of_an_error(attempt):  # perhaps before it came to its Trainer
        return None
    return "the program ran no Trainer that the hook could see"


def _died_of_an_error(attempt: Attempt) -> bool:
    if attempt.state != "failed" or attempt.diagnosis is None:
        return False
    return attempt.diagnosis.cause != "time_limit"
