import json
from pathlib import Path

import jobctl
from jobctl.ranks.session.pace import Pace


def paced(*stretches):
    pace = Pace(None)
    for steps, step_s in stretches:
        for _ in range(steps):
            pace.add(1, step_s)
    return pace


def test_one_slow_step_is_no_slowdown_but_a_lasting_one_stays_one():
    hiccup = paced((100, 1), (1, 60), (4, 1))
    assert hiccup.step_s == hiccup.usual_step_s == 1
    lasting = paced((100, 1), (1000, 3))
    assert (lasting.step_s, lasting.usual_step_s) == (3, 1)


def test_status_warns_of_a_run_at_under_half_its_speed(project):
    project.script("import time, jobctl\njobctl.join().should_save(1)\ntime.sleep(600)")
    run = project.submit(local=True)
    project.reach_step(run, 1)
    path = Path(run.dir, "attempts/1/progress.json")
    for step_s, warnings in [(1.9, []), (2.5, ["slow: a step takes 2.5 s, against 1 s earlier"])]:
        path.write_text(json.dumps({"step": 1, "at": 0, "step_s": step_s, "usual_step_s": 1}))
        assert jobctl.status()[0].warnings == warnings
