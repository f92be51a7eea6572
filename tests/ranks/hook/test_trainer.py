"""The import hook around a real Trainer, against the same script without jobctl."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import stacks
from weights import largest_difference

import jobctl

# The script of `stacks`, with a fault of its own. Each attempt saves at every step, and is killed as listed.
WRAPPER = """
    import os, shutil, signal, sys
    import train

    attempt = int(os.environ.get("JOBCTL_ATTEMPT", 0))
    kills = os.environ.get("KILL_AT", "").split()
    kill_at = kills[attempt - 1] if 0 < attempt <= len(kills) else None
    output = sys.argv[sys.argv.index("--output_dir") + 1]
    shutil.rmtree(output, ignore_errors=True)

    def on_step_begin(self, args, state, control, **kwargs):
        if str(state.global_step) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    save_model = train.Trainer.save_model

    def save_or_die(self, output_dir=None, **kwargs):
        if output_dir is None and kill_at == "end":
            os.kill(os.getpid(), signal.SIGKILL)
        save_model(self, output_dir, **kwargs)

    train.StepLog.on_step_begin = on_step_begin
    train.Trainer.save_model = save_or_die
    train.main()
"""
EARLY_STOP = "--early_stopping 3 --load_best_model_at_end true --metric_for_best_model loss --greater_is_better true"
SCHEDULES = {
    "early-stop": f"--eval_strategy steps --eval_steps 2 --save_steps 2 --save_total_limit 2 {EARLY_STOP}",
    "weights-only": "--save_steps 4 --save_only_model true --save_total_limit 2 --eval_strategy epoch",
    "best": "--save_strategy best --metric_for_best_model loss --greater_is_better true --eval_strategy epoch",
    "never": "--save_strategy no --eval_strategy steps --eval_steps 1",
}


@pytest.fixture
def words(project, tiny_model, monkeypatch):
    shutil.copy(stacks.PROGRAMS / "train.py", project.dir)
    for name, value in (stacks.OFFLINE | {"OMP_NUM_THREADS": "1"}).items():
        monkeypatch.setenv(name, value)

    def of(output, more="", steps=10):
        """An epoch is 4 steps."""
        settings = {"model": tiny_model, "data": stacks.DATA, **stacks.training_arguments(output, steps, 2)}
        settings |= {"per_device_train_batch_size": 23, "steps_log": f"{output}.steps"}
        return [*stacks.as_options(settings), *more.split()]

    return of


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def steps_done(output):
    return Path(f"{output}.steps").read_text().split()


@pytest.mark.parametrize(
    ("schedule", "stack"),
    [
        ("early-stop", None),
        *(pytest.param(name, None, marks=pytest.mark.full) for name in list(SCHEDULES)[1:]),
        pytest.param("early-stop", "python-3.9", marks=pytest.mark.full),
    ],
)
def test_output_dir_ends_as_without_jobctl_wherever_the_script_was_killed(project, words, tmp_path, schedule, stack):
    python = stacks.python_of(stack) if stack else sys.executable
    project.write("main.py", WRAPPER)
    project.write("profile.yaml", f"python: {python}")
    theirs = tmp_path / "theirs"
    ours = tmp_path / "ours"
    subprocess.run([python, "main.py", *words(theirs, SCHEDULES[schedule])], check=True, capture_output=True)
    settings = ["recovery.save_every=0.001s", "env.KILL_AT=4 7 end"]
    command = ["python", "main.py", *words(ours, SCHEDULES[schedule])]
    (run,) = jobctl.submit(None, settings, words=command, local=True, cluster="./profile.yaml")
    details = project.finish(run)
    assert [attempt.resumed_from_step for attempt in details.attempts][:3] == [None, 4, 7]
    assert steps_done(ours) == steps_done(theirs)
    assert files_in(ours) == files_in(theirs)
    assert largest_difference(ours, theirs) == 0
    assert (ours / "after-train.txt").read_text() == (theirs / "after-train.txt").read_text()
    assert largest_difference(details.model, theirs) == 0
    assert details.loss is not None and details.step == len(steps_done(theirs))


def test_checkpoints_are_scored_in_jobs_and_a_resume_trains_further(project, words, tmp_path):
    project.write("score.py", "import os, sys\nprint('{\"files\": %d}' % len(os.listdir(sys.argv[1])))")
    experiment = {
        "command": ["python", "train.py", *words(tmp_path / "out", "--save_steps 2", steps=4)],
        "evaluation": {"commands": {"count": "python score.py {checkpoint}"}},
    }
    project.write("exp.yaml", json.dumps(experiment))
    run = project.submit(local=True)
    assert [(each.step, each.state) for each in project.finish(run).evaluations] == [(2, "completed"), (4, "completed")]
    jobctl.resume(run.id, ["args.max_steps=6"])
    details = project.finish(run)
    assert steps_done(tmp_path / "out") == ["1", "2", "3", "4", "5", "6"]
    assert largest_difference(details.model, tmp_path / "out") == 0


def test_a_trainer_that_sees_too_few_ranks_fails_at_once(project, words, tmp_path):
    alone = ["env", "-u", "RANK", "-u", "LOCAL_RANK", "-u", "WORLD_SIZE", "-u", "LOCAL_WORLD_SIZE"]
    (run,) = jobctl.submit(
        None, ["resources.gpus=2"], words=[*alone, "python", "train.py", *words(tmp_path / "out")], local=True
    )
    details = project.finish(run, "failed")
    assert "the trainer sees 1 of 2 ranks" in details.reason
    assert not (tmp_path / "out.steps").exists()


@pytest.mark.full
def test_two_programs_in_a_row_each_go_on_with_their_own_training(project, words, tmp_path):
    project.write("main.py", WRAPPER)
    first = " ".join(words(tmp_path / "first", steps=3))
    second = " ".join(words(tmp_path / "second", steps=6))
    project.write("job.sh", f"#!/bin/bash\nset -e\npython main.py {first}\npython main.py {second}\n")
    (run,) = jobctl.submit("job.sh", ["recovery.save_every=0.001s", "env.KILL_AT=4"], local=True)
    details = project.finish(run)
    assert (details.step, len(details.attempts)) == (9, 2)
    assert steps_done(tmp_path / "first") == ["1", "2", "3"]
    assert steps_done(tmp_path / "second") == ["1", "2", "3", "4", "5", "6"]
    assert os.path.exists(tmp_path / "first/model.safetensors")


@pytest.mark.full
def test_a_script_that_saves_into_the_runs_folder_keeps_its_checkpoints_and_no_others(project, words, tmp_path):
    arguments = [*words(tmp_path / "out", "--save_steps 3", steps=7), "--output_dir", "${run.checkpoints}"]
    (run,) = jobctl.submit(None, ["recovery.save_every=0.001s"], words=["python", "train.py", *arguments], local=True)
    assert [checkpoint.step for checkpoint in project.finish(run).checkpoints] == [3, 6, 7]


@pytest.mark.full
def test_attach_works_on_an_old_transformers(project, words, tmp_path):
    script = (project.dir / "train.py").read_text()
    project.write(
        "train.py", script.replace("    trainer.train()", "    import jobctl\n    jobctl.attach(trainer).train()")
    )
    command = [str(stacks.python_of("transformers-4.46")), "train.py", *words(tmp_path / "out", steps=3)]
    (run,) = jobctl.submit(None, ["attach=false"], words=command, local=True)
    assert largest_difference(project.finish(run).model, tmp_path / "out") == 0
