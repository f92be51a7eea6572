"""One save of a script's Trainer, from the moment at which it is due until it is a checkpoint of the run."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from jobctl.core.store import attempts, checkpoints
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.ranks.hook import output_dir
from jobctl.ranks.hook.joining import JoinedCall


class Save:
    """The Trainer saves as its arguments say, so a save changes those for as long as it lasts."""

    def __init__(self, joined: JoinedCall, args: Any, state: Any, *, is_scripts: bool, is_needed: bool) -> None:
        """`is_scripts`: the script would make it without jobctl too. `is_needed`: the run must be able to resume."""
        self.is_scripts = is_scripts
        self._is_needed = is_needed
        self._joined = joined
        self._context = joined.context
        self._args = args
        self._state = state
        self._best = (state.best_model_checkpoint, state.best_metric)
        changes: dict[str, Any] = {}
        if is_needed:  # such a checkpoint would resume, silently, with a new optimizer
            changes["save_only_model"] = False
        if not is_scripts:
            changes |= {"output_dir": str(self._own_folder), "save_total_limit": None, "push_to_hub": False}
            if args.save_strategy == "best":  # under which the Trainer overrules the request
                changes["save_strategy"] = type(args.save_strategy)("no")
        self._scripts_values = {name: getattr(args, name) for name in changes}
        vars(args).update(changes)
        self._folder = output_dir.checkpoint_in(args.output_dir, state.global_step)

        self._context.journal.enter(attempts.SAVING)
        if self._context.rank == 0:
            output_dir.break_links(self._folder)
        self._context.agreement.barrier()

    @property
    def _own_folder(self) -> Path:
        return checkpoints.partial_root(self._context.run) / "trainer"

    def undo(self) -> None:
        vars(self._args).update(self._scripts_values)

    def commit(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Call on every rank, once the Trainer has saved. Returns what the run has gained, if anything."""
        context = self._context
        self.undo()
        if not self.is_scripts:
            self._forget_as_best()
        context.agreement.barrier()
        is_taken = is_resumable = False
        if context.rank == 0:
            is_resumable = output_dir.is_resumable(self._folder, context.world_size)
            is_taken = self._take(checkpoint)
            kept_steps = [self._joined.run_step(step) for step in output_dir.scripts_steps(self._args.output_dir)]
            checkpoint = dataclasses.replace(checkpoint, in_output_dir=kept_steps)
        is_taken, is_resumable = context.agreement.on_any_rank(is_taken, is_resumable)
        if not is_taken:
            context.journal.enter(attempts.TRAINING)
            return None
        checkpoint = dataclasses.replace(checkpoint, resumable=is_resumable)
        context.commit(checkpoint)
        return checkpoint

    def _forget_as_best(self) -> None:
        """The Trainer may have named our folder as its best, which it would not have had without jobctl."""
        state = self._state
        if not str(state.best_model_checkpoint).startswith(str(self._own_folder)):
            return
        state.best_model_checkpoint, earlier_metric = self._best
        if not hasattr(state, "best_global_step"):  # before 4.50 only a saved step counts
            state.best_metric = earlier_metric
        if self._context.rank == 0:
            state.save_to_json(str(self._folder / "trainer_state.json"))

    def _take(self, checkpoint: Checkpoint) -> bool:
        """Moves or links the files to where the run's next checkpoint is made. False if it is of no use."""
        run = self._context.run
        if not output_dir.has_weights(self._folder):
            return False
        partial = checkpoints.partial_path(run, checkpoint.step)
        partial.parent.mkdir(parents=True, exist_ok=True)
        if not self.is_scripts:
            checkpoints.replace_folder(self._folder, partial)
            return True
        is_worth_a_copy = self._is_needed or checkpoint.evaluate or self._is_final_model_so_far()
        if not is_worth_a_copy and not output_dir.can_link(self._folder, run):
            return False
        checkpoints.link_tree(self._folder, partial, (checkpoints.MARKER,))
        if self._args.save_only_model and not output_dir.is_the_runs_own(self._args.output_dir, run):
            output_dir.remove_training_state(self._folder)
        return True

    def _is_final_model_so_far(self) -> bool:
        is_best = Path(str(self._state.best_model_checkpoint)).name == self._folder.name
        return bool(self._args.load_best_model_at_end) and is_best
