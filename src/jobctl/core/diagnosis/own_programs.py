"""Advice for a run of the user's own program, which the keys of a built-in task do not reach."""

import dataclasses
import re

from jobctl.core.diagnosis.causes import advice_for_any_job
from jobctl.core.diagnosis.signs import SIGNS
from jobctl.core.store.attempts import Diagnosis

_KEY_OF_A_TASK = re.compile(
    r"\b(training\.\w|model\.(special_tokens|chat_template|dtype|lora|attn_implementation|trust_remote_code)\b)"
)
_SET_BY_A_BATCH_SCRIPT = re.compile(r"the profile")


def reworded(diagnosis: Diagnosis, *, is_batch_script: bool) -> Diagnosis:
    """With the advice for any job, where that for a run would change nothing."""
    has_no_effect = bool(_KEY_OF_A_TASK.search(diagnosis.advice))
    if is_batch_script and _SET_BY_A_BATCH_SCRIPT.search(diagnosis.advice):
        has_no_effect = True
    if not has_no_effect:
        return diagnosis
    advice = f"{_advice_for_any_job(diagnosis)}; then submit it again, or `jobctl resume RUN --new-code`"
    return dataclasses.replace(diagnosis, advice=advice)


def _advice_for_any_job(diagnosis: Diagnosis) -> str:
    for sign in SIGNS:
        if sign.advice and sign.run_advice and diagnosis.advice.startswith(sign.run_advice):
            return sign.advice
    return advice_for_any_job(diagnosis.cause)
