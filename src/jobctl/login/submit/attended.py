"""Work at a terminal on a node: a job of one rank, or a shell in a job that is running."""

import dataclasses
import os
import shlex

from jobctl.core.backends import commands, containers, terminal
from jobctl.core.backends.backend import backend_of
from jobctl.core.state.job_state import JobState
from jobctl.core.store import jobs, unsettled
from jobctl.core.store import spec as specs
from jobctl.core.store.run import Run
from jobctl.login.config.load import load_profile
from jobctl.login.jobspec import site
from jobctl.login.submit.prepare import PreparedRun


def debug(run: Run, prepared: PreparedRun) -> int:
    """The same batch script as ever, started by srun. Returns its exit code."""
    shape = prepared.spec.train
    backend = backend_of(prepared.spec)
    is_local = not backend.uses_slurm
    submission = jobs.new_submission(run, "train-1", 1, prepared.spec.backend, shape.gpus)
    command = ["bash", str(run.batch_script(1)), str(run.dir), submission.key]
    if is_local:
        submission = dataclasses.replace(submission, host=os.uname().nodename)
    else:
        command = [*terminal.srun_in_new_job(shape.sbatch | {"job-name": submission.name}), *command]
    jobs.write_submission(run, submission)
    unsettled.mark(run)
    try:
        return terminal.attend(command, backend.environment(shape.sbatch, prepared.loaded.secrets.needed))
    finally:
        if is_local:  # it had no process id to be found by
            jobs.write_accounting(run, submission.key, jobs.Accounting([], 0, final=True))


def shell(run: Run, job: JobState, node: str | None, command: list[str]) -> int:
    submission = job.job.submission
    spec = specs.read(run, submission.launch, submission.amendment, with_secrets=True)
    shape = spec.shape(evaluating=submission.step is not None)
    profile = load_profile(str(run.profile_file(submission.launch, submission.amendment)), run.dir)
    entry = containers.entry_for(run, spec, shape, [])
    python = spec.python_for(shape)
    places = {"RUN_DIR": run.dir, "RUN_ID": run.id, "CHECKPOINT_DIR": run.checkpoints_dir, "MODEL_DIR": run.model_dir}
    variables = {f"JOBCTL_{name}": str(value) for name, value in places.items()} | shape.env | entry.env
    lines = ['command=("$@"); set --', f"cd {shlex.quote(spec.workdir)}"]
    if not entry.srun:  # a Pyxis task is inside already
        lines += site.setup(profile, shape.gpu_type)
    if os.path.isabs(python):
        lines.append(f'export PATH={shlex.quote(os.path.dirname(python))}:"$PATH"')
    # --norc, since ~/.bashrc often activates another environment.
    inner = [*entry.prefix, *(command or ["bash", "--norc", "-i"])]
    lines += [f"export PS1={shlex.quote(f'({run.id}) ')}'\\h:\\W\\$ '", 'exec "${command[@]}"']
    argv = ["bash", "-c", "\n".join(lines), "bash", *inner]
    if not backend_of(submission).uses_slurm:
        return terminal.attend(argv, os.environ | variables)
    srun = [*terminal.srun_beside(job.job_id, node or job.job.clocks[-1].nodes[0]), *entry.srun]
    return terminal.attend([*srun, *argv], commands.submission_environment([], variables))
