"""The tables of messages and advice, as a whole."""

import re
from pathlib import Path

from jobctl.core.diagnosis import own_programs, signs
from jobctl.core.diagnosis.causes import CAUSES, advice_for_any_job, diagnose

KEY = re.compile(r"\b(?:resources|recovery|model|data|training|env)\.[a-zA-Z_]+\b(?![.(])")
OF_JOBCTL = re.compile(r"`jobctl |jobctl\.join|the profile|\b(resources|recovery|training|env)\.\w")
ONLY_OF_RUNS = {"hang", "input_changed"}


def test_no_phrase_is_hidden_by_an_earlier_sign():
    hidden = []
    for sign in signs.SIGNS:
        if sign.raised_in:
            continue
        for phrase in sign.phrases.strip().splitlines():
            if signs.match([phrase.replace("…", " 7 ")]).sign is not sign:
                hidden.append(phrase.strip())
    assert hidden == []


def test_advice_for_a_log_needs_no_experiment():
    advice = [advice_for_any_job(cause) for cause in CAUSES.keys() - ONLY_OF_RUNS]
    advice += [sign.advice for sign in signs.SIGNS]
    assert [each for each in advice if OF_JOBCTL.search(each)] == []


def test_advice_for_a_run_names_only_keys_that_exist():
    reference = (Path(__file__).parents[3] / "docs/reference/experiment-keys.md").read_text()
    advice = [cause.advice for cause in CAUSES.values()] + [sign.run_advice for sign in signs.SIGNS]
    keys = {key for each in advice for key in KEY.findall(each) if not key.startswith(("training.", "env."))}
    assert "resources.memory" in keys
    assert [key for key in keys if f"| `{key}` |" not in reference] == []


def test_advice_for_the_users_own_program_names_no_key_of_a_built_in_task():
    diagnoses = [diagnose(cause) for cause in CAUSES]
    diagnoses += [diagnose(sign.cause, advice=sign.run_advice) for sign in signs.SIGNS if sign.run_advice]
    for diagnosis in diagnoses:
        advice = own_programs.reworded(diagnosis, is_batch_script=True).advice
        attributes_in_code = {"model.config", "model.resize_token_embeddings"}
        keys = {key for key in KEY.findall(advice) if key.startswith(("training.", "model.", "data."))}
        assert keys <= attributes_in_code, advice
        assert "the profile" not in advice
    missing = diagnose("missing_module")
    assert own_programs.reworded(missing, is_batch_script=False) == missing
