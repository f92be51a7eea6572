"""A damaged run is shown as damaged, and hurts no other."""

import contextlib
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import jobctl
from jobctl.cli import main

DAMAGE = {"lost": None, "empty": "", "cut": '{"for', "a list": "[1]", "other fields": '{"a": 1}'}
COMMANDS = ["status", "status --all", "usage", "watch --once", "clean --json"]
OF_ONE = ["show", "why", "logs", "wait", "eval", "compare", "rerun --dry-run", "cancel"]


@pytest.fixture
def two_runs(project):
    project.countdown("args: {steps: 100, step-seconds: 0}")
    return [project.finish(project.submit(f"name={name}", local=True)) for name in ("whole", "hurt")]


@contextlib.contextmanager
def damaged(path, text):
    before = path.read_bytes()
    path.unlink()
    if text is not None:
        path.write_text(text)
    try:
        yield
    finally:
        path.write_bytes(before)


def test_no_damage_to_any_file_gives_a_traceback_or_hides_another_run(two_runs):
    whole, hurt = two_runs
    files = [path for path in sorted(Path(hurt.dir).rglob("*.json")) if "checkpoints" not in path.parts]
    crashes = []
    for path in files:
        for kind, text in DAMAGE.items():
            with damaged(path, text):
                for words in [*COMMANDS, *(f"{each} {hurt.id}" for each in OF_ONE)]:
                    done = CliRunner().invoke(main, words.split())
                    if not isinstance(done.exception, SystemExit | None):
                        crashes.append((path.name, kind, words, done.exception))
                assert {each.id: each.state for each in jobctl.status()}[whole.id] == "completed"
    assert not crashes, "\n".join(map(str, crashes))
    assert len(jobctl.show(hurt.id).checkpoints) == 1


@pytest.mark.parametrize("name", ["run.json", "launches/1/spec.json", "launches/1/outcome.json"])
def test_a_run_with_an_empty_file_is_damaged_and_is_left_alone(project, two_runs, name):
    hurt = two_runs[1]
    Path(hurt.dir, name).write_text("")
    assert [each.state for each in jobctl.status()] == ["damaged", "completed"]
    assert f"{hurt.dir}/{name} is damaged" in jobctl.why(hurt.id).summary
    assert [each.dir for each in jobctl.usage().unread] == [hurt.dir]
    assert "is damaged" in project.cli("resume", hurt.id, code=2).stderr
    assert (hurt.id, "it is damaged") in [(each.run, each.reason) for each in jobctl.clean(yes=True).kept]


def test_the_hours_of_a_job_whose_record_is_lost_still_count_or_are_said_to_be_missing(project):
    project.script("", "resources: {gpus: 2}")
    run = project.finish(project.submit(local=True))
    Path(run.dir, "jobs/train-1.json").unlink()
    assert jobctl.usage().gpu_hours.total == run.gpu_hours.total > 0
    assert "damaged: jobs/train-1.json is lost" in jobctl.show(run.id).warnings[0]
    shutil.rmtree(Path(run.dir, "jobs"))
    assert [each.dir for each in jobctl.usage().unread] == [run.dir]
