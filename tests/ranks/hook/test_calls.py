"""Which earlier call of train() a restarted program's call goes on with."""

import dataclasses

import pytest

from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.train_calls import TrainCall
from jobctl.ranks.failure import Failure
from jobctl.ranks.hook.calls import choose


def stored(number, folder, offset=0):
    return TrainCall(number, "lr 1", folder, offset, launch=1, attempt=1)


def new(folder, settings="lr 1", launch=1):
    return TrainCall(0, settings, folder, 0, launch, attempt=2)


def saved(call, step, last=False):
    return Checkpoint(step, 1, 1, last=last, call=call)


FOLDS = [stored(1, "/out/fold0"), stored(2, "/out/fold1", 10)]


def test_a_script_that_skips_its_finished_fold_goes_on_with_the_right_one():
    choice = choose(new("/out/fold1"), FOLDS, [saved(1, 10, last=True), saved(2, 14)])
    assert (choice.call.number, choice.checkpoint.step, choice.is_replay) == (2, 14, False)


def test_a_new_fold_is_never_taken_for_a_finished_one():
    choice = choose(new("/out/fold1"), FOLDS[:1], [saved(1, 10, last=True)])
    assert (choice.call.number, choice.call.step_offset, choice.checkpoint) == (2, 10, None)


@pytest.mark.parametrize(
    ("before", "now"),
    [("/v0-20261230-060000", "/v1-20261231-071500"), ("/2026-12-30/06-00-00", "/2026-12-31/07-15-00")],
)
def test_a_finished_call_is_known_again_in_a_dated_folder(before, now):
    assert choose(new(now), [stored(1, before)], [saved(1, 10, last=True)]).is_replay


def test_an_interrupted_call_is_known_again_in_any_folder():
    assert choose(new("/brave-otter"), [stored(1, "/calm-heron")], [saved(1, 4)]).checkpoint.step == 4


def test_a_call_that_has_returned_in_this_attempt_is_not_taken_twice():
    returned = dataclasses.replace(stored(1, "/out"), attempt=2, has_returned=True)
    assert choose(new("/out"), [returned], [saved(1, 10, last=True)]).checkpoint is None


def test_other_settings_fail_a_restart_and_are_accepted_on_a_resume():
    with pytest.raises(Failure, match="step 4 was saved by a train"):
        choose(new("/out", "lr 2"), [stored(1, "/out")], [saved(1, 4)])
    choice = choose(new("/out", "lr 2", launch=2), [stored(1, "/out")], [saved(1, 4, last=True)])
    assert (choice.checkpoint.step, choice.is_replay) == (4, False)


@pytest.mark.parametrize("settings", ["lr 1", "lr 2"])
def test_a_resumed_script_that_skips_its_finished_call_still_trains_the_next(settings):
    choice = choose(new("/out/fold1", settings, launch=2), FOLDS[:1], [saved(1, 10, last=True)])
    assert (choice.call.number, choice.checkpoint) == (2, None)


def test_a_seed_in_a_folders_name_is_not_taken_for_a_date():
    assert choose(new("/out/seed5678"), [stored(1, "/out/seed1234")], [saved(1, 10, last=True)]).checkpoint is None
