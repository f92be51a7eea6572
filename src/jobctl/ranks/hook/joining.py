"""One call of a trainer under the hook, from joining the run to leaving it. Nothing here knows which library trains."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from jobctl.core.debug_log import LOG, passing_over
from jobctl.core.project.paths import name_in_project
from jobctl.core.store import attempts, checkpoints, files, packages, protocol, rank_variables, train_calls
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.rank_variables import RankVariables
from jobctl.core.store.spec import JobSpec
from jobctl.core.store.train_calls import TrainCall
from jobctl.ranks.failure import Failure
from jobctl.ranks.hook import calls
from jobctl.ranks.session import context as contexts
from jobctl.ranks.session import shield
from jobctl.ranks.session.context import RankContext

_LOOK_EVERY_S = 2
_HOLDER = "trainer.json"  # in the attempt's folder, while a trainer is joined


def may_join() -> bool:
    """False outside a run, and in a program that has joined by `jobctl.join` or `jobctl.attach`."""
    return rank_variables.is_in_a_rank() and not contexts.has_joined()


def stand_aside(reason: str) -> None:
    """Says why this trainer is not joined, in the log and for `status`."""
    print(f"jobctl: not attached: {reason}", file=sys.stderr, flush=True)
    log_dir = RankVariables.read().log_dir
    assert log_dir is not None
    with passing_over(OSError):
        train_calls.write_why_not_attached(log_dir, reason)


def require_ranks(world_size: int, spec: JobSpec) -> None:
    """Ranks that do not see one another would each train alone, without a word."""
    expected = spec.expected_ranks
    program = spec.program
    assert program is not None
    if expected is not None and world_size != expected:
        remedy = "on CPUs it needs use_cpu; a program that starts its own ranks needs launcher: own"
        if spec.train.launchers:
            remedy = "remove the command's own counts of nodes and processes, or make them fit the resources"
        raise Failure("config_mismatch", f"the trainer sees {world_size} of {expected} ranks; {remedy}")
    if not program.batch and world_size < spec.train.nodes:
        cause = f"the trainer sees {world_size} ranks, and the command runs on {spec.train.nodes} nodes"
        raise Failure("config_mismatch", f"{cause}; have it use NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT")


def choose_call(context: RankContext, settings: str, output_dir: str) -> calls.Choice:
    """It only reads, so every rank may call it."""
    run = context.run
    new = TrainCall(0, settings, lasting_name(output_dir), 0, context.launch, context.attempt)
    saved = [each for each in checkpoints.read_all(run) if each.resumable and checkpoints.is_intact(run, each)]
    return calls.choose(new, train_calls.read_all(run), saved)


def lasting_name(output_dir: str) -> str:
    """The folder's path, with the project in place of the launch's copy of it."""
    variables = RankVariables.read()
    name = name_in_project(os.path.abspath(output_dir), [variables.code_dir] if variables.code_dir else [])
    if name is None:
        return os.path.abspath(output_dir)
    return os.path.join(str(variables.code_root), name)


def take_turn(context: RankContext, output_dir: str) -> bool:
    """Call on rank 0. False if the program has other trainers at work beside this one."""
    path = context.log_dir / _HOLDER
    ours = {"host": os.uname().nodename, "pid": os.getpid(), "output_dir": os.path.abspath(output_dir)}
    draft = files.aside(path)
    files.write_json(draft, ours)
    try:
        os.link(draft, path)  # which fails if the name is taken, on NFS too
    except FileExistsError:
        holder = files.read_mapping(path)
        if holder and _is_alive(holder):
            _refuse_shared_output(holder, ours, context.world_size)
            train_calls.mark_side_by_side(context.run)
            return False
        files.write_json(path, ours)
    except OSError:  # a file system without links
        files.write_json(path, ours)
    finally:
        draft.unlink()
    return not train_calls.are_side_by_side(context.run)


def _is_alive(holder: files.Json) -> bool:
    if holder["host"] != os.uname().nodename:
        return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    return bool(os.path.exists(f"/proc/{holder['pid']}"))


def _refuse_shared_output(holder: files.Json, ours: files.Json, world_size: int) -> None:
    if holder["output_dir"] != ours["output_dir"]:
        return
    cause = f"several trainers write to {ours['output_dir']}, and each sees only {world_size} of the job's ranks"
    raise Failure("config_mismatch", f"{cause}; start them under one torchrun, or set RANK and WORLD_SIZE for them")


class JoinedCall:
    """A call of `train()` that is part of the run."""

    def __init__(self, context: RankContext, choice: calls.Choice) -> None:
        self.context = context
        self.call = choice.call
        self.checkpoint = choice.checkpoint
        self.is_replay = choice.is_replay
        self._training_mark = protocol.hook_dir(context.node_dir) / protocol.TRAINING_MARK

    @property
    def resume_from(self) -> Path | None:
        if self.checkpoint is None:
            return None
        return checkpoints.path(self.context.run, self.checkpoint.step)

    def run_step(self, trainers_step: int) -> int:
        return self.call.step_offset + trainers_step

    def new_checkpoint(self, trainers_step: int, **fields: Any) -> Checkpoint:
        context = self.context
        step = self.run_step(trainers_step)
        return Checkpoint(step, context.launch, context.world_size, call=self.call.number, **fields)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Around the trainer's work. Preemption's TERM is ignored there, since a request to save follows it."""
        context = self.context
        first_step = self.checkpoint.step if self.checkpoint else self.call.step_offset
        context.begin_at(first_step, keeps_progress=not self.is_replay)
        if context.rank == 0:
            train_calls.write(context.run, self.call)
            with passing_over(OSError):
                files.write_json(context.log_dir / "packages.json", packages.installed())
        with passing_over(OSError):  # `jobctl.attach` may have brought the hook, without its folder
            self._training_mark.touch()
        if context.spec.batch and context.first_on_node:  # which has no rank starter to end it
            threading.Thread(target=_exit_with_attempt, args=(context.node_dir,), daemon=True).start()
        try:
            with shield.raised():
                yield
        except SystemExit as ending:
            if not ending.code:  # the program has chosen to end here
                self.note_return()
            raise
        finally:
            self._leave()

    def note_return(self, **result: Any) -> None:
        self.call = dataclasses.replace(self.call, has_returned=True, **result)
        if self.context.rank == 0:
            train_calls.write(self.context.run, self.call)

    def _leave(self) -> None:
        """From here on the program is a plain script again."""
        context = self.context
        self._training_mark.unlink(missing_ok=True)
        if context.rank == 0:
            (context.log_dir / _HOLDER).unlink(missing_ok=True)
        context.journal.beat.can_save = False
        context.journal.beat.has_left = True
        context.journal.enter(attempts.FINISHING)

    def await_kill(self) -> NoReturn:
        """Waits for the supervisor, once the save is done.

        Any exit would run more of the program: its `finally`, the next line of its shell, or torchrun's restart.
        """
        sys.stdout.flush()
        sys.stderr.flush()
        self.context.journal.beat.awaits_kill = True
        self.context.leave(stopping=True)
        _exit_with_attempt(self.context.node_dir)


def _exit_with_attempt(node_dir: Path) -> NoReturn:
    """Exits once the attempt's folder is gone. A rank that ignores TERM could outlive a launcher that was killed."""
    while True:
        time.sleep(_LOOK_EVERY_S)
        try:
            os.stat(node_dir)
        except FileNotFoundError:
            os._exit(1)
        except OSError as error:  # a shared file system fails for moments
            LOG.debug("cannot see %s: %s", node_dir, error)


def fail(failure: Failure) -> NoReturn:
    """An orderly exit would wait for the other ranks, and the program might catch an exception and go on."""
    failure.report()
    sys.stdout.flush()
    os._exit(1)
