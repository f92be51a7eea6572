"""A job sees the project as it was submitted, and what it writes ends up where plain sbatch would put it."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from project import until

import jobctl
from jobctl.core.store import spec
from jobctl.core.store.run import Run

WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n"


def spec_of(run, launch=1):
    return spec.read(Run.open(Path(run.dir)), launch)


def refusal(function, *args, **options):
    with pytest.raises(jobctl.InputError) as caught:
        function(*args, **options)
    return str(caught.value)


def test_every_way_to_a_file_leads_to_the_snapshot_in_every_attempt(project):
    project.write("conf.yaml", "submitted")
    project.write("helper.py", "TEXT = 'submitted'")
    project.write("../beside.txt", "beside")
    train = """
        import glob, os, pathlib, sys, helper
        ways = ["conf.yaml", pathlib.Path(__file__).with_name("conf.yaml"), sys.argv[1].partition("=")[2]]
        ways += [os.environ["CONF"], os.environ["PWD"] + "/conf.yaml", "../beside.txt"]
        print(helper.TEXT, *(open(way).read() for way in ways), sorted(glob.glob("*.yaml")))
        if os.environ["JOBCTL_ATTEMPT"] == "1":
            os.kill(os.getppid(), 9)
    """
    project.write("train.py", train)
    project.write("run.sh", f'{sys.executable} train.py "$@"\ntrue')
    project.write(
        "exp.yaml", f"script: run.sh\nargs: [--conf={project.dir}/conf.yaml]\nenv: {{CONF: {project.dir}/conf.yaml}}"
    )
    (run,), start = project.held()
    for name in ("conf.yaml", "helper.py", "train.py", "run.sh", "added.yaml"):
        project.write(name, "edited")
    start()
    project.finish(run)
    assert project.output(run) == 2 * f"{'submitted ' * 6}beside ['conf.yaml', 'exp.yaml']\n"
    assert (project.dir / "conf.yaml").read_text() == "edited"


def test_what_a_job_writes_shows_in_the_project_at_once_and_stays_there(project):
    code = """
        import pathlib
        outputs = pathlib.Path(__file__).parent / "outputs"
        outputs.mkdir()
        (outputs / "log.txt").write_text("first")
        pathlib.Path("passing.txt").write_text("")
    """
    ending = "os.remove('passing.txt')\nopen('sub/state.json', 'w').write('new')\nopen('ignored/more', 'w')\n"
    project.script(code)
    project.write("main.py", (project.dir / "main.py").read_text() + WAIT_FOR_GO + ending)
    project.write("sub/state.json", "old")
    project.write("ignored/large", "")
    before = set(os.listdir(project.dir.parent))
    run = project.submit("code.exclude=ignored", local=True)
    until(lambda: (project.dir / "outputs/log.txt").exists() and (project.dir / "passing.txt").exists())
    (project.dir / "go").touch()
    project.finish(run)
    found = {str(path.relative_to(project.dir)): path for path in project.dir.rglob("*") if not path.is_dir()}
    assert set(found) == {
        "exp.yaml",
        "main.py",
        "go",
        "outputs/log.txt",
        "sub/state.json",
        "ignored/large",
        "ignored/more",
    }
    assert not any(path.is_symlink() for path in project.dir.rglob("*"))
    assert found["sub/state.json"].read_text() == "new"
    assert set(os.listdir(project.dir.parent)) - before <= {"home", "config"}


def test_runs_that_append_to_one_file_keep_every_line(project):
    project.script("import sys\nfor name in ('old.csv', 'new.csv'):\n    print(sys.argv[2], file=open(name, 'a'))")
    project.write("old.csv", "heading\n")
    held = [project.held(f"args.n={number}") for number in (1, 2)]
    for (run,), start in held:
        start()
        project.finish(run)
    assert (project.dir / "old.csv").read_text() == "heading\n1\n2\n"
    assert (project.dir / "new.csv").read_text() == "1\n2\n"


def test_an_edit_that_a_job_writes_over_is_kept_beside_it(project):
    project.script("open('notes.txt', 'w').write('by the job')")
    project.write("notes.txt", "submitted")
    (run,), start = project.held()
    project.write("notes.txt", "edited")
    start()
    project.finish(run)
    assert (project.dir / "notes.txt").read_text() == "by the job"
    assert (project.dir / f"notes.txt.before-{run.id}").read_text() == "edited"


def test_a_later_stage_and_a_resume_read_what_was_written_over(project):
    project.write("count.txt", "0")
    project.script("n = int(open('count.txt').read()) + 1\nopen('count.txt', 'w').write(str(n))\nprint(n)")
    first, second = jobctl.submit("exp.yaml", ["stages={a: {}, b: {after: a}}"], local=True)
    jobctl.wait_all("exp")
    project.finish(jobctl.resume(second.id)[0])
    assert (project.output(first), project.output(second)) == ("1\n", "2\n3\n")


def test_what_a_lost_job_wrote_is_delivered_by_cancel(project):
    project.script("open('result.txt', 'w').write('kept')\n" + WAIT_FOR_GO)
    run = project.submit(local=True)
    until((project.dir / "result.txt").exists)
    os.kill(project.process_of(run, "job"), signal.SIGKILL)
    until(lambda: jobctl.show(run.id).state == "pending")
    jobctl.cancel(run.id)
    assert not (project.dir / "result.txt").is_symlink()
    assert (project.dir / "result.txt").read_text() == "kept"


def test_with_the_project_gone_what_is_written_is_kept_under_the_run(project):
    project.script("open('result.txt', 'w').write('kept')")
    (run,), start = project.held()
    os.chdir(project.home)
    shutil.rmtree(project.dir)
    start()
    project.finish(run)
    assert Path(run.dir, "undelivered/launch-1/result.txt").read_text() == "kept"


def test_a_file_that_the_code_names_by_its_absolute_path_must_not_change(project):
    project.write("conf.yaml", "submitted")
    project.script(f"print(open('{project.dir}/conf.yaml').read())")
    (run,), start = project.held()
    assert "a relative path would open the snapshot's copy" in run.notes[0]
    project.write("conf.yaml", "edited")
    start()
    assert project.finish(run, "failed").cause == "input_changed"


def test_large_data_that_has_changed_fails_the_run_until_the_advice_is_followed(project):
    project.script("import os\nprint(open(os.environ['JOBCTL_DATA_TRAIN']).read(1))", "data: {train: big.bin}")
    project.write("big.bin", "x" * 10_000_000)
    (run,), start = project.held()
    project.write("big.bin", "y" * 10_000_000)
    start()
    failed = project.finish(run, "failed")
    assert (failed.cause, failed.attempts) == ("input_changed", [])
    assert "add --force" in refusal(jobctl.resume, run.id)
    project.cli(*jobctl.why(run.id).advice.split("`")[1].split()[1:], "--wait")
    assert project.output(run) == "y\n"

    os.utime(project.dir / "big.bin")  # against a purge; its hash is known by now
    project.finish(jobctl.resume(run.id)[0])


def test_a_local_model_that_has_changed_fails_the_run_before_it_trains(project, tiny_model):
    shutil.copytree(tiny_model, project.dir / "model")
    project.sft("./model")
    (run,), start = project.held()
    (project.dir / "model/model.safetensors").write_bytes(b"another")
    start()
    failed = project.finish(run, "failed")
    assert (failed.reason, failed.attempts) == (
        f"{project.dir}/model/model.safetensors has changed since it was submitted",
        [],
    )


def test_every_input_on_the_hub_is_pinned_at_submission_and_kept_by_resume(project, hub):
    for name in ("org/model", "org/tokenizer", "org/rows", "org/base"):
        hub.add(name, {"config.json": "{}", "tokenizer_config.json": "{}"})
    hub.add("org/adapter", {"adapter_config.json": json.dumps({"base_model_name_or_path": "org/base"})})
    project.write("exp.yaml", "model: {name: org/model, tokenizer_path: org/tokenizer}\ndata: {train: org/rows}")
    project.write("never.yaml", "setup: ['false']")
    options = {"local": True, "check": False, "cluster": "never.yaml"}
    run, adapted = project.submit(**options), project.submit("model.name=org/adapter", **options)
    hub.move_on("b" * 40)
    assert project.finish(run, "failed").model_revision == "a" * 40
    jobctl.resume(run.id, check=False)
    pinned = dict.fromkeys(["model:org/model@", "model:org/tokenizer@", "dataset:org/rows@"], "a" * 40)
    assert spec_of(run).commits == spec_of(run, 2).commits == pinned
    assert spec_of(adapted).commits["model:org/base@"] == "a" * 40


def test_resume_names_the_files_that_were_edited_and_not_those_that_the_run_wrote(project):
    project.script("open('metrics.json', 'w').write('{}')")
    project.write("conf.yaml", "")
    run = project.finish(project.submit(local=True))
    assert project.finish(unedited := jobctl.resume(run.id)[0]) and unedited.notes == ["starting from the beginning"]
    project.write("conf.yaml", "edited")
    assert "differs from the run's snapshot in conf.yaml; the snapshot is used" in jobctl.resume(run.id)[0].notes[1]


def test_a_sweep_is_not_carried_on_with_other_code_unless_the_user_chooses(project):
    project.script("import sys\nopen(f'result-{sys.argv[2]}.json', 'w').write('{}')", "sweep: {grid: {args.n: [1]}}")
    group = jobctl.submit("exp.yaml", local=True).group
    jobctl.wait_all(group.id)
    project.write("exp.yaml", "script: main.py\nsweep: {grid: {args.n: [1, 2]}}")
    assert len(jobctl.submit("exp.yaml", local=True)) == 1
    jobctl.wait_all(group.id)

    project.write("main.py", "print('mended')")
    said = refusal(jobctl.submit, "exp.yaml", local=True)
    assert f"the code has changed (main.py) since sweep {group.id}" in said and "--anew" in said
    assert len(jobctl.submit("exp.yaml", local=True, force=True)) == 0
    assert len(jobctl.submit("exp.yaml", local=True, anew=True)) == 2


@pytest.mark.parametrize("model", ["org/model", "./model"])
def test_a_sweep_is_not_carried_on_with_another_model(project, hub, tiny_model, model):
    hub.add("org/model", {path.name: path.read_bytes() for path in tiny_model.iterdir()})
    shutil.copytree(tiny_model, project.dir / "model")
    project.sft(model, "sweep: {seeds: 2}")
    project.held()
    hub.move_on("b" * 40)
    (project.dir / "model/model.safetensors").write_bytes(b"another")
    assert "has changed" in refusal(project.held)


def test_a_stage_reads_the_data_that_an_earlier_one_wrote_over_an_older_file(project):
    project.write("rows.txt", "from last time")
    project.write("prepare.py", "open('rows.txt', 'w').write('prepared')")
    project.write("train.py", "import os\nprint(open(os.environ['JOBCTL_DATA_TRAIN']).read())")
    project.write(
        "exp.yaml", "stages: {a: {script: prepare.py}, b: {after: a, script: train.py, data: {train: rows.txt}}}"
    )
    runs = jobctl.submit("exp.yaml", local=True)
    jobctl.wait_all("exp")
    assert project.output(runs[1]) == "prepared\n"
