"""Which checkpoints stay: while training rotates them, and when `clean` comes."""

from jobctl.core.state.view import View
from jobctl.core.store.checkpoints import Checkpoint


def irreplaceable_steps(view: View) -> set[int]:
    """The best, and every one without a score, which may yet turn out the best."""
    steps = set(view.evaluations.without_score)
    if view.best_step is not None:
        steps.add(view.best_step)
    return steps


def rotated_out(view: View, latest_resumable: Checkpoint | None) -> list[Checkpoint]:
    saved = view.facts.checkpoints
    needed = irreplaceable_steps(view)
    if latest_resumable:
        needed.add(latest_resumable.step)
    scripts_own_limit = saved[-1].limit if saved else None
    return surplus(saved, view.facts.spec.saving.limit or scripts_own_limit, needed)


def surplus(checkpoints: list[Checkpoint], limit: int | None, needed: set[int]) -> list[Checkpoint]:
    """`limit` counts only what the user asked for, so a save for recovery never pushes one of those out."""
    wanted = [checkpoint.step for checkpoint in checkpoints if checkpoint.wanted]
    latest = [checkpoint.step for checkpoint in checkpoints[-1:]]
    kept = {*needed, *latest, *(wanted[-limit:] if limit else wanted)}
    return [checkpoint for checkpoint in checkpoints if checkpoint.step not in kept]


def why_not_to_clean(view: View) -> str | None:
    state = view.training.state
    if view.staleness:
        return "SLURM does not answer, so it may be in use"
    if state in ("pending", "running", "damaged"):
        return f"it is {state}"
    if not view.settled:
        return "a job or an evaluation of it has not ended"
    return "it has no job yet" if view.training.awaits_first_job else None


def cleaned_out(view: View, intact: set[int], *, best_optimizer: bool) -> tuple[list[int], list[int]]:
    """The steps to remove, and those to keep without their optimizer. `intact` are those with all their files."""
    saved = view.facts.checkpoints
    whole = set() if best_optimizer else {view.best_step}
    if view.training.state != "completed":
        whole.add(max((each.step for each in saved if each.resumable and each.step in intact), default=None))
    last = {max(intact, default=None), *(each.step for each in saved[-1:])}
    milestones = {each.step for each in saved if each.milestone}
    kept = {*irreplaceable_steps(view), *whole, *last, *milestones}
    return (
        [each.step for each in saved if each.step not in kept],
        [each.step for each in saved if each.step in kept - whole and each.resumable],
    )
