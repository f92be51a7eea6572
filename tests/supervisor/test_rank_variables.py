"""The variables that the supervisor gives a rank."""

import json
from pathlib import Path

from jobctl.core.store.rank_variables import RankVariables

PRINT_VARIABLES = """
    import json, os

    with open(os.environ["JOBCTL_RUN_DIR"] + "/seen.json", "w") as file:
        json.dump({name: value for name, value in os.environ.items() if name.startswith("JOBCTL_")}, file)
"""


def test_the_variables_are_read_as_they_were_written():
    variables = RankVariables(Path("/runs/a"), "a", launch=2, eval_step=0, node_dir=Path("/tmp/a"))
    env = variables.as_environment()
    assert env == {
        "JOBCTL_RUN_DIR": "/runs/a",
        "JOBCTL_RUN_ID": "a",
        "JOBCTL_LAUNCH": "2",
        "JOBCTL_EVAL_STEP": "0",
        "JOBCTL_NODE_DIR": "/tmp/a",
    }
    assert RankVariables.read(env) == variables
    assert variables.is_evaluation


def test_a_run_inherits_nothing_from_the_rank_that_submits_it(project, monkeypatch):
    of_other_run = ["JOBCTL_DATA_TRAIN", "JOBCTL_DATA_EVAL", "JOBCTL_DEEPSPEED_CONFIG", "JOBCTL_RESUME_FROM"]
    for name in of_other_run:
        monkeypatch.setenv(name, "/of/another/run")
    project.script(PRINT_VARIABLES)
    run = project.finish(project.submit(local=True))

    seen = json.loads(Path(run.dir, "seen.json").read_text())
    assert seen["JOBCTL_RUN_ID"] == run.id
    assert [name for name in of_other_run if name in seen] == []
