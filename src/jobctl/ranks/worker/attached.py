"""A Trainer that the user's own script has built: it reports progress, saves and continues, and is evaluated."""

import contextlib
import dataclasses
from typing import Any, NoReturn

from transformers import TrainerCallback
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.trainer_utils import TrainOutput

from jobctl.core.store import attempts, checkpoints, model_folder
from jobctl.core.store.spec import Interval, JobSpec
from jobctl.ranks.failure import Failure
from jobctl.ranks.hook import joining, reporting
from jobctl.ranks.session.context import RankContext, Verdict, this_rank
from jobctl.ranks.worker import compat, restore
from jobctl.ranks.worker.callback import JobctlCallback
from jobctl.ranks.worker.evaluation import results
from jobctl.ranks.worker.trainer import TrainerHooks, with_mixins

_NOT_SCORES = ("runtime", "_per_second", "epoch", "model_preparation_time", "num_tokens")


class _ScriptCallback(JobctlCallback):
    """The callback for a script's trainer. It follows the script's own arguments for when to save and evaluate."""

    def __init__(self, context: RankContext, trainer: Any) -> None:
        super().__init__(context, trainer, None)
        args = trainer.args
        self.spec = _with_scripts_intervals(context.spec, args)
        rule = context.spec.evaluating
        self._evaluates_in_other_jobs = rule is not None and not rule.has_benchmarks
        self._save_limit = args.save_total_limit
        if args.load_best_model_at_end and not self._evaluates_in_other_jobs:
            self._save_limit = None  # jobctl cannot tell which checkpoint the script will want back

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_trained_to_the_end(state):
            self._load_best(args, state)
            raise reporting.AlreadyTrained
        super().on_train_begin(args, state, control, **kwargs)

    def _has_trained_to_the_end(self, state: Any) -> bool:
        if self.context.resume_from is None:
            return False
        saved = checkpoints.read(self.context.resume_from)
        if saved is None:
            return False
        ended_this_launch = saved.last and saved.launch == self.context.launch
        return state.global_step >= state.max_steps or ended_this_launch

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_step_end(args, state, control, **kwargs)
        self._skip_unwanted_evaluation(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_epoch_end(args, state, control, **kwargs)
        self._skip_unwanted_evaluation(control)

    def _skip_unwanted_evaluation(self, control: Any) -> None:
        if self._evaluates_in_other_jobs or self.verdict.stop:
            control.should_evaluate = False

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.context.journal.pulse()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.save_strategy == "best":  # the trainer decides only after this
            self._plan_checkpoint(state, Verdict(by_user=True), ends_epoch=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_end(args, state, control, **kwargs)
        if not self.is_complete:
            raise SystemExit(0)  # what follows train() in the script is for a finished model
        self._load_best(args, state)

    def _load_best(self, args: Any, state: Any) -> None:
        if not args.load_best_model_at_end:
            return
        run = self.context.run
        if self.context.rank == 0:
            choice = model_folder.ScriptsChoice(state.best_global_step)
            model_folder.write_scripts_choice(run, self.context.launch, choice)
        if not state.best_global_step:
            return
        best = checkpoints.path(run, state.best_global_step)
        if best.is_dir():
            compat.replace(state, "best_model_checkpoint", str(best))
            compat.get(self.trainer, "_load_best_model")()

    def _plan_checkpoint(self, state: Any, verdict: Verdict, *, ends_epoch: bool) -> None:
        super()._plan_checkpoint(state, verdict, ends_epoch=ends_epoch)
        if self.due:
            self.due = dataclasses.replace(self.due, limit=self._save_limit)


class _ScriptTrainerHooks(TrainerHooks):
    state: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        context = this_rank()
        if context.eval_step is not None:
            evaluate_and_exit(self)
        _ScriptCallback(context, self)  # which adds itself to the trainer
        if context.resume_from:
            reporting.let_torch_load_checkpoints()
            resume_from_checkpoint = str(context.resume_from)
        elif resume_from_checkpoint is True:  # "the latest", of which the run has none
            resume_from_checkpoint = None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        except reporting.AlreadyTrained:  # the last attempt ended in what the script does afterwards
            return TrainOutput(self.state.global_step, 0.0, {})
        except Failure as failure:
            joining.fail(failure)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        compat.replace(self.state, "best_model_checkpoint", None)  # it would name the folder from before the commit


def attach(trainer: Any) -> None:
    this_rank()
    scripts_class = type(trainer)

    def train(*args: Any, **kwargs: Any) -> Any:
        # The hooks come in only now, so that until here the trainer is as the script made it.
        trainer.__class__ = with_mixins(scripts_class, _ScriptTrainerHooks)
        del trainer.train
        return trainer.train(*args, **kwargs)

    compat.replace(trainer, "train", train)


def _with_scripts_intervals(spec: JobSpec, args: Any) -> JobSpec:
    saving = dataclasses.replace(
        spec.saving, every=_interval(args.save_strategy, args.save_steps), weights_only=args.save_only_model
    )
    evaluating = spec.evaluating
    if evaluating:
        every = None
        if args.eval_strategy != "no":
            every = _interval(args.eval_strategy, args.eval_steps)
        evaluating = dataclasses.replace(evaluating, every=every)
    return dataclasses.replace(spec, saving=saving, evaluating=evaluating)


def _interval(strategy: Any, steps: float | None) -> Interval:
    if strategy == "steps":
        return Interval(steps, epoch=False)
    return Interval(None, epoch=strategy == "epoch")


def evaluate_and_exit(trainer: Any) -> NoReturn:
    """In an evaluation job, in place of `train()`: the script's own evaluation, on the weights of one checkpoint."""
    context = this_rank()
    step = context.eval_step
    assert step is not None

    class Pulse(TrainerCallback):
        def on_prediction_step(self, *_: Any, **__: Any) -> None:
            context.journal.pulse()

    context.journal.enter(attempts.EVALUATING)
    compat.replace(trainer.callback_handler, "callbacks", [Pulse()])  # a tracker would open a second run
    is_sharded = is_deepspeed_zero3_enabled()
    gathered: Any = contextlib.nullcontext()
    if is_sharded:
        import deepspeed  # slow to import

        gathered = deepspeed.zero.GatheredParameters(list(trainer.model.parameters()), modifier_rank=0)
    compat.replace(trainer, "is_deepspeed_enabled", is_sharded)  # ZeRO-1 and -2 refuse to only evaluate
    compat.replace(trainer, "is_fsdp_enabled", False)
    with gathered:
        restore.load_weights(trainer.model, checkpoints.path(context.run, step))
    trainers_metrics = trainer.evaluate()
    if context.rank == 0:
        results.record(context, step, _scores_among(trainers_metrics))
    raise SystemExit(0)


def _scores_among(trainers_metrics: dict[str, Any]) -> dict[str, float]:
    scores = {}
    for name, value in trainers_metrics.items():
        if isinstance(value, int | float) and not name.endswith(_NOT_SCORES):
            scores[name.removeprefix("eval_")] = float(value)
    return scores
