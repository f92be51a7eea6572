import io
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from project import REPOSITORY
from rich.cells import cell_len
from rich.console import Console

import jobctl
from jobctl.api import following
from jobctl.cli import live_view, watching

HALTS_HALFWAY = """
    import os, time, jobctl
    job = jobctl.join()
    for step in range(1, 21):
        print(f"\\x1b[2J[red]working on {step}")
        job.should_save(step, loss=10 / step, max_steps=20)
        while step == 10 and not os.path.exists("go"):
            job.heartbeat()
            time.sleep(0.05)
"""


@pytest.fixture
def halfway(project):
    project.script(HALTS_HALFWAY, "name: halts\nresources: {gpus: 1, time: 10m}\nbudget: {gpu_hours: 2}")
    run = project.submit(local=True)
    project.reach_step(run, 10)
    return run


@pytest.fixture
def stored(project):
    shutil.copytree(REPOSITORY / "tests/core/store/format-1", project.home / "runs", dirs_exist_ok=True)
    return project.home / "runs/my3687rjuwl"


def test_once_shows_progress_budget_curve_and_log_as_plain_text(project, halfway):
    shown = project.cli("watch", "--once").stdout
    for part in ("halts  running", "step 10/20  loss 1", "of 2 GPU-hours", "10 ┤", "[red]working on 10"):
        assert part in shown
    assert "\x1b" not in shown
    (run,) = project.json("watch", "halts")["runs"]
    assert (run["loss_curve"][:2], run["budget_gpu_hours"]) == ([[1, 10], [2, 5]], 2)


def test_without_a_name_it_shows_the_active_runs_or_else_the_newest(project, halfway):
    second = project.submit("name=second", local=True)
    project.script("")
    done = project.finish(project.submit(local=True))
    assert {run.id for run in next(jobctl.watch())} == {halfway.id, second.id}
    assert re.search(rf"{halfway.id} +halts +running +10/20 +1 █", project.cli("watch", "--once").stdout)
    project.write("go", "")
    assert [run.state for run in list(jobctl.watch())[-1]] == ["completed", "completed"]
    assert [run.id for run in next(jobctl.watch())] == [done.id]


def test_a_pipe_gets_a_line_for_each_change_and_ends_with_the_run(project, halfway):
    with subprocess.Popen([sys.executable, "-m", "jobctl", "watch"], stdout=subprocess.PIPE, text=True) as watch:
        first = watch.stdout.readline()
        project.write("go", "")
        rest = watch.stdout.readlines()
    assert f"{halfway.id}  running  step 10/20" in first
    assert "completed  step 20/20" in rest[-1]
    assert len(rest) <= 2
    assert watch.returncode == 0


def test_ctrl_c_gives_the_terminal_back_and_leaves_the_last_view(project, halfway, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with subprocess.Popen([sys.executable, "-m", "jobctl", "watch"], stdout=terminal) as watch:
        os.close(terminal)  # so that reading fails once it has exited
        shown = b""
        while b"working on 10" not in shown:
            shown += os.read(screen, 4096)
        watch.send_signal(signal.SIGINT)
        while b"working on 10" not in shown.partition(b"\x1b[?1049l")[2]:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
    assert (watch.returncode, jobctl.show().state) == (130, "running")


def test_ctrl_c_during_the_first_frame_gives_the_terminal_back(stored, monkeypatch):
    class Terminal(io.StringIO):
        def write(self, text):
            is_first_frame = "12/12" in text and "12/12" not in self.getvalue()
            super().write(text)
            if is_first_frame:
                raise KeyboardInterrupt

    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=Terminal(), force_terminal=True)
    with pytest.raises(KeyboardInterrupt):
        live_view.keep_showing(console, next(jobctl.watch()), iter([]))
    assert "12/12" in console.file.getvalue().partition("\x1b[?1049l")[2]


def test_ctrl_c_as_the_bar_of_wait_appears_gives_the_cursor_back(monkeypatch):
    def interrupt_once(live):
        monkeypatch.setattr("rich.live.Live.refresh", lambda live: None)
        raise KeyboardInterrupt

    terminal = io.StringIO()
    monkeypatch.setattr("rich.console.Console", lambda **_: Console(file=terminal, force_terminal=True, _environ={}))
    monkeypatch.setattr("rich.live.Live.refresh", interrupt_once)
    with pytest.raises(KeyboardInterrupt), watching.progress():
        pass
    assert terminal.getvalue().rfind("\x1b[?25h") > terminal.getvalue().index("\x1b[?25l")


@pytest.mark.parametrize("count", [1, 3, 200])
@pytest.mark.parametrize(("width", "height"), [(80, 24), (80, 12), (60, 20), (200, 60)])
def test_the_screen_fits_the_terminal(stored, count, width, height):
    scores = {f"benchmark-{number}/exact_match": 0.5 for number in range(9)}
    (stored / "evals/12/result.json").write_text(json.dumps({"metrics": scores | {"loss": 1}, "job_id": "8", "at": 0}))
    (stored / "attempts/1/rank-0.log").write_text("".join(f"step {n}/99  loss 1 {'宽' * 99}\n" for n in range(99)))
    (stored / "run.json").write_text((stored / "run.json").read_text().replace('"exp"', f'"{"long-" * 12}"'))
    console = Console(width=width, height=height)
    with console.capture() as captured:
        console.print(live_view.Screen(next(jobctl.watch()) * count, fills=True))
    lines = captured.get().splitlines()
    assert len(lines) < height
    assert max(map(cell_len, lines)) <= width
    assert "12/12" in captured.get()
    if count > 1:
        assert re.search(r"my3687rjuwl +long.* completed +12/12 .* 0.0133", captured.get())


def test_a_terminal_without_unicode_gets_no_curve(project, stored, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "====  step 12/12" in project.cli("watch").stdout


def queue(project, monkeypatch, count, profile):
    """Runs that SLURM holds until tomorrow, and a file with a line for each squeue."""
    project.write("site.yaml", f"device: cpu\n{profile}")
    project.script("", "resources: {gpus: 1, time: 5m, sbatch: {begin: now+1day}}")
    runs = [project.submit(cluster="./site.yaml") for _ in range(count)]
    asked = project.write("asked", "")
    project.wrap(monkeypatch, "squeue", f'echo >>{asked}; exec "$real" "$@"')
    return runs, asked


@pytest.mark.parametrize(
    ("profile", "least", "most"), [pytest.param("", 15, 25, marks=pytest.mark.full), ("poll_interval: 2m", 4, 6)]
)
def test_ten_minutes_of_watching_several_runs_ask_slurm_seldom(project, slurm, monkeypatch, profile, least, most):
    runs, asked = queue(project, monkeypatch, 3, profile)

    class Clock:
        now_s = 0.0

        def monotonic(self):
            return self.now_s

        def sleep(self, duration_s):
            self.now_s += duration_s

    clock = Clock()
    monkeypatch.setattr(following, "time", clock)
    frame = next(frame for frame in jobctl.watch() if clock.now_s >= 600)
    assert least <= len(asked.read_text()) <= most
    assert {run.id for run in frame} == {run.id for run in runs}
    shown = project.cli("watch", runs[0].id, "--once").stdout
    assert f"expected to start {time.strftime('%b %d', time.localtime(time.time() + 86400))}" in shown
    assert Path(runs[0].dir).name in shown
