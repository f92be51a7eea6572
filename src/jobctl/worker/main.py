"""Trains, or evaluates one checkpoint."""

import importlib
import os
import sys
import traceback
from typing import NoReturn

from jobctl.catalog import TASKS
from jobctl.session.participant import Participant
from jobctl.worker.failure import Failure


def main() -> NoReturn:
    participant = Participant()
    for name, value in {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}.items():
        os.environ.setdefault(name, value)
    try:
        task = importlib.import_module(TASKS[participant.spec.task].module)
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


def _abandon() -> NoReturn:
    """An orderly exit would wait for the other ranks, which wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
