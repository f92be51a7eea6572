import logging
from pathlib import Path

import pytest

from jobctl.core.debug_log import passing_over


def test_an_error_that_is_passed_over_is_logged_at_its_place(caplog):
    with caplog.at_level(logging.DEBUG, "jobctl"), passing_over(OSError):
        raise OSError("gone")
    (record,) = caplog.records
    assert (record.filename, record.getMessage()) == ("test_debug_log.py", "passed over OSError: gone")


def test_another_error_is_raised():
    with pytest.raises(ValueError), passing_over(OSError):
        raise ValueError


def test_verbose_and_the_jobs_log_show_the_calls_of_slurm(slurm, project):
    project.script("print('ran')")
    done = project.cli("--verbose", "submit", "exp.yaml")
    assert "calling sbatch" in done.stderr
    assert "calling" not in project.cli("wait").stderr
    log = Path(project.json("show")["dir"], "debug/train-1.log").read_text()
    assert "starting srun" in log
    assert "calling squeue" in log
