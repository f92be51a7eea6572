"""Running the user's batch script as sbatch would have: its interpreter, its variables and its own log files."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import threading
from pathlib import Path
from typing import IO, BinaryIO

from jobctl.core.catalog import launchers
from jobctl.core.debug_log import passing_over
from jobctl.core.store import files, protocol
from jobctl.core.store.run import current_user
from jobctl.core.store.spec import BatchScript

_LAST_OUTPUT_S = 2
_NO_ARRAY_TASK = "4294967294"  # what SLURM puts for %a outside an array
# Every bash of the job reads this. In a step, a shell that preemption's TERM ended would take its ranks with it.
# The ERR trap does not fire for a failure that the script handles, as with `||`.
_BASH_ENV = r"""
[[ -z ${{SLURM_STEP_ID-}} ]] || trap 'exit 143' TERM
jobctl_note_failure() {{
    local command=${{2%%$'\n'*}} words word
    read -ra words <<< "$command"
    for word in "${{words[@]}}"; do
        case ${{word##*/}} in
            *=* | time | env | uv | run) continue ;;
            python*) [[ $command == *" -c "* ]] && return ;;
            {watched}) ;;
            *) return ;;
        esac
        printf '%s %s\n' "$1" "$command" >> {failures}
        return
    done
}}
trap '{{ jobctl_note_failure $? "$BASH_COMMAND" || :; }} 2>/dev/null' ERR
"""


def command(script: str, args: list[str]) -> list[str]:
    """As the kernel would read its first line, since sbatch needs no permission to execute it."""
    with open(script, "rb") as file:
        first_line = os.fsdecode(file.readline())
    interpreter = first_line.removeprefix("#!").strip().split(None, 1)
    return [*interpreter, script, *args]


def variables(
    batch: BatchScript, env: dict[str, str], node_dir: Path, log_dir: Path, submit_dir: str
) -> dict[str, str]:
    """What the script gets besides `env`."""
    watched = "|".join(["srun", "mpirun", "*.py", *launchers.LAUNCHERS])
    failures = shlex.quote(str(log_dir / protocol.FAILED_COMMANDS))
    bash_env = _BASH_ENV.format(watched=watched, failures=failures)
    if env.get("BASH_ENV"):  # Lmod's, on many sites
        bash_env += f". {shlex.quote(env['BASH_ENV'])}\n"
    files.write_text(node_dir / "bash-env", bash_env)
    added = {"BASH_ENV": str(node_dir / "bash-env"), "SLURM_JOB_NAME": batch.job_name, "SLURM_SUBMIT_DIR": submit_dir}
    if "SLURM_ARRAY_TASK_ID" in env:
        added["SLURM_ARRAY_JOB_ID"] = env.get("SLURM_ARRAY_JOB_ID") or env.get("SLURM_JOB_ID", "0")
    if batch.needs_task_prolog and "SLURM_TASK_PROLOG" not in env:
        added["SLURM_TASK_PROLOG"] = _write_task_prolog(node_dir)
    return added


def _write_task_prolog(node_dir: Path) -> str:
    """Puts the hook back, for tasks that the script's `srun` starts without it."""
    hook = shlex.quote(str(protocol.hook_dir(node_dir)))
    path = node_dir / "task-prolog"
    text = f'#!/bin/sh\nprintf "export PYTHONPATH=%s%s\\n" {hook} "${{PYTHONPATH:+:$PYTHONPATH}}"\n'
    files.write_text(path, text, mode=0o700)
    return str(path)


def log_name(pattern: str, env: dict[str, str]) -> str:
    """A file's name, as `--output` fills it in."""
    if "\\" in pattern:  # which turns the patterns off
        return pattern.replace("\\", "")
    job_id = env.get("SLURM_JOB_ID", "0")
    values = {
        "A": env.get("SLURM_ARRAY_JOB_ID", job_id),
        "a": env.get("SLURM_ARRAY_TASK_ID", _NO_ARRAY_TASK),
        "J": job_id,
        "j": job_id,
        "N": env.get("SLURMD_NODENAME", os.uname().nodename),
        "n": "0",
        "s": "batch",
        "t": "0",
        "u": current_user(),
        "x": env["SLURM_JOB_NAME"],
        "%": "%",
    }

    def fill(field: re.Match[str]) -> str:
        value = values[field[2]]
        if value.isdecimal():
            return value.zfill(min(10, int(field[1] or 0)))
        return value

    return re.sub(rf"%(\d*)([{''.join(values)}])", fill, pattern)


class OwnLogs:
    """The script's own log files. Its output goes there, and to the run's log."""

    def __init__(self, batch: BatchScript, env: dict[str, str], folder: str, *, is_first_attempt: bool) -> None:
        mode = "wb" if is_first_attempt and not batch.appends else "ab"
        self._output = _open(Path(folder, log_name(batch.output, env)), mode)
        self._error = None
        if batch.error and batch.error != batch.output:
            self._error = _open(Path(folder, log_name(batch.error, env)), mode)
        self._copiers: list[threading.Thread] = []

    @property
    def stderr(self) -> int:
        """For Popen. One pipe for both keeps their order."""
        return subprocess.PIPE if self._error else subprocess.STDOUT

    def follow(self, program: subprocess.Popen[bytes], runs_log: BinaryIO) -> None:
        for pipe, own_log in ((program.stdout, self._output), (program.stderr, self._error)):
            if pipe and own_log:
                copier = threading.Thread(target=_copy, args=(pipe, [own_log, runs_log]), daemon=True)
                copier.start()
                self._copiers.append(copier)

    def await_last_output(self) -> None:
        for copier in self._copiers:
            copier.join(_LAST_OUTPUT_S)


def _open(path: Path, mode: str) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(path, mode, buffering=0)


def _copy(pipe: IO[bytes], logs: list[IO[bytes]]) -> None:
    while True:
        chunk = os.read(pipe.fileno(), 1 << 16)
        if not chunk:
            return
        for log in logs:
            with passing_over(OSError, ValueError):  # a full disk must not block the script's output
                log.write(chunk)
