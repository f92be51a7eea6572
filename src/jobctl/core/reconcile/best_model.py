"""With load_best_model_at_end, model/ takes the best checkpoint once the evaluations have ended."""

from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, model_folder


def put_best_in_model_folder(run_state: RunState) -> None:
    if not run_state.is_done:
        return
    run = run_state.facts.run
    best = run_state.facts.checkpoint_at(_step_wanted(run_state))
    if best and checkpoints.is_intact(run, best):
        model_folder.fill(run, best)


def _step_wanted(run_state: RunState) -> int | None:
    facts = run_state.facts
    if facts.spec.program is None:
        if not facts.spec.best_is_model:
            return None
        return run_state.best_step
    choice = model_folder.read_scripts_choice(facts.run, facts.launch)
    if choice is None or model_folder.is_programs_own(facts.run):
        return None
    return choice.step or run_state.best_step
