"""What a smoke test looks at: the weights that did not load, and one batch's loss before and after a step."""

from typing import Any

import torch
from transformers import TrainerCallback

from jobctl.core.store import files
from jobctl.ranks.session.context import RankContext

_KINDS = {"missing": "missing_keys", "unused": "unexpected_keys", "mismatched": "mismatched_keys"}


class SmokeCallback(TrainerCallback):
    def __init__(self, context: RankContext, trainer: Any, loading: files.Json) -> None:
        self._record, self._trainer = context.log_dir / "smoke.json", trainer
        self._found: files.Json = {
            kind: sorted(name if isinstance(name, str) else name[0] for name in loading.get(key, ()))
            for kind, key in _KINDS.items()
        }
        self._compute_loss, trainer.compute_loss = trainer.compute_loss, self._on_first_batch
        trainer.add_callback(self)
        files.write_json(self._record, self._found)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if "loss_after" not in self._found:
            self._measure("loss_after")

    def _on_first_batch(self, model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._trainer.compute_loss, self._model, self._batch = self._compute_loss, model, dict(batch)
        self._measure("loss_before")
        return self._compute_loss(model, batch, *args, **kwargs)

    def _measure(self, name: str) -> None:
        self._model.eval()  # dropout would blur the difference
        with torch.no_grad():
            self._found[name] = float(self._compute_loss(self._model, dict(self._batch)))
        self._model.train()
        files.write_json(self._record, self._found)
