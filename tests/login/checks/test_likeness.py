import pytest

from jobctl.login.checks.likeness import Likeness
from jobctl.login.config.load import load


@pytest.fixture
def likeness(project):
    project.sft()
    return lambda *overrides: Likeness(load("exp.yaml", overrides))


def test_runs_that_differ_in_tuning_share_their_checks(likeness):
    tuned = likeness("training.learning_rate=0.1", "training.seed=3", "name=other")
    assert tuned.apart_from_tuning == likeness().apart_from_tuning


@pytest.mark.parametrize(
    "override", ["training.any_new_argument=1", "model.lora.r=4", "deepspeed=zero3", "env.HF_ENDPOINT=elsewhere"]
)
def test_any_other_setting_has_them_checked_again(likeness, override):
    assert likeness(override).apart_from_tuning != likeness().apart_from_tuning


def test_a_number_names_no_code_and_a_text_may(likeness):
    assert likeness("training.beta=1").of_code == likeness("training.beta=2").of_code
    assert likeness("training.template=a").of_code != likeness("training.template=b").of_code
