"""The ranks of one start, as the supervisor hears from them."""

import contextlib
import json
import os
import selectors
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from jobctl.core.backends import ranks
from jobctl.core.debug_log import passing_over
from jobctl.core.store import attempts, files, protocol
from jobctl.core.store.rank_variables import RankVariables
from jobctl.supervisor import batch_steps, staging
from jobctl.supervisor.context import JobContext

_KILL_PATIENCE_S = 5


@dataclass
class Rank:
    number: int
    node: str | None = None  # None until it has started
    gpu: str | None = None
    beat: protocol.Beat | None = None  # None unless its program has joined
    has_reported_steps: bool = False
    output_bytes: int = 0
    heard_at: float = 0.0
    signalled: bool = False
    frozen: bool = False
    was_stopped: bool = False  # by SIGSTOP
    code: int | None = None


class RankReports:
    def __init__(
        self, processes: list[subprocess.Popen[bytes]], size: int, listener: subprocess.Popen[bytes] | None = None
    ) -> None:
        """`listener` reports SIGTERM for a rank starter that is no job step."""
        self.ranks = [Rank(number) for number in range(size)]
        self.failures: list[Rank] = []  # in order, and only those that we did not end ourselves
        self.beats = 0  # how often some rank's heartbeat has changed
        self.outputs = 0  # how often some rank has printed or written
        self.writes = 0  # how often a silent rank has written much
        self.disk_waits = 0  # how often one has been found waiting for a file system
        self.has_stopped_rank = False
        self.signalled = False  # some rank has received SIGTERM
        self.ordered_to_end = False
        self.has_read_checkpoints = False
        self.has_left_trainer = False  # a program's `train()` is over
        self._processes = processes
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        for process in processes:
            assert process.stdout is not None
            self._selector.register(process.stdout, selectors.EVENT_READ, bytearray())
        if listener and listener.stdout:
            self._selector.register(listener.stdout, selectors.EVENT_READ, bytearray())
        self._send(protocol.HELLO)

    @property
    def running(self) -> bool:
        outputs = [process.stdout for process in self._processes]
        return any(source.fileobj in outputs for source in self._selector.get_map().values())

    @property
    def lost(self) -> bool:
        """Whether a local rank starter died without a report. Under SLURM, srun notices that."""
        return any(process.poll() not in (None, 0) for process in self._processes)

    def listen(self, timeout_s: float) -> None:
        for source, _ in self._selector.select(timeout_s):
            received = os.read(source.fd, 1 << 16)
            if not received:
                self._selector.unregister(source.fileobj)
            *lines, unfinished_line = (source.data + received).split(b"\n")
            source.data[:] = unfinished_line
            for line in lines:
                _, _, report = line.partition(protocol.PREFIX.encode())
                with passing_over(ValueError):  # a site's prolog may print here too
                    self._take_report(json.loads(report))

    def order(self, order: str) -> None:
        self.ordered_to_end = True
        self._send(order)

    def await_end(self, patience_s: float, or_until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + patience_s
        while self.running and not or_until() and time.monotonic() < deadline:
            self.listen(0.1)

    def end_ranks(self) -> None:
        if self.running:
            # Asking first lets the rank starters clean up. TERM to srun kills every task at once.
            self.order(protocol.KILL)
            self.await_end(_KILL_PATIENCE_S)
        for process in self._processes:
            self._end_process(process)
        if self._listener and self._listener.stdin:
            self._listener.stdin.close()
            self._end_process(self._listener)
        self._selector.close()

    def _end_process(self, process: subprocess.Popen[bytes]) -> None:
        # Ranks that still run have had their time to obey.
        patience_s = 0 if self.running else _KILL_PATIENCE_S
        if _ends_within(process, patience_s):
            return
        process.terminate()
        if _ends_within(process, _KILL_PATIENCE_S):
            return
        process.kill()
        _ends_within(process, _KILL_PATIENCE_S)

    def _send(self, order: str) -> None:
        for process in self._processes:
            with passing_over(OSError):
                assert process.stdin is not None
                process.stdin.write(f"{order}\n".encode())

    def _take_report(self, report: files.Json) -> None:
        rank = self.ranks[report["rank"]]
        sign = report["sign"]
        if sign == protocol.STARTED:
            rank.node = report["node"]
            rank.gpu = report["gpu"]
        elif sign == protocol.BEAT and not rank.frozen:
            self._take_beat(rank, report)
        elif sign == protocol.WROTE:
            self.outputs += 1
        elif sign == protocol.WRITING:
            self.writes += 1
        elif sign == protocol.WAITS_FOR_DISK:
            self.disk_waits += 1
        elif sign == protocol.STOPPED:
            self.has_stopped_rank = True
        elif sign == protocol.READ_CHECKPOINT:
            self.has_read_checkpoints = True
        elif sign == protocol.SIGNALLED:
            rank.signalled = True
            self.signalled = True
        elif sign == protocol.FROZEN:
            rank.frozen = True
            rank.was_stopped = report["stopped"]
        elif sign == protocol.ENDED:
            rank.code = report["code"]
            if rank.code and not self.ordered_to_end:
                self.failures.append(rank)

    def _take_beat(self, rank: Rank, report: files.Json) -> None:
        beat = None
        if report["beat"]:
            beat = protocol.Beat(**report["beat"])
        if beat:
            rank.has_reported_steps = rank.has_reported_steps or beat.can_save or beat.has_left
            self.has_left_trainer = beat.has_left
        if beat and beat.has_left:
            beat = None
        if beat != rank.beat:
            self.beats += 1
        if report["output_bytes"] != rank.output_bytes:
            self.outputs += 1
        rank.beat = beat
        rank.output_bytes = report["output_bytes"]
        rank.heard_at = time.monotonic()


def _ends_within(process: subprocess.Popen[bytes], patience_s: float) -> bool:
    with passing_over(subprocess.TimeoutExpired):
        process.wait(patience_s)
        return True
    return False


@contextlib.contextmanager
def started(
    context: JobContext, log_dir: Path, variables: RankVariables, service_variables: dict[str, str]
) -> Iterator[RankReports]:
    """Starts the ranks. None of them outlives the block."""
    with (
        staging.staged(context, log_dir, variables, service_variables) as stage,
        (log_dir / attempts.SUPERVISOR_LOG).open("ab") as errors,
    ):
        command = stage.command("rank")
        listener = None
        if context.runs_batch_script:
            listener = _start_listener(context, errors)
            processes = ranks.start_local(context.shape, command, stage.env, errors)
        elif context.allocation:
            has_spare_nodes = len(context.allocation.nodes) > context.shape.nodes
            nodes = context.clock.nodes if has_spare_nodes else None
            processes = ranks.start_step(context.shape, context.submission.name, nodes, command, stage.env, errors)
        else:
            processes = ranks.start_local(context.shape, command, stage.env, errors)
        reports = RankReports(processes, context.shape.tasks, listener)
        try:
            yield reports
        finally:
            reports.end_ranks()
            if context.runs_batch_script:
                batch_steps.end_all(context)


def _start_listener(context: JobContext, errors: IO[bytes]) -> subprocess.Popen[bytes] | None:
    if context.allocation is None:
        return None
    return ranks.start_beside(context.clock.nodes[0], [*staging.supervisor_runtime(context), "listen"], errors=errors)
