import json
import os
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from project import REPOSITORY, until

import jobctl
from jobctl import clean
from jobctl.cli.clean import command
from jobctl.core.store import checkpoints, evaluations, model_folder
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.run import Run, current_user

(STORED,) = (REPOSITORY / "tests/core/store/format-1").iterdir()
LOSSES = {2: 4.0, 4: 1.0, 6: 3.0, 12: 2.0}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def fill(path, size_bytes=40960):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.urandom(size_bytes))
    return path


@pytest.fixture
def trained(isolated, tmp_path):
    """The stored run, with four evaluated checkpoints of which the second is the best."""

    def make(name="first", state="completed", **identity):
        folder = shutil.copytree(STORED, tmp_path / "home/runs" / name)
        edit(folder / "run.json", **{"id": name, "user": current_user()} | identity)
        edit(folder / "launches/1/outcome.json", state=state)
        run = Run.open(folder)
        for step, loss in LOSSES.items():
            for file in ("model.safetensors", "optimizer.pt", f"global_step{step}/shard.pt", "trainer_state.json"):
                fill(checkpoints.partial_path(run, step) / file)
            checkpoints.commit(run, Checkpoint(step, 1, 2, evaluate=True), 0o022)
            evaluations.write_result(run, step, {"loss": loss}, None, 0)
        model_folder.fill(run, checkpoints.read_all(run)[-1])
        fill(folder / "data/rows.arrow")
        return run

    return make


def saved(run):
    return {each.step: each.resumable for each in jobctl.show(run.id).checkpoints}


def disk_bytes(folder):
    files = {path.stat().st_ino: path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file()}
    return sum(files.values())


def test_a_completed_run_keeps_its_record_its_best_and_its_model(trained):
    run = trained()
    for name in ("checkpoints/_partial/checkpoint-13/a", "checkpoints/.checkpoint-1.0123abcd/a", ".model.0123abcd/a"):
        fill(run.dir / name)
    fill(run.dir / "superseded/before-launch-2/checkpoint-9/a")
    old_result = fill(run.dir / "superseded/before-launch-2/evals/9/result.json")
    os.link(checkpoints.path(run, 2) / "model.safetensors", run.home / "linked-elsewhere")
    before = jobctl.show(run.id)
    used_bytes = disk_bytes(run.home)

    planned = clean()
    assert not planned.removed
    assert disk_bytes(run.home) == used_bytes
    done = clean(yes=True)
    assert done.items == planned.items
    assert done.freed_bytes == used_bytes - disk_bytes(run.home)
    assert {each.kind for each in done.items} == {"checkpoint", "optimizer", "data", "superseded", "leftover"}
    after = jobctl.show(run.id)
    assert saved(run) == {4: True, 12: False}
    assert old_result.exists()
    assert (after.state, after.best, after.evaluations) == (before.state, before.best, before.evaluations)
    assert Path(after.model, "model.safetensors").stat().st_size == 40960
    assert clean(yes=True).items == []

    clean(yes=True, best_optimizer=True)
    assert saved(run) == {4: False, 12: False}
    assert Path(after.best.path, "model.safetensors").exists()


def test_an_unfinished_run_keeps_the_last_whole_checkpoint_and_one_never_scored(trained):
    run = trained(state="failed")
    (checkpoints.path(run, 12) / "optimizer.pt").write_bytes(b"cut short")
    (run.evaluation_dir(2) / "result.json").unlink()
    evaluations.write_setback(run, 2, evaluations.Setback("out of memory", "eval-2-1"))
    clean(yes=True, best_optimizer=True)
    assert saved(run) == {2: False, 4: False, 6: True, 12: False}


def test_a_waiting_evaluation_or_a_silent_slurm_keeps_a_run_whole(trained, project, monkeypatch):
    waiting = trained("waiting")
    unanswered = trained("unanswered")
    (waiting.evaluation_dir(2) / "result.json").unlink()
    (unanswered.jobs_dir / "train-1.final.json").unlink()
    project.wrap(monkeypatch, "squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    done = clean(yes=True)
    assert done.items == []
    reasons = {each.run: each.reason for each in done.kept}
    assert "evaluation" in reasons["waiting"]
    assert "SLURM does not answer" in reasons["unanswered"]
    shutil.rmtree(project.home)  # which leaves nothing to cancel


def test_what_another_run_names_or_waits_for_is_kept_and_a_colleagues_is_untouched(trained):
    named = trained("named")
    awaited = trained("awaited")
    theirs = trained("theirs", "cancelled", user="ada", origin={"after": ["awaited"]})
    (named.dir / "shortcut").symlink_to("checkpoints/checkpoint-2")
    spec = theirs.launch_dir(1) / "spec.json"
    text = spec.read_text().replace("/models/tiny", f"{named.dir}/shortcut")
    spec.write_text(text.replace("/project/data/train.jsonl", f"{named.dir}/data/rows.arrow"))
    clean(yes=True)
    assert saved(named) == {2: True, 4: True, 12: False}
    assert (named.dir / "data/rows.arrow").exists()
    assert saved(awaited) == saved(theirs) == dict.fromkeys(LOSSES, True)
    with pytest.raises(jobctl.InputError, match="belongs to ada"):
        clean("theirs", yes=True)


def test_only_old_snapshots_that_no_run_names_go(trained):
    run = trained()
    names = ("code-6e33530126a2d5f33418.zip", f"code-{'1' * 20}.zip", f"code-{'2' * 20}.zip")
    named, orphan, young = (fill(run.snapshot(name)) for name in names)
    for path in (named, orphan):
        os.utime(path, (time.time() - 3 * 86400,) * 2)
    newer = trained("newer")
    edit(newer.dir / "run.json", format=2)
    clean(yes=True)
    shutil.rmtree(newer.dir)
    clean(run.id, yes=True)
    assert orphan.exists()
    clean(yes=True)
    assert (named.exists(), orphan.exists(), young.exists()) == (True, False, True)


def test_a_program_keeps_its_own_data_folder_and_a_run_resumed_meanwhile_is_spared(project):
    project.countdown("args: {steps: 300, step-seconds: 0}\nbackend: local")
    run = project.finish(project.submit())
    own = fill(Path(run.dir, "data/mine"))
    assert [Path(each.path).name for each in clean().items] == ["checkpoint-100", "checkpoint-200"]
    done = clean(confirm=lambda _: jobctl.resume(run.id, ["args.steps=9999", "args.step-seconds=0.1"]))
    assert done.items == []
    assert len(saved(run)) == 3
    assert own.exists()


def test_the_command_shows_first_and_removes_only_after_a_yes(trained):
    run = trained()
    for arguments, answer in (([], ""), ([], "n\n"), (["--json"], "y\n"), (["--dry-run", "--yes"], "y\n")):
        printed = CliRunner().invoke(command, arguments, input=answer, catch_exceptions=False).output
        assert "checkpoint-2" in printed
        assert len(saved(run)) == 4
    printed = CliRunner().invoke(command, [], input="y\n", catch_exceptions=False).output
    assert printed.index("checkpoint-2") < printed.index("Remove them?") < printed.index("Freed")
    assert len(saved(run)) == 2
    assert max(map(len, printed.splitlines())) <= 80


def test_a_stage_is_kept_whole_until_the_last_one_after_it_has_completed(project):
    stages = "stages: {a: {}, b: {after: a, args: {step-seconds: 1}}, c: {after: [a, b]}}"
    project.countdown(f"args: {{steps: 200, step-seconds: 0}}\nbackend: local\n{stages}")
    a, _, c = submitted = jobctl.submit("exp.yaml")
    until(lambda: jobctl.show(a.id).settled)
    done = clean(submitted.group.id, yes=True)
    reasons = {each.run: each.reason for each in done.kept}
    assert done.items == []
    assert "later stage" in reasons[a.id]
    assert reasons[c.id] == "it is pending"
