"""With load_best_model_at_end, model/ takes the best checkpoint once the evaluations have ended."""

from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, model_folder


def put_best_in_model_folder(run_state: RunState) -> None:
    run = run_state.facts.run
    if run_state.training.state != "completed" or run_state.evaluations.outstanding:
        return
    step = _step_wanted(run_state)
    best = next((each for each in run_state.facts.checkpoints if each.step == step), None)
    if best and not checkpoints.damage(checkpoints.path(run, best.step), best):
        model_folder.fill(run, best)


def _step_wanted(run_state: RunState) -> int | None:
    facts = run_state.facts
    if facts.spec.program is None:
        return run_state.best_step if facts.spec.evaluating and facts.spec.evaluating.best_is_model else None
    choice = model_folder.read_scripts_choice(facts.run, facts.launch)
    if choice is None or model_folder.is_programs_own(facts.run):
        return None
    return choice.step or run_state.best_step
