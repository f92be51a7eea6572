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

from jobctl.core.backends import ranks
from jobctl.core.debug_log import passing_over
from jobctl.core.store import attempts, files, protocol
from jobctl.supervisor import staging
from jobctl.supervisor.context import JobContext

_KILL_PATIENCE_S = 5


@dataclass
class Rank:
    number: int
    node: str | None = None  # None until it has started
    gpu: str | None = None
    beat: protocol.Beat | None = None  # None unless its program has joined
    output_bytes: int = 0
    heard_at: float = 0.0
    signalled: bool = False
    frozen: bool = False
    was_stopped: bool = False  # by SIGSTOP
    code: int | None = None


class RankReports:
    def __init__(self, processes: list[subprocess.Popen[bytes]], size: int) -> None:
        self.ranks = [Rank(number) for number in range(size)]
        self.failures: list[Rank] = []  # in order, and only those that we did not end ourselves
        self.beats = self.outputs = 0
        self.signalled = self.ordered_to_end = self.has_read_checkpoints = False
        self._processes = processes
        self._selector = selectors.DefaultSelector()
        for process in processes:
            assert process.stdout is not None
            self._selector.register(process.stdout, selectors.EVENT_READ, bytearray())
        self._send(protocol.HELLO)

    @property
    def running(self) -> bool:
        return bool(self._selector.get_map())

    @property
    def lost(self) -> bool:
        """A local rank starter died without a word. Under SLURM, srun notices that."""
        return any(process.poll() not in (None, 0) for process in self._processes)

    def listen(self, timeout_s: float) -> None:
        for source, _ in self._selector.select(timeout_s):
            received = os.read(source.fd, 1 << 16)
            if not received:
                self._selector.unregister(source.fileobj)
            *lines, source.data[:] = (source.data + received).split(b"\n")
            for line in lines:
                with passing_over(ValueError):  # a site's prolog may print here too
                    self._hear(json.loads(line.partition(protocol.PREFIX.encode())[2]))

    def order(self, order: str) -> None:
        self.ordered_to_end = True
        self._send(order)

    def await_end(self, patience_s: float, or_until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + patience_s
        while self.running and not or_until() and time.monotonic() < deadline:
            self.listen(0.1)

    def end_ranks(self) -> None:
        """Asking first lets the rank starters clean up. TERM to srun kills every task at once."""
        if self.running:
            self.order(protocol.KILL)
            self.await_end(_KILL_PATIENCE_S)
        for process in self._processes:
            for end in (None, process.terminate, process.kill):
                if end:
                    end()
                with passing_over(subprocess.TimeoutExpired):
                    process.wait(0 if end is None and self.running else _KILL_PATIENCE_S)
                    break
        self._selector.close()

    def _send(self, order: str) -> None:
        for process in self._processes:
            with passing_over(OSError):
                assert process.stdin is not None
                process.stdin.write(f"{order}\n".encode())

    def _hear(self, message: files.Json) -> None:
        rank, sign = self.ranks[message["rank"]], message["sign"]
        if sign == protocol.STARTED:
            rank.node, rank.gpu = message["node"], message["gpu"]
        elif sign == protocol.BEAT and not rank.frozen:
            beat = message["beat"] and protocol.Beat(**message["beat"])
            self.beats += beat != rank.beat
            self.outputs += message["output_bytes"] != rank.output_bytes
            rank.beat, rank.output_bytes, rank.heard_at = beat, message["output_bytes"], time.monotonic()
        elif sign == protocol.WROTE:
            self.outputs += 1
        elif sign == protocol.READ_CHECKPOINT:
            self.has_read_checkpoints = True
        elif sign == protocol.SIGNALLED:
            rank.signalled = self.signalled = True
        elif sign == protocol.FROZEN:
            rank.frozen, rank.was_stopped = True, message["stopped"]
        elif sign == protocol.ENDED:
            rank.code = message["code"]
            if rank.code and not self.ordered_to_end:
                self.failures.append(rank)


@contextlib.contextmanager
def started(context: JobContext, log_dir: Path, variables: dict[str, str]) -> Iterator[RankReports]:
    """No rank outlives the block."""
    with (
        staging.staged(context, log_dir, variables) as stage,
        (log_dir / attempts.SUPERVISOR_LOG).open("ab") as errors,
    ):
        command = stage.command("rank")
        if context.here:
            nodes = context.stay.nodes if len(context.here.nodes) > context.shape.nodes else None
            processes = ranks.start_step(context.shape, context.submission.name, nodes, command, stage.env, errors)
        else:
            processes = ranks.start_local(context.shape, command, stage.env, errors)
        reports = RankReports(processes, context.shape.tasks)
        try:
            yield reports
        finally:
            reports.end_ranks()
