"""Which checkpoints stay: while training rotates them, and when `clean` comes."""

from jobctl.core.state.run_state import RunState
from jobctl.core.store.checkpoints import Checkpoint


def irreplaceable_steps(run_state: RunState) -> set[int]:
    """The best, and every one without a score, which may yet turn out the best."""
    steps = set(run_state.evaluations.without_score)
    if run_state.best_step is not None:
        steps.add(run_state.best_step)
    return steps


def rotated_out(run_state: RunState, latest_resumable: Checkpoint | None) -> list[Checkpoint]:
    saved = run_state.facts.checkpoints
    needed = irreplaceable_steps(run_state)
    if latest_resumable:
        needed.add(latest_resumable.step)
    scripts_own_limit = saved[-1].limit if saved else None
    return surplus(saved, run_state.facts.spec.saving.limit or scripts_own_limit, needed)


def surplus(checkpoints: list[Checkpoint], limit: int | None, needed: set[int]) -> list[Checkpoint]:
    """`limit` counts only what the user asked for, so a save for recovery never pushes one of those out."""
    wanted = [checkpoint.step for checkpoint in checkpoints if checkpoint.wanted]
    latest = [checkpoint.step for checkpoint in checkpoints[-1:]]
    kept = {*needed, *latest, *(wanted[-limit:] if limit else wanted)}
    return [checkpoint for checkpoint in checkpoints if checkpoint.step not in kept]


def why_not_to_clean(run_state: RunState) -> str | None:
    state = run_state.training.state
    if run_state.staleness:
        return "SLURM does not answer, so it may be in use"
    if state in ("pending", "running", "damaged"):
        return f"it is {state}"
    if not run_state.settled:
        return "a job or an evaluation of it has not ended"
    return "it has no job yet" if run_state.training.awaits_first_job else None


def cleaned_out(run_state: RunState, intact: set[int], *, best_optimizer: bool) -> tuple[list[int], list[int]]:
    """The steps to remove, and those to keep without their optimizer. `intact` are those with all their files."""
    saved = run_state.facts.checkpoints
    whole = set() if best_optimizer else {run_state.best_step}
    if run_state.training.state != "completed":
        whole.add(max((each.step for each in saved if each.resumable and each.step in intact), default=None))
    last = {max(intact, default=None), *(each.step for each in saved[-1:])}
    milestones = {each.step for each in saved if each.milestone}
    kept = {*irreplaceable_steps(run_state), *whole, *last, *milestones}
    return (
        [each.step for each in saved if each.step not in kept],
        [each.step for each in saved if each.step in kept - whole and each.resumable],
    )
