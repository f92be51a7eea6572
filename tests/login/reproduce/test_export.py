import json
import os
import shutil
import stat
import zipfile
from pathlib import Path

import pytest

import jobctl
from jobctl import diff, export, rerun
from jobctl.login.snapshot import archives
from jobctl.login.snapshot.archives import Member

PROGRAM = """
    import os, sys
    from pathlib import Path

    print("my password is", os.environ.get("DB_PASSWORD"))
    data = Path(os.environ["JOBCTL_DATA_TRAIN"]).read_text()[:5]
    model = Path(os.environ["JOBCTL_MODEL_DIR"])
    model.mkdir(exist_ok=True)
    (model / "result").write_text(f"{data} {Path('words.txt').read_text()} {os.environ['SITE']}")
"""


@pytest.fixture
def finish(project):
    project.write("words.txt", "file")
    project.write("rows.txt", "small")
    project.write("old.yaml", "resources: {account: old-grant, memory: 9G}\nenv: {SITE: old}")
    project.script(PROGRAM, "data: {train: rows.txt}\nresources: {partition: old-gpu, time: 5m}\ncluster: old.yaml")
    return lambda *overrides: project.finish(project.submit(*overrides, local=True))


@pytest.fixture
def move(project, tmp_path, monkeypatch):
    """To a cluster that has nothing but the archive."""

    def go():
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(project.dir)
        shutil.rmtree(project.home)
        monkeypatch.setenv("JOBCTL_HOME", str(tmp_path / "other home"))
        profile = f"resources: {{account: new-grant}}\nenv: {{SITE: new}}\nscratch: {tmp_path}/scratch"
        (tmp_path / "new.yaml").write_text(profile)

    return go


def all_bytes(archive):
    def within(file):
        with zipfile.ZipFile(file) as opened:
            for name in opened.namelist():
                if name.endswith(".zip"):
                    yield from within(opened.open(name))
                else:
                    yield opened.read(name)

    return b"".join(within(archive))


def rewritten(archive, change):
    with zipfile.ZipFile(archive) as opened:
        members = change({name: opened.read(name) for name in opened.namelist()})
    with zipfile.ZipFile(archive, "w") as opened:
        for name, content in members.items():
            opened.writestr(name, content)


def test_an_archive_reruns_with_another_home_and_profile(project, finish, move, tmp_path):
    exported = export(finish().id, tmp_path)
    move()
    (plan,) = rerun(exported.archive, cluster="new.yaml", dry_run=True, check=False)
    assert "#SBATCH --account=new-grant" in plan.script
    assert "--time=00:05:00" in plan.script
    assert not any(word in plan.script for word in ("old-gpu", "old-grant", "9G", ".rerun"))
    assert {"resources.partition", "resources.account", "backend", "env.SITE"} <= {
        each.name for each in plan.differences
    }
    assert os.listdir(tmp_path / "scratch") == []

    again = project.finish(rerun(exported.archive, cluster="new.yaml", local=True)[0])
    assert Path(again.model, "result").read_text() == "small file new"
    assert again.origin["rerun"]["archive"] == exported.archive
    compared = diff(exported.archive, again.id)
    assert (compared.code, compared.data) == ([], [])
    assert "state" not in [each.name for each in compared.results]


def test_large_data_is_left_out_and_said_to_be_unless_asked_for(project, finish, move, tmp_path):
    project.write("rows.txt", "large" * 2_000_001)
    run = finish()
    light = export(run.id, tmp_path / "light.zip")
    whole = export(run.id, tmp_path, with_inputs=True, with_model=True)
    assert [(each.key, each.option) for each in light.left_out] == [
        ("data.train", "--with-inputs"),
        ("trained model", "--with-model"),
    ]
    assert whole.left_out == []
    assert zipfile.Path(whole.archive, "model/result").read_text() == "large file old"
    move()
    with pytest.raises(jobctl.InputError, match=r"data\.train=PATH .* --with-inputs"):
        rerun(light.archive, cluster="new.yaml", local=True)
    again = project.finish(rerun(whole.archive, cluster="new.yaml", local=True)[0])
    assert Path(again.model, "result").read_text() == "large file new"


def test_a_small_local_model_travels_with_the_archive(project, tiny_model, move, tmp_path):
    shutil.copytree(tiny_model, project.dir / "model")
    project.sft("./model")
    project.write("stuck.yaml", "setup: [exit 1]")
    exported = export(project.finish(project.submit(local=True, cluster="stuck.yaml"), "failed").id, tmp_path)
    move()
    (tmp_path / "stuck.yaml").write_text("setup: [exit 1]")
    again = project.finish(rerun(exported.archive, cluster="stuck.yaml", local=True)[0], "failed")
    weights = Path(again.experiment["model"]["name"], "model.safetensors")
    assert weights.is_relative_to(again.dir)
    assert weights.read_bytes() == (tiny_model / "model.safetensors").read_bytes()


def test_no_secret_leaves_in_the_archive_or_the_card(project, finish, tmp_path, monkeypatch):
    project.write("settings.py", "KEY = 'known-only-later-4f9a2c7d1e8b'")
    project.write("rows.txt", "hf_" + "x" * 34)
    run = finish("env.DB_PASSWORD=printed-by-the-job-7")
    assert "printed-by-the-job-7" in project.output(run)
    monkeypatch.setenv("OTHER_TOKEN", "known-only-later-4f9a2c7d1e8b")
    exported = export(run.id, tmp_path)
    everything = all_bytes(exported.archive) + Path(exported.model_card).read_bytes()
    assert "left out of the archive, for holding a secret: settings.py" in exported.notes
    assert not any(each in everything for each in (b"printed-by-the-job", b"known-only-later", b"hf_xxxx"))
    assert ("data.train", "holds a secret") in [(each.key, each.reason) for each in exported.left_out]
    with pytest.raises(jobctl.InputError, match="export DB_PASSWORD"):
        rerun(exported.archive, local=True)


def test_the_card_tells_the_launch_and_the_cost_and_a_name_stays_text(finish, tmp_path):
    run = finish("name=<b>[x](y) | z", "args=['```']", "resources.gpus=2")
    card = Path(export(run.id, tmp_path).model_card).read_text()
    assert "\n# \\<b\\>\\[x\\](y) \\| z\n" in card
    assert f"\n````bash\n{run.command}\n````\n" in card
    assert "2 GPUs on 1 node" in card
    assert f"| GPU-hours | {run.gpu_hours.total:.4f}" in card
    assert run.data[0]["sha256"] in card
    with pytest.raises(jobctl.InputError, match="--force"):
        export(run.id, tmp_path)


def test_a_bad_archive_is_refused_and_nothing_is_written(project, finish, tmp_path):
    good = Path(export(finish().id, tmp_path).archive)
    linked = archives.named_by_content(
        "code", [Member("out", bytes(tmp_path), stat.S_IFLNK | 0o777), Member("out/stray", b"")]
    )
    linked.store(tmp_path)
    old = next((project.home / "snapshots").glob("code-*")).name

    def with_a_link(members):
        members[f"snapshots/{linked.name}"] = (tmp_path / "snapshots" / linked.name).read_bytes()
        return {name: content.replace(old.encode(), linked.name.encode()) for name, content in members.items()}

    changes = [
        (lambda members: members | {f"runs/../../../..{tmp_path}/stray": b""}, "points outside"),
        (lambda members: members | {f"{tmp_path}/stray": b""}, "points outside"),
        (with_a_link, "is damaged"),
        (lambda members: {name: each for name, each in members.items() if "spec.json" not in name}, "not whole"),
        (lambda members: members | {"export.json": json.dumps({"format": 2})}, "newer jobctl"),
        (lambda members: {"notes.txt": b""}, "not an exported run"),
    ]
    for change, words in changes:
        rewritten(shutil.copy(good, tmp_path / "bad.zip"), change)
        with pytest.raises(jobctl.InputError, match=words):
            rerun(tmp_path / "bad.zip", local=True)
    good.write_bytes(good.read_bytes()[:-50])
    with pytest.raises(jobctl.InputError, match="cut short"):
        rerun(good, local=True)
    assert not (tmp_path / "stray").exists()
    assert len(os.listdir(project.home / "runs")) == 1
