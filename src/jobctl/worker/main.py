"""Trains, or evaluates one checkpoint."""

import gc
import importlib
import os
import sys
import traceback
import warnings
from types import ModuleType
from typing import NoReturn

from jobctl.catalog import TASKS
from jobctl.session.participant import Participant
from jobctl.worker.failure import Failure

_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Progress bars show the watchdog that a long download or tokenization is alive. A log needs few of them.
    "TQDM_MININTERVAL": "30",
    "TQDM_DELAY": "5",
}


def main() -> NoReturn:
    participant = Participant()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if token := participant.spec.training.get("hub_token"):
        os.environ["HF_TOKEN"] = token
    try:
        task = _import_quickly(TASKS[participant.spec.task].module)
        # DeepSpeed sets these off many times a step, and no user can act on them.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        if step := os.environ.get("JOBCTL_EVAL_STEP"):
            task.evaluate(participant, int(step))
        else:
            task.train(participant)
    except Failure as failure:
        print(f"jobctl: error [{failure.cause}]: {' '.join(str(failure).split())}", file=sys.stderr)
        _abandon()
    except Exception:
        traceback.print_exc()
        _abandon()
    sys.exit(0)


def _import_quickly(module: str) -> ModuleType:
    """The libraries make millions of objects that never die, and the collector would visit them over and over."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # DeepSpeed and torch go on importing until the first step
        gc.enable()


def _abandon() -> NoReturn:
    """An orderly exit would wait for the other ranks, which wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
