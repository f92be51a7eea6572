"""format-1 is a real run from the test cluster, less its weights. It must open in every later release."""

import json
import shutil
from pathlib import Path

import pytest

import jobctl
from jobctl.core.store import files

STORED = Path(__file__).parent / "format-1"


@pytest.fixture
def stored(project):
    shutil.copytree(STORED, project.home / "runs")
    return next((project.home / "runs").iterdir())


def test_a_format_1_run_opens_whole_without_slurm(project, stored):
    run = jobctl.show("3")
    assert (run.state, run.settled, run.stale, run.step) == ("completed", True, False, 12)
    assert run.command == "jobctl submit exp.yaml deepspeed=zero3 backend=sbatch"
    assert (run.experiment["deepspeed"], run.packages["trl"]) == ("zero3", "1.20.0")
    assert run.attempts[0].nodes == ["gpu03", "gpu04"]
    assert [(each.step, each.job_id) for each in run.evaluations] == [(6, "7"), (12, "8")]
    assert (run.best.step, run.model) == (12, str(stored / "model"))
    assert run.gpu_hours.total == pytest.approx((2 * 17 + 8 + 6) / 3600)
    assert run.gpu_hours_breakdown.training > 0
    assert "saved step 12" in project.output(run)


def test_the_record_outlives_a_purge_of_the_checkpoints(stored):
    before = jobctl.show()
    for name in ("checkpoints", "model"):
        shutil.rmtree(stored / name)
    after = jobctl.show()
    assert (after.state, after.evaluations, after.gpu_hours) == ("completed", before.evaluations, before.gpu_hours)
    assert after.model is None


def test_later_fields_are_passed_over_and_a_later_format_is_refused(stored):
    for path in (stored / "run.json", stored / "launches/1/spec.json", stored / "attempts/1/attempt.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"from_the_future": 1}))
    assert jobctl.show().state == "completed"
    (stored / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(jobctl.InputError, match="newer jobctl"):
        jobctl.show(stored.name)


def test_a_torn_last_event_is_skipped(tmp_path):
    (tmp_path / "events").write_text('{"step": 1}\n{"ste')
    assert files.read_events(tmp_path / "events") == [{"step": 1}]
