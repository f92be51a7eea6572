"""Which checkpoints stay: while training rotates them, and when `clean` comes."""

from typing import NamedTuple

from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints
from jobctl.core.store.checkpoints import Checkpoint


def irreplaceable_steps(run_state: RunState) -> set[int]:
    """The best step, the latest with a model, and every step without a score, which may yet turn out the best."""
    steps = set(run_state.evaluations.without_score)
    with_model = checkpoints.with_model(run_state.facts.checkpoints)
    if with_model:
        steps.add(with_model[-1].step)
    if run_state.best_step is not None:
        steps.add(run_state.best_step)
    return steps


def rotated_out(run_state: RunState, latest_resumable: Checkpoint | None) -> list[Checkpoint]:
    """The checkpoints that rotation removes."""
    saved = run_state.facts.checkpoints
    needed_steps = irreplaceable_steps(run_state)
    if latest_resumable:
        needed_steps.add(latest_resumable.step)
    needed_steps |= _steps_for_a_restarted_script(saved)
    limit = run_state.facts.spec.saving.limit
    if saved and not limit:
        limit = saved[-1].limit  # a script's own
    return surplus(saved, limit, needed_steps)


def _steps_for_a_restarted_script(saved: list[Checkpoint]) -> set[int]:
    """Each `train()` needs its newest checkpoint, finished or not, and those that its output_dir had by then."""
    newest_by_call = {checkpoint.call: checkpoint for checkpoint in saved if checkpoint.call}
    steps = set()
    for checkpoint in newest_by_call.values():
        steps.update([checkpoint.step, *checkpoint.in_output_dir])
    return steps


def surplus(saved: list[Checkpoint], limit: int | None, needed_steps: set[int]) -> list[Checkpoint]:
    """The checkpoints that are not needed, not the latest, and not among the last `limit` that the user asked for.

    `limit` counts only what the user asked for, so a save for recovery never pushes one of those out.
    """
    if not saved:
        return []
    wanted_steps = [checkpoint.step for checkpoint in saved if checkpoint.wanted]
    if limit:
        wanted_steps = wanted_steps[-limit:]
    kept_steps = {*needed_steps, *wanted_steps, saved[-1].step}
    return [checkpoint for checkpoint in saved if checkpoint.step not in kept_steps]


def why_not_to_clean(run_state: RunState) -> str | None:
    state = run_state.training.state
    if run_state.staleness:
        return "SLURM does not answer, so it may be in use"
    if not run_state.has_ended or state == "damaged":
        return f"it is {state}"
    if not run_state.settled:
        return "a job or an evaluation of it has not ended"
    if run_state.training.awaits_first_job:
        return "it has no job yet"
    return None


class StepsToClean(NamedTuple):
    removed: list[int]
    without_optimizer: list[int]  # these keep their weights


def cleaned_out(run_state: RunState, intact_steps: set[int], *, best_optimizer: bool) -> StepsToClean:
    """What `clean` takes. `intact_steps` have all their files, and `best_optimizer` gives up the best's optimizer."""
    saved = run_state.facts.checkpoints
    whole_steps = _steps_to_keep_whole(run_state, intact_steps, best_optimizer)
    kept_steps = irreplaceable_steps(run_state) | whole_steps
    kept_steps.update(checkpoint.step for checkpoint in saved if checkpoint.milestone)
    if saved:
        kept_steps.add(saved[-1].step)
    if intact_steps:
        kept_steps.add(max(intact_steps))
    steps = StepsToClean([], [])
    for checkpoint in saved:
        if checkpoint.step not in kept_steps:
            steps.removed.append(checkpoint.step)
        elif checkpoint.resumable and checkpoint.step not in whole_steps:
            steps.without_optimizer.append(checkpoint.step)
    return steps


def _steps_to_keep_whole(run_state: RunState, intact_steps: set[int], best_optimizer: bool) -> set[int]:
    """The best step, and the one that an unfinished run would resume from."""
    steps = set()
    if run_state.best_step is not None and not best_optimizer:
        steps.add(run_state.best_step)
    resumable_steps = {checkpoint.step for checkpoint in run_state.facts.checkpoints if checkpoint.resumable}
    resumable_steps &= intact_steps
    if resumable_steps and not run_state.has_completed:
        steps.add(max(resumable_steps))
    return steps
