"""Runs the program, relays its heartbeat, and takes the supervisor's orders."""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, BinaryIO

from jobctl.core.debug_log import passing_over
from jobctl.core.project import paths
from jobctl.core.store import attempts, files, packages, protocol, rank_variables
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, Shape
from jobctl.ranks.starter import batch_script, command, node_dir, processes
from jobctl.ranks.starter.batch_script import OwnLogs
from jobctl.ranks.starter.checkpoint_reads import CheckpointReads
from jobctl.ranks.starter.environment import program_environment
from jobctl.ranks.starter.place import Place
from jobctl.ranks.starter.vitals import Vitals

_STDIN = 0
_STDOUT = 1
_POLL_S = 0.2
_WRITES_EVERY_S = 1.0
BEATS_PER_S = 100  # from all ranks together, at most, so that the supervisor stays idle at any size


def main() -> int:
    signal_pipe = _open_signal_pipe()
    variables = RankVariables.read()
    os.environ.pop(rank_variables.LOCAL_RANK, None)  # it is for this process alone
    run = Run.open(variables.run_dir)
    spec = paths.read_own_spec(run)
    shape = spec.shape(evaluating=variables.is_evaluation)
    place = Place.find(shape, variables.local_rank)
    os.umask(spec.umask)
    if spec.mode == "debug" and not variables.is_evaluation:
        return _run_at_terminal(variables, run, spec, shape, place)

    _report(place, protocol.STARTED, node=place.node, gpu=place.gpu)
    processes.adopt_orphans()
    assert variables.log_dir is not None
    log_path = attempts.rank_log(variables.log_dir, place.rank)
    with (
        node_dir.unpacked(variables, run, spec, place) as folder,
        open(log_path, "ab", buffering=0, opener=files.with_mode(spec.data_mode)) as log,
    ):
        script_activity = None
        if spec.program:
            script_activity = _ScriptActivity(variables, run, place, shape)
        launch = command.rank_command(variables, spec, shape, place, folder)
        env = launch.env | program_environment(variables, run, spec, shape, place, folder)
        project = paths.Paths(run, spec)
        cwd = project.folder(spec.workdir) or str(folder)
        own_logs = None
        if spec.batch and not variables.is_evaluation:
            env |= batch_script.variables(spec.batch, env, folder, variables.log_dir, cwd)
            scripts_folder = spec.batch.folder or spec.workdir
            own_logs = OwnLogs(spec.batch, env, scripts_folder, is_first_attempt=variables.attempt == 1)
            cwd = scripts_folder
            if project.holds(scripts_folder):
                cwd = project.folder(scripts_folder) or scripts_folder
        if place.rank == 0:
            _record_packages(variables.log_dir, spec, env)
        program = _start(spec, launch.command, env, cwd, log, own_logs)
        monitor = _Monitor(place, shape, program, log, folder, has_all_ranks=own_logs is not None)
        monitor.run_until_exit(signal_pipe, script_activity)
        processes.send_to_descendants(signal.SIGKILL)
        if own_logs:
            own_logs.await_last_output()
    _report(place, protocol.ENDED, code=program.returncode)
    # A failure of ours would make srun kill ranks that are still saving or printing their stacks.
    if monitor.was_told_to_end or program.returncode == 0:
        return 0
    return 1


def _open_signal_pipe() -> int:
    """A pipe that gets a byte for each SIGTERM and SIGCHLD, so that `select` wakes for them."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return read_end


def _run_at_terminal(variables: RankVariables, run: Run, spec: JobSpec, shape: Shape, place: Place) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)
    with node_dir.unpacked(variables, run, spec, place) as folder:
        launch = command.rank_command(variables, spec, shape, place, folder)
        env = launch.env | program_environment(variables, run, spec, shape, place, folder)
        return subprocess.call(launch.command, env=env, cwd=spec.workdir, preexec_fn=processes.die_with_parent)


def _record_packages(log_dir: Path, spec: JobSpec, env: dict[str, str]) -> None:
    """Those of the program's Python. A batch script picks its own, so there only the hook can tell."""
    program = spec.program
    with passing_over(OSError, ValueError, subprocess.SubprocessError):
        if program is None or not (program.command or program.batch):
            versions = packages.installed()
        elif program.command:
            versions = packages.installed_for(shutil.which("python", path=env.get("PATH")) or "python3")
        else:
            versions = {"python": "unknown"}
        files.write_json(log_dir / "packages.json", versions)


def _start(
    spec: JobSpec, argv: list[str], env: dict[str, str], cwd: str, log: BinaryIO, own_logs: OwnLogs | None
) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        processes.die_with_parent()
        if spec.program is None:  # preemption's TERM must not kill the trainer, which is about to be asked to save
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    options: dict[str, Any] = {"env": env | {"PWD": cwd}, "cwd": cwd, "stdin": subprocess.DEVNULL}
    try:
        if own_logs is None:
            return subprocess.Popen(argv, stdout=log, stderr=log, preexec_fn=prepare, **options)
        program = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=own_logs.stderr, preexec_fn=prepare, **options)
    except OSError as error:
        cause = f"cannot start {argv[0]} in {cwd}: {error.strerror}"
        line = f"jobctl: error [config_mismatch]: {cause}; check that the job's environment has it"
        return subprocess.Popen(["sh", "-c", 'echo "$0"; exit 127', line], stdout=log, stderr=log)
    own_logs.follow(program, log)
    return program


def _report(place: Place, sign: str, **details: Any) -> None:
    report = json.dumps({"rank": place.rank, "sign": sign, **details})
    with passing_over(OSError):
        os.write(_STDOUT, f"{protocol.PREFIX}{report}\n".encode())


class _ScriptActivity:
    """The file activity of a user's program: any write is progress, and reading a checkpoint is resuming."""

    def __init__(self, variables: RankVariables, run: Run, place: Place, shape: Shape) -> None:
        self._place = place
        self._checkpoint_reads: CheckpointReads | None = None
        if variables.resume_step is None and not variables.is_evaluation:
            self._checkpoint_reads = CheckpointReads(run.checkpoints_dir)
        self._interval_s = max(_WRITES_EVERY_S, 10 * shape.tasks / BEATS_PER_S)
        self._counted_at = time.monotonic()
        self._written_bytes = 0

    def relay(self) -> None:
        if self._checkpoint_reads and self._checkpoint_reads.may_have_read:
            self._checkpoint_reads = None
            _report(self._place, protocol.READ_CHECKPOINT)
        if time.monotonic() - self._counted_at < self._interval_s:
            return
        self._counted_at = time.monotonic()
        written_bytes = processes.written_bytes(list(processes.descendants()))
        if written_bytes != self._written_bytes:
            self._written_bytes = written_bytes
            _report(self._place, protocol.WROTE)


class _Monitor:
    """Relays the program's heartbeat to the supervisor, and carries out the supervisor's orders."""

    def __init__(
        self,
        place: Place,
        shape: Shape,
        program: subprocess.Popen[bytes],
        log: BinaryIO,
        folder: Path,
        *,
        has_all_ranks: bool,
    ) -> None:
        """`has_all_ranks`: the folder is shared, and every rank of the job beats there."""
        self.was_told_to_end = False
        self._place = place
        self._program = program
        self._log = log
        self._interval_s = max(_POLL_S, shape.tasks / BEATS_PER_S)
        self._is_launcher = bool(shape.launchers)
        self._folder = folder
        self._beat_path: Path | None = None  # a launcher numbers its ranks itself
        if has_all_ranks or not self._is_launcher:
            self._beat_path = protocol.beat_path(folder, place.rank)
        self._was_greeted = False
        self._relayed_beat: files.Json | None = None
        self._relayed_output_bytes = 0
        self._relayed_at = 0.0

    def run_until_exit(self, signal_pipe: int, script_activity: _ScriptActivity | None) -> None:
        sources = [signal_pipe, _STDIN]
        vitals = Vitals()
        while self._program.poll() is None or self._has_outlived_its_shell():
            ready, _, _ = select.select(sources, [], [], _POLL_S)
            if _STDIN in ready:
                orders = os.read(_STDIN, 4096).decode().split()
                for order in orders:
                    self._obey(order)
                if not orders:
                    sources.remove(_STDIN)
                    self._on_end_of_input()
            self._note_signals(signal_pipe)
            self._relay_beat()
            sign = vitals.sign(self._relayed_beat)
            if sign:
                _report(self._place, sign)
            if script_activity:
                script_activity.relay()
        self._note_signals(signal_pipe)
        self._relay_beat(at_once=True)

    def _has_outlived_its_shell(self) -> bool:
        """TERM ends a shell script at once, while the program that it started may be saving."""
        ended_by_term = self._program.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
        return ended_by_term and processes.any_alive()

    def _note_signals(self, signal_pipe: int) -> None:
        ready, _, _ = select.select([signal_pipe], [], [], 0)
        if ready and signal.SIGTERM in os.read(signal_pipe, 4096):
            self.was_told_to_end = True
            _report(self._place, protocol.SIGNALLED)

    def _on_end_of_input(self) -> None:
        # The supervisor has died, except at sites that never pass input on. There no greeting has come.
        if self._was_greeted:
            self._obey(protocol.KILL)

    def _obey(self, order: str) -> None:
        if order == protocol.HELLO:
            self._was_greeted = True
            return
        self.was_told_to_end = True
        if order.startswith(protocol.SIGNAL):
            self._program.send_signal(int(order.removeprefix(protocol.SIGNAL)))
        elif order == protocol.FREEZE:
            self._freeze()
        elif order == protocol.DUMP:
            self._dump_stacks()
        elif order == protocol.TERMINATE:
            processes.send_to_descendants(signal.SIGTERM)
        else:
            processes.send_to_descendants(signal.SIGKILL)

    def _freeze(self) -> None:
        states = processes.descendants()
        processes.send(list(states), signal.SIGSTOP)
        _report(self._place, protocol.FROZEN, stopped=processes.STOPPED in states.values())

    def _dump_stacks(self) -> None:
        pids = list(processes.descendants())
        with passing_over(OSError):
            self._log.write(f"\n{protocol.STACKS_HEADING}\n".encode())
        python_pid = processes.outermost_python(pids)
        if python_pid is None:
            processes.send(pids, signal.SIGKILL)
            return
        rank_pids = [python_pid]
        if self._is_launcher:
            rank_pids = processes.children_of(python_pid) or rank_pids
        for pid in rank_pids:
            processes.abort(pid)
        processes.send(pids, signal.SIGCONT)  # a shell around it must see it end

    def _relay_beat(self, *, at_once: bool = False) -> None:
        beat_path = self._beat_path or protocol.first_beat_path(self._folder)
        beat = files.read_json(beat_path) or self._relayed_beat
        output_bytes = os.fstat(self._log.fileno()).st_size
        if beat == self._relayed_beat and output_bytes == self._relayed_output_bytes:
            return
        is_new_phase = _phase_of(beat) != _phase_of(self._relayed_beat)
        is_due = time.monotonic() - self._relayed_at >= self._interval_s
        if at_once or is_new_phase or is_due:
            self._relayed_beat = beat
            self._relayed_output_bytes = output_bytes
            self._relayed_at = time.monotonic()
            _report(self._place, protocol.BEAT, beat=beat, output_bytes=output_bytes)


def _phase_of(beat: files.Json | None) -> str | None:
    if beat is None:
        return None
    return beat.get("phase")
