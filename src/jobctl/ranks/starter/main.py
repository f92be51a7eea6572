"""Runs the program, relays its heartbeat, and takes the supervisor's orders."""

import json
import os
import select
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, BinaryIO

from jobctl.core.debug_log import passing_over
from jobctl.core.project import paths
from jobctl.core.store import attempts, files, packages, protocol
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec, Shape
from jobctl.ranks.starter import command, node_dir, processes
from jobctl.ranks.starter.checkpoint_reads import CheckpointReads
from jobctl.ranks.starter.place import Place, environment

_POLL_S = 0.2
_WRITES_EVERY_S = 1.0
BEATS_PER_S = 100  # from all ranks together, at most, so that the supervisor stays idle at any size


def main() -> int:
    wake_read, wake_write = os.pipe()
    os.set_blocking(wake_write, False)
    signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    run = Run.open(Path(os.environ["JOBCTL_RUN_DIR"]))
    spec = paths.read_own_spec(run)
    shape = spec.shape(evaluating="JOBCTL_EVAL_STEP" in os.environ)
    place = Place.find(shape)
    os.umask(spec.umask)
    if spec.mode == "debug" and "JOBCTL_EVAL_STEP" not in os.environ:
        return _at_terminal(run, spec, shape, place)
    _report(place, protocol.STARTED, node=place.node, gpu=place.gpu)
    processes.adopt_orphans()
    folder = Path(os.environ["JOBCTL_LOG_DIR"])
    with (
        node_dir.unpacked(run, spec, place) as local_dir,
        open(attempts.rank_log(folder, place.rank), "ab", buffering=0, opener=files.with_mode(spec.data_mode)) as log,
    ):
        script_activity = _ScriptActivity(run, place, shape) if spec.program else None
        program = _start(
            spec,
            command.rank_command(spec, shape, place, local_dir),
            environment(run, spec, shape, place, local_dir),
            paths.Paths(run, spec).folder(spec.workdir) or str(local_dir),
            log,
        )
        if place.rank == 0:
            with passing_over(OSError):
                files.write_json(folder / "packages.json", packages.installed())
        monitor = _Monitor(place, shape, program, log, local_dir)
        monitor.run_until_exit(wake_read, script_activity)
        processes.send(list(processes.descendants()), signal.SIGKILL)
    _report(place, protocol.ENDED, code=program.returncode)
    # A failure of ours would make srun kill ranks that are still saving or printing their stacks.
    return 0 if monitor.was_told or program.returncode == 0 else 1


def _at_terminal(run: Run, spec: JobSpec, shape: Shape, place: Place) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)
    with node_dir.unpacked(run, spec, place) as local_dir:
        argv, env = command.rank_command(spec, shape, place, local_dir), environment(run, spec, shape, place, local_dir)
        return subprocess.call(argv, env=env, cwd=spec.workdir, preexec_fn=processes.die_with_parent)


def _start(spec: JobSpec, argv: list[str], env: dict[str, str], cwd: str, log: BinaryIO) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        processes.die_with_parent()
        if spec.program is None:  # preemption's TERM must not kill the trainer, which is about to be asked to save
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    return subprocess.Popen(
        argv,
        env=env | {"PWD": cwd},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        preexec_fn=prepare,
    )


def _report(place: Place, sign: str, **details: Any) -> None:
    with passing_over(OSError):
        os.write(1, (protocol.PREFIX + json.dumps({"rank": place.rank, "sign": sign, **details}) + "\n").encode())


class _ScriptActivity:
    """What a user's program does besides printing: any write is progress, and reading a checkpoint is resuming."""

    def __init__(self, run: Run, place: Place, shape: Shape) -> None:
        self._place = place
        self._reading = (
            None
            if {"JOBCTL_RESUME_STEP", "JOBCTL_EVAL_STEP"} & os.environ.keys()
            else CheckpointReads(run.checkpoints_dir)
        )
        self._interval_s = max(_WRITES_EVERY_S, 10 * shape.tasks / BEATS_PER_S)
        self._counted_at = time.monotonic()
        self._written_bytes = 0

    def relay(self) -> None:
        if self._reading and self._reading.may_have_read:
            self._reading = None
            _report(self._place, protocol.READ_CHECKPOINT)
        if time.monotonic() - self._counted_at < self._interval_s:
            return
        self._counted_at = time.monotonic()
        written_bytes = processes.written_bytes(list(processes.descendants()))
        if written_bytes != self._written_bytes:
            self._written_bytes = written_bytes
            _report(self._place, protocol.WROTE)


class _Monitor:
    def __init__(
        self, place: Place, shape: Shape, program: subprocess.Popen[bytes], log: BinaryIO, local_dir: Path
    ) -> None:
        self.place, self.program, self.log = place, program, log
        self.interval_s = max(_POLL_S, shape.tasks / BEATS_PER_S)
        self.is_launcher = bool(shape.launchers)
        self.beat_path = protocol.beat_path(local_dir, place.rank * shape.ranks // shape.tasks)  # of its first rank
        self.was_told = False
        self.was_greeted = False
        self.last_beat: files.Json = {"beat": None, "output_bytes": 0}
        self.last_relayed_at = 0.0

    def run_until_exit(self, wake: int, script_activity: _ScriptActivity | None) -> None:
        sources = [wake, 0]
        while self.program.poll() is None or self._has_outlived_its_shell():
            ready, _, _ = select.select(sources, [], [], _POLL_S)
            if 0 in ready and not self._obey(os.read(0, 4096).decode().split()):
                sources.remove(0)
            self._note_signals(wake)
            self._relay_beat()
            if script_activity:
                script_activity.relay()
        self._note_signals(wake)
        self._relay_beat(at_once=True)

    def _has_outlived_its_shell(self) -> bool:
        """TERM ends a shell script at once, while the program that it started may be saving."""
        return self.program.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM) and processes.any_alive()

    def _note_signals(self, wake: int) -> None:
        if select.select([wake], [], [], 0)[0] and signal.SIGTERM in os.read(wake, 4096):
            self.was_told = True
            _report(self.place, protocol.SIGNALLED)

    def _obey(self, orders: list[str]) -> bool:
        """False once no more can come."""
        # The end of input means that the supervisor died, except at sites that never pass input on.
        for order in orders or ([protocol.KILL] if self.was_greeted else []):
            if order == protocol.HELLO:
                self.was_greeted = True
                continue
            self.was_told = True
            found = processes.descendants()
            if order == protocol.FREEZE:
                processes.send(list(found), signal.SIGSTOP)
                _report(self.place, protocol.FROZEN, stopped="T" in found.values())
            elif order == protocol.DUMP:
                self._dump_stacks(found)
            else:
                processes.send(list(found), signal.SIGTERM if order == protocol.TERMINATE else signal.SIGKILL)
        return bool(orders)

    def _dump_stacks(self, found: dict[int, str]) -> None:
        with passing_over(OSError):
            self.log.write(f"\n{protocol.STACKS_HEADING}\n".encode())
        if pid := processes.outermost_python(list(found)):
            launched = processes.children_of(pid) if self.is_launcher else []
            for each in launched or [pid]:
                processes.abort(each)
            processes.send(list(found), signal.SIGCONT)  # a shell around it must see it end
        else:
            processes.send(list(found), signal.SIGKILL)

    def _relay_beat(self, *, at_once: bool = False) -> None:
        beat = files.read_json(self.beat_path) or self.last_beat["beat"]
        current = {"beat": beat, "output_bytes": os.fstat(self.log.fileno()).st_size}
        new_phase = (beat or {}).get("phase") != (self.last_beat["beat"] or {}).get("phase")
        due = time.monotonic() - self.last_relayed_at >= self.interval_s
        if current != self.last_beat and (at_once or new_phase or due):
            self.last_beat, self.last_relayed_at = current, time.monotonic()
            _report(self.place, protocol.BEAT, **current)
