"""The first submission through submitit, whose job then becomes our batch script."""

import contextlib
import io
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import submitit

from jobctl.core.backends.commands import CommandFailed, CommandMissing, flags
from jobctl.core.backends.submitting import Request
from jobctl.login.jobspec.scripts import directives


class _Executor(submitit.SlurmExecutor):
    request: Request

    @property
    def _submitit_command_str(self) -> str:
        # The job starts in the run directory.
        return f"exec {shlex.quote(sys.executable)} -u -m submitit.core._submit /proc/self/cwd/submitit"

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        """Our own directives: submitit's add a five-minute limit, a signal, and a wckey that some sites refuse."""
        lines = super()._make_submission_file_text(command, uid).splitlines()
        ours = [f"#SBATCH {directive}" for directive in directives(self.request.in_script)]
        return "\n".join([lines[0], *ours, *(line for line in lines[1:] if not line.startswith("#SBATCH")), ""])

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return ["sbatch", *flags(self.request.extra), str(submission_file_path)]


def send(request: Request) -> str:
    if submitit.SlurmExecutor.affinity() < 0:
        raise CommandMissing("srun was not found on this machine")
    run_dir = str(request.extra["chdir"])
    # submitit reads %j and its kin in a folder's name as patterns, so it gets a name without any.
    descriptor = os.open(run_dir, os.O_RDONLY)
    try:
        executor = _Executor(f"/proc/{os.getpid()}/fd/{descriptor}/submitit")
        executor.request = request
        executor.update_parameters(use_srun=False)
        with _environment(request.env), contextlib.redirect_stderr(io.StringIO()):
            # It pickles by reference, so it is handed only the standard library.
            job = executor.submit(os.execvp, "bash", ["bash", str(request.script), *request.args])
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise CommandFailed(str(error)) from None
    finally:
        os.close(descriptor)
    for link in Path(run_dir, "submitit").glob(".submission_file_*"):
        link.unlink()
    return str(job.job_id)


@contextlib.contextmanager
def _environment(env: Mapping[str, str]) -> Iterator[None]:
    """submitit gives sbatch this process's own."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(env)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
