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
from jobctl.core.store.facts import Facts
from jobctl.core.store.jobs import Job, Submission
from jobctl.core.store.run import Run
from jobctl.login.config import compose
from jobctl.login.config.load import LoadedExperiment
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
    facts = run_state.facts
    keys = compose.keys_of(overrides)
    loaded = reload.load_again(facts, [*resume_rules.implied_overrides(keys, facts.spec), *overrides], cluster)
    merged_step = None
    if loaded.experiment.model.merge_lora and from_step is None:
        merged_step = _step_to_merge(run_state, keys)
    checkpoint = facts.checkpoints[-1] if merged_step else _starting_point(facts, from_step)
    script = loaded.experiment.script
    if new_code and script and not os.path.isfile(script):
        raise refuse(f"{script} no longer exists", "leave out --new-code, or give script=PATH")
    if not new_code:
        _refuse_other_code(loaded, facts, keys)
    prepared = reload.prepare_again(facts, loaded, keys, new_code=new_code, check=check, merged_step=merged_step)
    prepared = resume_inputs.held_or_accepted(run_state, prepared, has_checkpoint=checkpoint is not None, force=force)
    if not new_code:
        resume_inputs.note_edits(prepared)
    if facts.spec.generating and from_step is None:
        resume_rules.enforce_same_answers(run_state, keys)
    resume_rules.enforce(facts, prepared, checkpoint, keys)
    return prepared, checkpoint


def relaunch(
    run_state: RunState, prepared: PreparedRun, checkpoint: Checkpoint | None, argv: Sequence[str], *, anew: bool
) -> Submission:
    """`anew` says that the user has asked for step 0."""
    run = run_state.facts.run
    launch = run_state.facts.launch + 1
    step = checkpoint.step if checkpoint else 0
    try:
        record.write_launch(run, launch, prepared, argv)
    except OSError:
        if run.launch_dir(launch).exists():
            raise refuse(f"{run.id} has just been resumed by another command", "see `jobctl status`") from None
        raise
    _update_late_data(run, prepared)
    if prepared.spec.merged_step and run_state.facts.ranking:  # which `eval` may have chosen
        evaluations.write_ranking(run, launch, run_state.facts.ranking)
    outdated = _outdated_results(run_state.facts, anew)
    moved = superseding.set_aside(run, f"before-launch-{launch}", lambda saved_step: saved_step > step, outdated)
    try:
        submission = start.submit_launch(run, launch, prepared)
    except Refused:
        superseding.put_back(moved)
        checkpoints.discard(run.launch_dir(launch))
        raise
    if moved:
        prepared.notes.append(f"what this launch replaces is kept in {moved[0].kept.parent}")
    dispatch.cancel([live for live in run_state.live_jobs if _is_outdated(live.job, step)])
    return submission


def _refuse_other_code(loaded: LoadedExperiment, facts: Facts, keys: set[str]) -> None:
    sections = {key.partition(".")[0] for key in keys}
    for section in sections & {"script", "module", "code"}:
        cause = f"{section} cannot change while the run keeps its own snapshot"
        loaded.findings.add((section,), cause, "add --new-code")
    for named in reload.new_own_code(loaded, facts):
        loaded.findings.add(named.path, f"{named.name} is not in the run's own snapshot", "add --new-code")


def _update_late_data(run: Run, prepared: PreparedRun) -> None:
    """The list of what earlier stages wrote counts over any spec."""
    path = run.dir / specs.LATE_DATA
    late = files.read_mapping(path)
    if late:
        sources = specs.all_sources(prepared.spec.train_data, prepared.spec.eval_data)
        files.write_json(path, late | {source.name: source.files for source in sources if source.name in late})


def _is_outdated(job: Job, step: int) -> bool:
    """A job of the last launch that trains, evaluates a later step, or waits for checkpoints to collect."""
    if job.submission.step is None or job.submission.step > step:
        return True
    return job.collects and not job.clocks


def _step_to_merge(run_state: RunState, keys: set[str]) -> int | None:
    """The step of model/, where merging is all that is asked of a run that has trained to its end."""
    facts = run_state.facts
    was_interrupted = facts.spec.merged_step and run_state.training.state != "completed"
    awaits_merge = checkpoints.step_awaiting_merge(facts.run, facts.launch, facts.spec.model)
    is_asked = "model.merge_lora" in keys or was_interrupted or awaits_merge
    trains_on = any(key.startswith(("training", "iterative")) for key in keys)
    has_trained_to_its_end = facts.checkpoints and facts.checkpoints[-1].last
    if not is_asked or trains_on or not has_trained_to_its_end:
        return None
    if run_state.evaluations.outstanding:
        raise refuse(f"{facts.run.id} is still being evaluated", f"`jobctl wait {facts.run.id}` first")
    if facts.spec.evaluating and facts.spec.evaluating.best_is_model and run_state.best_step:
        return run_state.best_step
    return facts.checkpoints[-1].step


def _outdated_results(facts: Facts, anew: bool) -> list[Path]:
    if facts.spec.generating and anew:
        return [generations.batches_dir(facts.run), generations.output_path(facts.run)]
    if facts.spec.program and facts.checkpoints:
        # Only by an empty model/ can jobctl tell, at the end, that the script has not written one.
        return [facts.run.model_dir]
    return []


def _starting_point(facts: Facts, from_step: int | None) -> Checkpoint | None:
    if facts.spec.generating and not from_step:
        return None
    intact = {checkpoint.step: checkpoint for checkpoint in facts.checkpoints if _is_intact(facts.run, checkpoint)}
    if from_step is None:
        return _latest(facts, list(intact.values()))
    if from_step not in intact and from_step != 0:
        cause = f"{facts.run.id} has no checkpoint to resume from at step {from_step}"
        raise refuse(cause, f"choose from: {', '.join(map(str, [0, *intact]))}")
    return intact.get(from_step)


def _is_intact(run: Run, checkpoint: Checkpoint) -> bool:
    return checkpoint.resumable and not checkpoints.damage(checkpoints.path(run, checkpoint.step), checkpoint)


def _latest(facts: Facts, intact: list[Checkpoint]) -> Checkpoint | None:
    if intact:
        return intact[-1]
    has_saved = any(checkpoint.step for checkpoint in facts.checkpoints)
    has_trained = has_saved or any(attempt.progressed for attempt in facts.attempts)
    if has_trained and not facts.spec.program:
        cause = f"{facts.run.id} has no whole checkpoint with an optimizer"
        raise refuse(cause, "--from-step 0 starts again; or submit a new run with model.name set to its weights")
    return None
