"""A smoke test's findings: the weights that did not load, and one batch's loss before and after a step."""

from typing import Any

import torch
from transformers import TrainerCallback

from jobctl.core.store import files
from jobctl.ranks.session.context import RankContext
from jobctl.ranks.worker import compat


class SmokeCallback(TrainerCallback):
    """The callback that writes smoke.json. It adds itself to the trainer."""

    def __init__(self, context: RankContext, trainer: Any, loading_report: files.Json) -> None:
        self._record = context.log_dir / "smoke.json"
        self._trainer = trainer
        self._findings: files.Json = {
            "missing": _weight_names(loading_report, "missing_keys"),
            "unused": _weight_names(loading_report, "unexpected_keys"),
            "mismatched": _weight_names(loading_report, "mismatched_keys"),
        }
        self._compute_loss = compat.get(trainer, "compute_loss")
        compat.replace(trainer, "compute_loss", self._on_first_batch)
        trainer.add_callback(self)
        files.write_json(self._record, self._findings)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if "loss_after" not in self._findings:
            self._record_loss("loss_after")

    def _on_first_batch(self, model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        stepper = self._trainer.stepper
        if stepper and stepper.is_trying:  # a batch that is not trained on
            return self._compute_loss(model, batch, *args, **kwargs)
        compat.replace(self._trainer, "compute_loss", self._compute_loss)
        self._model = model
        self._batch = dict(batch)
        self._record_loss("loss_before")
        return self._compute_loss(model, batch, *args, **kwargs)

    def _record_loss(self, name: str) -> None:
        self._model.eval()  # dropout would blur the difference
        with torch.no_grad(), compat.not_gathering(self._trainer.accelerator):
            self._findings[name] = float(self._compute_loss(self._model, dict(self._batch)))
        self._model.train()
        files.write_json(self._record, self._findings)


def _weight_names(loading_report: files.Json, key: str) -> list[str]:
    names = []
    for entry in loading_report.get(key, ()):
        if isinstance(entry, str):
            names.append(entry)
        else:  # a mismatched weight comes with its two shapes
            names.append(entry[0])
    return sorted(names)
