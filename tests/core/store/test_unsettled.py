import shutil
import sys

from project import REPOSITORY

import jobctl


def test_status_opens_only_the_newest_and_the_unsettled_and_needs_no_index(project):
    project.script("import os, time; time.sleep(0 if os.environ['JOBCTL_LAUNCH'] == '1' else 60)")
    old = project.finish(project.submit(local=True))
    stored = REPOSITORY / "tests/core/store/format-1/my3687rjuwl"
    for number in range(40):
        copy = shutil.copytree(stored, project.home / "runs" / f"z{number:010}")
        (copy / "run.json").write_text(
            (project.home / "runs" / old.id / "run.json").read_text().replace(old.id, copy.name)
        )
    assert old.id not in [run.id for run in jobctl.status()]
    jobctl.resume(old.id)
    opened = []
    sys.addaudithook(lambda event, args: event == "open" and len(opened) < 9999 and opened.append(str(args[0])))
    assert jobctl.status()[-1].id == old.id
    assert len({path for path in opened if path.endswith("run.json")}) == 21
    shutil.rmtree(project.home / "cache")
    assert jobctl.status()[-1].id == old.id
