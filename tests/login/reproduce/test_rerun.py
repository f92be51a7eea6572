import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from project import REPOSITORY
from weights import largest_difference

import jobctl
from jobctl import diff, rerun

READER = """
    import os, sys
    from pathlib import Path
    import neighbour

    data = "".join(Path(path).read_text()[:5] for path in os.environ["JOBCTL_DATA_TRAIN"].split(os.pathsep))
    model = Path(os.environ["JOBCTL_MODEL_DIR"])
    model.mkdir()
    (model / "result").write_text(" ".join([neighbour.WORD, Path("words.txt").read_text(), data, *sys.argv[1:]]))
"""
QUICK = "training: {max_steps: 2, save_steps: 2, per_device_train_batch_size: 4}\nevaluation: {slurm_eval: false}\n"


@pytest.fixture
def reader(project):
    """A program whose result tells which code, relative file, data and arguments it got."""
    project.write("neighbour.py", "WORD = 'code'")
    project.write("words.txt", "file")
    project.write("rows.txt", "small")
    project.script(READER, "args: {rate: 1}\ndata: {train: rows.txt}\nbackend: local\n")
    return project


def result(project, run):
    return Path(project.finish(run).model, "result").read_text()


def leave_and_delete(project, monkeypatch):
    monkeypatch.chdir(project.dir.parent)
    shutil.rmtree(project.dir)


def differences(run):
    """By kind, and by whether the rerun holds to what was recorded."""
    return {(item.kind, item.held): f"{item.name}: {item.detail}" for item in run.differences}


def refusal(*args, **options):
    with pytest.raises(jobctl.InputError) as caught:
        rerun(*args, **options)
    return str(caught.value)


def edit(path, change):
    Path(path).write_text(json.dumps(change(json.loads(Path(path).read_text()))))


def recorded(project, *overrides):
    """A run of a built-in task whose job never starts."""
    project.write("stuck.yaml", "setup: [exit 1]")
    run = project.submit(*overrides, local=True, cluster="stuck.yaml")
    project.finish(run, "failed")
    return run


def test_a_changed_checkout_has_no_say_and_neither_has_a_deleted_one(reader):
    first = reader.submit()
    assert result(reader, first) == "code file small --rate 1"
    for name in ("neighbour.py", "words.txt", "rows.txt", "exp.yaml"):
        reader.write(name, "WORD = 'newer'")
    (second,) = rerun(first.id)
    assert result(reader, second) == "code file small --rate 1"
    assert "rows.txt: has changed" in differences(second)["data", True]
    assert "neighbour.py" in differences(second)["code", True]
    assert jobctl.show(second.id).origin["rerun"]["run"] == first.id

    shutil.rmtree(reader.dir)
    assert "current directory has been deleted" in refusal(second.id)
    os.chdir(reader.dir.parent)
    Path(second.dir, "inputs/code/words.txt").write_text("written by the second")
    (third,) = rerun(second.id, ["args.rate=2"])
    assert result(reader, third) == "code file small --rate 2"


def test_ignored_files_stay_within_reach_of_the_recorded_working_directory(reader):
    reader.write("exp.yaml", (reader.dir / "exp.yaml").read_text() + "code: {exclude: [words.txt]}")
    first = reader.submit()
    reader.finish(first)
    reader.write("neighbour.py", "WORD = 'newer'")
    reader.write("added-later.txt", "")
    (second,) = rerun(first.id)
    assert result(reader, second) == "code file small --rate 1"
    assert not Path(second.dir, "inputs/code/added-later.txt").exists()


def test_large_data_that_has_changed_is_refused_unless_forced_or_replaced(reader):
    large = reader.write("rows.txt", "large" * 2_000_001)
    first = reader.submit()
    reader.finish(first)
    os.utime(large)  # the same bytes under another date
    assert not rerun(first.id, dry_run=True)[0].differences
    shutil.copy(large, reader.dir.parent / "copy.txt")
    large.write_text("other" * 2_000_001)

    message = refusal(first.id)
    assert "has other content" in message
    assert "data.train=PATH" in message
    assert "other content" in differences(rerun(first.id, dry_run=True, force=True)[0])["data", False]
    assert [run.id for run in jobctl.status()] == os.listdir(reader.home / "runs") == [first.id]
    (moved,) = rerun(first.id, [f"data.train={reader.dir.parent}/copy.txt"])
    assert ("data", False) not in differences(moved)
    assert result(reader, moved) == "code file large --rate 1"


def test_replacing_one_source_keeps_the_recorded_copy_of_the_other(reader):
    reader.write("more.txt", "extra")
    first = reader.submit("data.train=[rows.txt, more.txt]")
    reader.finish(first)
    reader.write("rows.txt", "newer")
    reader.write("third.txt", "third")
    (second,) = rerun(first.id, ["data.train.1=third.txt"])
    assert result(reader, second) == "code file smallthird --rate 1"
    assert "data.train" in differences(second)["data", False]


def test_a_set_whose_name_has_a_dot_keeps_its_recorded_copy_when_another_is_replaced(project):
    project.script("print('done')", "data: {train: a.txt, eval: {v1.2: b.txt, other: c.txt}}")
    for name in "abcd":
        project.write(f"{name}.txt", name)
    run = project.submit(local=True)
    project.finish(run)
    Path("b.txt").unlink()
    (plan,) = rerun(run.id, ["data.eval.other=d.txt"], local=True, dry_run=True)
    assert list(plan.experiment["data"]["eval"]) == ["v1.2", "other"]


def test_packages_and_jobctl_are_compared_in_the_jobs_own_python(reader, tmp_path, monkeypatch):
    (tmp_path / "site/thing-1.0.dist-info").mkdir(parents=True)
    python = reader.wrap(
        monkeypatch, "job-python", f'PYTHONPATH=$PYTHONPATH:{tmp_path}/site exec {sys.executable} "$@"'
    )
    reader.write("site.yaml", f"python: {python}")
    first = reader.submit(cluster="site.yaml")
    reader.finish(first)
    (tmp_path / "site/thing-1.0.dist-info").rename(tmp_path / "site/thing-2.0.dist-info")
    edit(f"{first.dir}/launches/1/launch.json", lambda launch: launch | {"jobctl_version": "0.0.9"})
    by_kind = differences(rerun(first.id, dry_run=True)[0])
    assert by_kind["packages", False] == "thing: was 1.0, is 2.0"
    assert "was 0.0.9" in by_kind["jobctl", False]
    python.unlink()
    assert "--cluster" in refusal(first.id)


def test_a_resumed_run_is_repeated_with_its_last_settings_and_says_so(project):
    project.countdown("args: {steps: 100, step-seconds: 0}\nbackend: local")
    first = project.submit()
    project.finish(first)
    jobctl.resume(first.id, ["args.steps=120"])
    project.finish(first)
    (last,) = rerun(first.id, dry_run=True)
    (earlier,) = rerun(first.id, dry_run=True, launch=1)
    assert (last.experiment["args"]["steps"], earlier.experiment["args"]["steps"]) == (120, 100)
    assert "until step 100, args.steps was 100" in differences(last)["history", False]
    assert ("history", False) not in differences(earlier)
    assert "no launch 3" in refusal(first.id, launch=3)


def test_a_colleagues_stage_becomes_a_run_of_ones_own(reader, tmp_path, monkeypatch):
    reader.write("theirs.yaml", f"scratch: {tmp_path}/their-scratch")
    first = reader.submit(cluster="theirs.yaml")
    reader.finish(first)
    edit(f"{first.dir}/run.json", lambda run: run | {"user": "ada", "origin": {"group": "g", "after": []}})
    shutil.rmtree(tmp_path / "their-scratch")
    monkeypatch.setenv("JOBCTL_HOME", str(tmp_path / "my-home"))
    (mine,) = rerun(first.dir)
    assert result(reader, mine) == "code file small --rate 1"
    assert Path(jobctl.show(mine.id).model).is_relative_to(tmp_path / "my-home")
    assert list(jobctl.show(mine.id).origin) == ["rerun"]


@pytest.mark.parametrize(
    ("override", "words"),
    [("script=other.py", "keeps the run's code"), ("cluster=x", "--cluster"), ("resources.nodez=2", "nodes")],
)
def test_an_override_that_cannot_take_effect_is_refused_and_leaves_nothing(reader, override, words):
    first = recorded(reader)
    reader.write("words.txt", "newer")
    assert words in refusal(first.id, [override])
    assert os.listdir(reader.home / "runs") == [first.id]


def test_a_lost_or_damaged_snapshot_is_named(reader):
    first = recorded(reader)
    (snapshot,) = (reader.home / "snapshots").glob("code-*")
    snapshot.write_bytes(snapshot.read_bytes()[:100])
    assert f"{snapshot.name} of {first.id} is damaged" in refusal(first.id)
    snapshot.unlink()
    assert f"{snapshot.name}, is gone" in refusal(first.id)


def test_a_hub_model_is_held_to_its_commit_and_the_published_one_is_left_alone(project, hub):
    hub.add("org/model", {"config.json": "{}", "tokenizer_config.json": "{}"})
    project.sft("org/model", "training: {push_to_hub: true, hub_model_id: me/tuned}")
    first = recorded(project)
    hub.move_on("b" * 40)
    (plan,) = rerun(first.id, dry_run=True, check=False)
    assert plan.experiment["model"]["revision"] == "a" * 40
    assert differences(plan)["model", True] == f"org/model: has moved from {'a' * 12} to {'b' * 12}"
    assert plan.experiment["training"]["push_to_hub"] is False


def test_a_local_model_that_has_changed_or_gone_is_refused_with_the_remedy(project, tiny_model):
    shutil.copytree(tiny_model, project.dir / "model")
    project.sft("./model")
    first = recorded(project)
    os.utime(project.dir / "model/model.safetensors", (time.time() + 5,) * 2)
    assert "--force" in refusal(first.id)
    assert "written to" in differences(rerun(first.id, dry_run=True, force=True)[0])["model", False]
    shutil.rmtree(project.dir / "model")
    assert "model.name=PATH" in refusal(first.id, force=True)
    assert rerun(first.id, [f"model.name={tiny_model}"], dry_run=True)[0].experiment["model"]["name"] == str(tiny_model)


def test_a_format_1_run_is_repeated_once_its_lost_inputs_are_named(project, tiny_model):
    shutil.copytree(REPOSITORY / "tests/core/store/format-1", project.home / "runs")
    words = refusal("exp", local=True)
    assert all(f"{key}=PATH" in words for key in ("model.name", "data.train", "data.eval"))
    data = REPOSITORY / "jobs/data"
    given = [f"model.name={tiny_model}", f"data.train={data}/train.jsonl", f"data.eval={data}/valid.jsonl"]
    (plan,) = rerun("exp", given, local=True, dry_run=True)
    assert (plan.deepspeed["zero_optimization"]["stage"], plan.deepspeed["train_batch_size"]) == (3, 8)
    assert ("data", False) not in differences(plan)


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        ["model.tokenizer_path=./model", "model.chat_template=chat.jinja"],
        ["model.name=./model/config.json", "model.tokenizer_path=./model"],
    ],
    ids=["tokenizer", "from-scratch"],
)
def test_what_the_run_holds_stands_in_exactly_for_a_folder_in_the_checkout(project, tiny_model, monkeypatch, settings):
    shutil.copytree(tiny_model, project.dir / "model")
    project.write("chat.jinja", "{{ messages }}")
    project.sft(tiny_model, QUICK)
    first = project.finish(project.submit(*settings, local=True))
    leave_and_delete(project, monkeypatch)
    (second,) = rerun(first.id)
    assert "stands in" in differences(second)["model", True]
    assert largest_difference(first.model, project.finish(second).model) == 0


@pytest.mark.full
@pytest.mark.parametrize("beginning", ["model.name=run:parent@best", "start_from=parent"])
def test_a_run_that_began_from_another_begins_there_again_when_that_is_gone(project, tiny_model, beginning):
    project.sft(tiny_model, QUICK)
    parent = project.finish(project.submit("name=parent", local=True))
    first = project.finish(project.submit(beginning, local=True))
    shutil.rmtree(parent.dir)
    second = project.finish(rerun(first.id)[0])
    assert largest_difference(first.model, second.model) == 0
    assert first.origin.items() < second.origin.items()
    assert diff(first.id, second.id).settings == []


@pytest.mark.full
def test_a_stage_on_an_earlier_ones_adapter_is_repeated_alone_on_another_cluster(
    project, tiny_model, tmp_path, monkeypatch
):
    shutil.copytree(tiny_model, project.dir / "model")
    project.sft("./model", QUICK + "stages: {a: {model: {lora: {r: 2}}}, b: {model: {name: 'run:a@best'}}}")
    first = project.finish(jobctl.submit("exp.yaml", local=True)[-1])
    archive = jobctl.export(first.id, tmp_path).archive
    leave_and_delete(project, monkeypatch)
    monkeypatch.setenv("JOBCTL_HOME", str(tmp_path / "other-home"))
    second = project.finish(rerun(archive, local=True)[0])
    assert largest_difference(first.model, second.model) == 0
    assert second.origin.keys() == {"rerun", "model"}
    assert second.origin["model"] == first.origin["model"]
