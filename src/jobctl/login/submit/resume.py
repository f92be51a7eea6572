"""A new launch of an existing run."""

import os
from collections.abc import Sequence
from pathlib import Path

from jobctl.core.backends.submitting import Refused
from jobctl.core.errors import refuse
from jobctl.core.reconcile import dispatch
from jobctl.core.state.run_state import RunState
from jobctl.core.store import checkpoints, evaluations, files, generations, superseding
from jobctl.core.store import spec as specs
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.jobs import Submission
from jobctl.login.submit import record, reload, resume_inputs, resume_rules, start
from jobctl.login.submit.prepare import PreparedRun


def prepare_resume(
    run_state: RunState,
    overrides: Sequence[str],
    *,
    from_step: int | None,
    new_code: bool,
    check: bool,
    cluster: str | None,
    force: bool,
) -> tuple[PreparedRun, Checkpoint | None]:
    keys = reload.keys_of(overrides)
    spec = run_state.facts.spec
    implied = resume_rules.implied_overrides(keys, has_trainer=not (spec.program or spec.generating))
    loaded, before = reload.load_again(run_state.facts, [*implied, *overrides], cluster)
    merged_step = _step_to_merge(run_state, keys) if loaded.experiment.model.merge_lora and from_step is None else None
    checkpoint = run_state.facts.checkpoints[-1] if merged_step else _starting_point(run_state, from_step)
    if new_code and loaded.experiment.script and not os.path.isfile(loaded.experiment.script):
        raise refuse(f"{loaded.experiment.script} no longer exists", "leave out --new-code, or give script=PATH")
    if not new_code:
        for key in {each.partition(".")[0] for each in keys} & {"script", "module", "code"}:
            loaded.findings.add((key,), f"{key} cannot change while the run keeps its own snapshot", "add --new-code")
        for each in reload.new_own_code(loaded, run_state.facts):
            loaded.findings.add(each.path, f"{each.name} is not in the run's own snapshot", "add --new-code")
    prepared = reload.prepare_again(
        run_state.facts, loaded, keys, new_code=new_code, check=check, merged_step=merged_step
    )
    prepared = resume_inputs.held_or_accepted(run_state, prepared, has_checkpoint=checkpoint is not None, force=force)
    if not new_code:
        resume_inputs.note_edits(prepared)
    if spec.generating and from_step is None:
        resume_rules.enforce_same_answers(run_state, keys)
    resume_rules.enforce(run_state.facts, before["experiment"], prepared, checkpoint, keys)
    return prepared, checkpoint


def relaunch(
    run_state: RunState, prepared: PreparedRun, checkpoint: Checkpoint | None, argv: Sequence[str], *, anew: bool
) -> Submission:
    """`anew` says that the user has asked for step 0."""
    run, launch = run_state.facts.run, run_state.facts.launch + 1
    step = checkpoint.step if checkpoint else 0
    try:
        record.write_launch(run, launch, prepared, argv)
    except OSError:
        if run.launch_dir(launch).exists():
            raise refuse(f"{run.id} has just been resumed by another command", "see `jobctl status`") from None
        raise
    if late := files.read_mapping(run.dir / specs.LATE_DATA):  # which counts over any spec
        sources = specs.all_sources(prepared.spec.train_data, prepared.spec.eval_data)
        files.write_json(
            run.dir / specs.LATE_DATA, late | {each.name: each.files for each in sources if each.name in late}
        )
    if prepared.spec.merged_step and run_state.facts.ranking:  # which `eval` may have chosen
        evaluations.write_ranking(run, launch, run_state.facts.ranking)
    moved = superseding.set_aside(
        run, f"before-launch-{launch}", lambda each: each > step, _outdated_results(run_state, anew)
    )
    try:
        submission = start.submit_launch(run, launch, prepared)
    except Refused:
        superseding.put_back(moved)
        checkpoints.discard(run.launch_dir(launch))
        raise
    if moved:
        prepared.notes.append(f"what this launch replaces is kept in {moved[0].kept.parent}")
    dispatch.cancel(
        [job for job in run_state.live_jobs if job.job.submission.step is None or job.job.submission.step > step]
        + [job for job in run_state.live_jobs if job.job.collects and not job.job.stays]
    )
    return submission


def _step_to_merge(run_state: RunState, keys: set[str]) -> int | None:
    """That of model/, where merging is all that is asked of a run that has trained to its end."""
    facts = run_state.facts
    is_asked = "model.merge_lora" in keys or bool(facts.spec.merged_step and run_state.training.state != "completed")
    is_asked |= bool(checkpoints.step_awaiting_merge(facts.run, facts.launch, facts.spec.model))
    trains_on = any(key.startswith(("training", "iterative")) for key in keys)
    if not is_asked or trains_on or not (facts.checkpoints and facts.checkpoints[-1].last):
        return None
    if run_state.evaluations.outstanding:
        raise refuse(f"{facts.run.id} is still being evaluated", f"`jobctl wait {facts.run.id}` first")
    if facts.spec.evaluating and facts.spec.evaluating.best_is_model and run_state.best_step:
        return run_state.best_step
    return facts.checkpoints[-1].step


def _outdated_results(run_state: RunState, anew: bool) -> list[Path]:
    run, spec = run_state.facts.run, run_state.facts.spec
    if spec.generating and anew:
        return [generations.batches_dir(run), generations.output_path(run)]
    # Only by an empty model/ can jobctl tell, at the end, that the script has not written one.
    return [run.model_dir] if spec.program and run_state.facts.checkpoints else []


def _starting_point(run_state: RunState, from_step: int | None) -> Checkpoint | None:
    run = run_state.facts.run
    if run_state.facts.spec.generating and not from_step:
        return None
    intact = [
        each
        for each in run_state.facts.checkpoints
        if each.resumable and not checkpoints.damage(checkpoints.path(run, each.step), each)
    ]
    if from_step is None:
        had_trained = any(each.step for each in run_state.facts.checkpoints) or any(
            attempt.progressed for attempt in run_state.facts.attempts
        )
        if not intact and had_trained and not run_state.facts.spec.program:
            cause = f"{run.id} has no whole checkpoint with an optimizer"
            raise refuse(cause, "--from-step 0 starts again; or submit a new run with model.name set to its weights")
        return intact[-1] if intact else None
    found = next((each for each in intact if each.step == from_step), None)
    if found is None and from_step != 0:
        steps = ", ".join(str(each.step) for each in intact)
        raise refuse(
            f"{run.id} has no checkpoint to resume from at step {from_step}",
            f"choose from: 0{', ' * bool(steps)}{steps}",
        )
    return found
