"""With load_best_model_at_end, model/ takes the best checkpoint once the evaluations have ended."""

from jobctl.core.state.view import View
from jobctl.core.store import checkpoints, model_folder


def put_best_in_model_folder(view: View) -> None:
    run = view.facts.run
    if view.training.state != "completed" or view.evaluations.outstanding:
        return
    step = _step_wanted(view)
    best = next((each for each in view.facts.checkpoints if each.step == step), None)
    if best and not checkpoints.damage(checkpoints.path(run, best.step), best):
        model_folder.fill(run, best)


def _step_wanted(view: View) -> int | None:
    facts = view.facts
    if facts.spec.program is None:
        return view.best_step if facts.spec.evaluating and facts.spec.evaluating.best_is_model else None
    choice = model_folder.read_scripts_choice(facts.run, facts.launch)
    if choice is None or model_folder.is_programs_own(facts.run):
        return None
    return choice.step or view.best_step
