"""Time-outs that follow the run's pace, on a clock that the test turns."""

import dataclasses
from pathlib import Path

import pytest

from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store import spec
from jobctl.core.store.attempts import Attempt
from jobctl.core.store.protocol import Beat
from jobctl.core.store.run import Run
from jobctl.supervisor.rank_reports import RankReports
from jobctl.supervisor.timeouts import Timeouts
from jobctl.supervisor.watchdog import Watchdog

EARLIER = Attempt(1, 1, "train-1", 0, None, [], 1, 0.0, None)


class Ranks:
    def __init__(self, recovery, history=()):
        self.now = 0
        self.step = 0
        self.reports = RankReports([], 1)
        self.watchdog = Watchdog(Timeouts(recovery, list(history)), False, self.now)

    def beat(self, phase="training"):
        self.reports.beats += 1
        self.reports.ranks[0].beat = Beat(phase, self.step)
        assert not self.watchdog.expired(self.reports, self.now)

    def train(self, steps, step_s):
        for _ in range(steps):
            self.beat()
            assert self.ended_after(step_s) is None
            self.step += 1
        self.beat()

    def ended_after(self, silence_s, sign=None):
        """The second of the silence at which the watchdog ends the ranks, if it does."""
        for second in range(1, silence_s + 1):
            self.now += 1
            if sign:
                setattr(self.reports, sign, getattr(self.reports, sign) + 1)
            if self.watchdog.expired(self.reports, self.now):
                return second
        return None


@pytest.fixture
def recovery(project):
    """What a job gets of the experiment's `recovery`."""
    project.sft()
    project.write("own.py", "class Slow: ...")
    project.write("waits.yaml", "setup: [sleep 60]")

    def submitted(*overrides):
        run = project.submit(*overrides, local=True, cluster="waits.yaml", check=False)
        return spec.read(Run.open(Path(run.dir)), 1).recovery

    return submitted


@pytest.mark.parametrize(("steps", "step_s", "timeout_s"), [(3, 1, 900), (20, 1, 180), (20, 60, 600), (20, 300, 3000)])
def test_a_hang_is_ended_after_ten_of_the_longest_silences_or_three_minutes(recovery, steps, step_s, timeout_s):
    ranks = Ranks(recovery())
    ranks.train(steps, step_s)
    assert ranks.ended_after(9999) == timeout_s + 1


def test_steps_that_become_four_times_slower_are_no_hang(recovery):
    ranks = Ranks(recovery())
    for step_s in (100, 400, 1600):
        ranks.train(12, step_s)
    assert ranks.ended_after(6400) is None


def test_a_save_may_take_hours_while_it_writes_but_not_once_it_stops(recovery):
    ranks = Ranks(recovery())
    ranks.beat("saving")
    ranks.ended_after(5)
    ranks.train(20, 1)
    ranks.beat("saving")
    assert ranks.ended_after(7200, "writes") is None
    assert ranks.ended_after(9999) == 301


def test_a_stalled_file_system_gets_the_long_time_out(recovery):
    ranks = Ranks(recovery())
    ranks.train(20, 1)
    assert ranks.ended_after(9999, "disk_waits") == 901


def test_a_restart_knows_the_pace_unless_a_learned_time_out_has_ended_the_run_before(recovery):
    killed = dataclasses.replace(EARLIER, longest_silences_s={"training": 2})
    hung = dataclasses.replace(killed, diagnosis=diagnose("hang"), silent_s=181)
    for earlier, timeout_s in ((killed, 180), (hung, 900)):
        ranks = Ranks(recovery(), [earlier])
        ranks.train(1, 1)
        assert ranks.ended_after(9999) == timeout_s + 1


@pytest.mark.parametrize(
    ("override", "timeout_s"), [("recovery.hang_timeout=20m", 1200), ("trainer.callbacks=own.py:Slow", 900)]
)
def test_nothing_is_learned_over_the_users_setting_or_of_their_own_code(recovery, override, timeout_s):
    ranks = Ranks(recovery(override))
    ranks.train(20, 1)
    assert ranks.ended_after(9999) == timeout_s + 1
