"""How the hook gets into a program's Pythons, and what `status` says where it does not."""

import pytest

import jobctl


def run_of(project, *words, overrides=()):
    (run,) = jobctl.submit(None, overrides, words=words, local=True)
    return project.finish(run)


def test_the_projects_own_sitecustomize_still_runs_and_nothing_of_jobctl_is_loaded(project):
    project.write("sitecustomize.py", "MARK = 'ours'")
    project.write("main.py", "import sitecustomize, sys\nprint(sitecustomize.MARK, 'jobctl' in sys.modules)")
    assert project.output(run_of(project, "python", "main.py")) == "ours False\n"


@pytest.mark.parametrize(
    ("options", "overrides", "reason"),
    [
        ([], [], "ran no Trainer"),
        (["-I"], [], "no Python has loaded the hook"),
        ([], ["attach=false"], "attach is false"),
    ],
)
def test_status_says_why_a_program_is_not_attached(project, options, overrides, reason):
    project.write("main.py", "print('hello')")
    assert reason in run_of(project, "python", *options, "main.py", overrides=overrides).not_attached


def test_an_old_transformers_is_left_alone(project):
    project.write("transformers/__init__.py", "__version__ = '4.40.1'")
    project.write(
        "transformers/trainer.py", "class Trainer:\n    args = None\n    def train(self, *_): print('trained')"
    )
    project.write("main.py", "from transformers.trainer import Trainer\nTrainer().train()")
    run = run_of(project, "python", "main.py")
    assert "trained" in project.output(run)
    assert "needs transformers 4.46 or later, and the job has 4.40.1" in run.not_attached


def test_a_program_that_dies_before_its_trainer_is_not_said_to_have_none(project):
    project.write("main.py", "import no_such_module")
    (run,) = jobctl.submit(None, words=["python", "main.py"], local=True)
    assert project.finish(run, "failed").not_attached is None
