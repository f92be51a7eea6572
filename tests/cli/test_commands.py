import csv
import io
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jobctl

NAME = "=[red]a,b\n\x1b[2J"


@pytest.fixture
def finished(project):
    project.script("for n in range(5):\n    print(n)", "resources: {gpus: 2}")
    return project.finish(project.submit(f"name={NAME}", local=True))


def test_a_run_is_named_by_id_prefix_name_or_directory(project, finished):
    for reference in (finished.id, finished.id[:6], NAME, finished.dir, None):
        assert jobctl.show(reference).id == finished.id
    newer = project.submit(f"name={NAME}", local=True)
    assert jobctl.show(NAME).id == newer.id
    assert "2 run ids start with" in project.cli("show", finished.id[:2], code=2).stderr
    assert "there is no run 'nope'" in project.cli("logs", "nope", code=2).stderr
    project.cli("cancel", code=2)


def test_names_are_text_in_tables_and_spreadsheets(project, finished):
    for command in ("status", "show", "usage"):
        assert r"=[red]a,b\n\x1b[2J" in project.cli(command).stdout
    (row,) = csv.DictReader(io.StringIO(project.cli("usage", "--csv").stdout))
    assert (row["name"][:11], float(row["gpu_hours"])) == ("'=[red]a,b\n", finished.gpu_hours.total)


def test_usage_groups_and_counts_from_the_start_of_the_period(project, finished):
    clock = Path(finished.dir, "jobs/train-1.stay-0.json")
    now = time.time()
    clock.write_text(json.dumps(json.loads(clock.read_text()) | {"started_at": now - 3 * 3600, "seen_at": now - 3600}))
    assert jobctl.usage(by="user").rows[0].gpu_hours.total == pytest.approx(4)
    assert jobctl.usage(since="2h").gpu_hours.total == pytest.approx(2, abs=0.01)
    assert jobctl.usage(since="30m").rows == []
    assert "not a date" in project.cli("usage", "--since", "Tuesday", code=2).stderr


def test_logs_tail_across_attempts(project, finished):
    project.finish(jobctl.resume(finished.id)[0])
    assert project.cli("logs", "-n", 7, "--rank", 1).stdout.split() == list("3401234")
    assert project.json("logs", "-n", 1) == {"lines": ["4"]}
    assert "its ranks are 0 to 1" in project.cli("logs", "--rank", 2, code=2).stderr


def test_status_lists_the_newest_20_and_any_older_one_that_is_active(project):
    project.script("import sys, time\ntime.sleep(int(sys.argv[1]))")
    active = project.submit("args=[600]", local=True)
    done = project.finish(project.submit("args=[0]", local=True))
    for number in range(24):
        copy = Path(shutil.copytree(done.dir, f"{done.dir}{number:02}"))
        (copy / "run.json").write_text((copy / "run.json").read_text().replace(done.id, copy.name))
    listed = jobctl.status()
    assert (len(listed), listed[-1].id, len(jobctl.status(all=True))) == (21, active.id, 26)


def test_without_slurm_submit_says_so_and_never_trains_here(project, monkeypatch):
    project.script("")
    monkeypatch.setenv("PATH", str(project.dir))
    for backend in ("sbatch", "submitit"):
        assert "--local" in project.cli("submit", "exp.yaml", f"backend={backend}", code=1).stderr
    assert jobctl.status() == []
    assert "inside an sbatch script" in project.cli("run", "exp.yaml", code=2).stderr


def imported_by(args):
    argv = [sys.executable, "-X", "importtime", "-m", "jobctl", *args]
    process = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported
    return imported


@pytest.mark.parametrize(
    ("args", "unwanted"),
    [
        (["status", "--json"], {"yaml", "jinja2", "rich", "submitit", "torch"}),
        (["plan", "exp.yaml"], {"rich", "submitit", "torch", "transformers", "trl"}),
    ],
)
def test_commands_import_only_what_they_need(project, finished, args, unwanted):
    project.sft()
    assert not imported_by(args) & unwanted


@pytest.mark.parametrize("command", ["status", "logs", "usage", "show", "why", "cancel RUN", "--help"])
def test_commands_that_read_no_experiment_do_not_import_its_schema(project, finished, command):
    args = command.replace("RUN", finished.id).split()
    slow = {f"jobctl.login.config.{name}" for name in ("schema", "profile_schema", "load")}
    assert not imported_by(args) & slow


def test_every_public_name_loads():
    assert [getattr(jobctl, name).__name__ for name in jobctl.__all__] == jobctl.__all__


def test_help_groups_the_commands_and_cuts_no_description(project):
    shown = project.cli("--help").stdout
    listing = shown.partition("Setting up:")[2]
    assert "While it runs:\n  status" in listing
    assert "..." not in listing
