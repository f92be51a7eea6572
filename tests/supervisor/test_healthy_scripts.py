"""Defaults never harm a healthy script."""

import json
import sys
from pathlib import Path

from project import until

import jobctl

SAVES_ON_TERM = """
    import os, pathlib, signal, sys, time

    def save(*_):
        time.sleep(float(sys.argv[1]))
        pathlib.Path(os.environ["JOBCTL_CHECKPOINT_DIR"], "saved").touch()
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    print("ready")
    time.sleep(999)
"""


def with_short_default_timeouts(project):
    """The defaults are a quarter of an hour and more."""
    (run,), start = project.held()
    path = Path(run.dir, "launches/1/spec.json")
    stored = json.loads(path.read_text())
    stored["recovery"]["timeouts_s"] = dict.fromkeys(stored["recovery"]["timeouts_s"], 1.5)
    path.write_text(json.dumps(stored))
    start()
    return run


def stop_when_ready(project, *overrides):
    run = project.submit(*overrides, local=True)
    until(lambda: "ready" in project.output(run))
    assert jobctl.save(run.id, stop=True).state == "stopped"
    return Path(run.dir, "checkpoints/saved").exists()


def test_a_script_that_only_writes_to_a_file_is_making_progress(project, tmp_path):
    code = f"import time\nfor _ in range(25):\n    open('{tmp_path}/log', 'a').write('.')\n    time.sleep(0.2)"
    project.script(code, "recovery: {hang_timeout: 3s, startup_timeout: 3s, max_restarts: 0}")
    project.finish(project.submit(local=True))


def test_a_silent_script_with_no_checkpoint_gets_a_warning_and_goes_on(project):
    project.script("import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.1)")
    run = with_short_default_timeouts(project)
    assert "has written nothing" in until(lambda: jobctl.show(run.id).warnings)[0]
    (project.dir / "go").touch()
    details = project.finish(run)
    assert (len(details.attempts), details.warnings) == (1, [])


def test_a_silent_script_with_a_checkpoint_is_restarted(project):
    code = """
        import os, pathlib, time
        saved = pathlib.Path(os.environ["JOBCTL_CHECKPOINT_DIR"], "last.pt")
        if not saved.exists():
            saved.touch()
            time.sleep(999)
    """
    project.script(code)
    assert [attempt.cause for attempt in project.finish(with_short_default_timeouts(project)).attempts] == [
        "hang",
        None,
    ]


def test_a_scripts_own_save_on_term_has_the_save_timeout(project):
    project.script(SAVES_ON_TERM)
    assert stop_when_ready(project, "args=[3]", "recovery.hang_timeout=2s")
    assert not stop_when_ready(project, "args=[20]", "recovery.save_timeout=1s")


def test_a_program_under_a_shell_without_exec_gets_to_save(project):
    project.write("train.py", SAVES_ON_TERM)
    project.write("run.sh", f"{sys.executable} train.py 1\necho never")
    project.write("exp.yaml", "script: run.sh")
    assert stop_when_ready(project)
