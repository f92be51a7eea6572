"""No run is stranded, doubled or forgotten. Until the last check, the tests ask only SLURM and the files."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from project import until

import jobctl
from jobctl.core.reconcile.outstanding import reconcile
from jobctl.core.store.run import Run

WAITS = "import os, time\nprint('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.1)"
TWO_STAGES = "stages: {a: {}, b: {after: a}}"
HELD = "resources: {sbatch: {hold: true}}\n"
NO_ROOM = 'echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1'


def await_start(run):
    until(Path(run.dir, "attempts/1/rank-0.log").exists)


def await_outcome(run, timeout_s=120):
    until(Path(run.dir, "launches/1/outcome.json").exists, timeout_s)


def submitting(project):
    command = [sys.executable, "-m", "jobctl", "submit", "exp.yaml"]
    return subprocess.Popen(command, cwd=project.dir, stderr=subprocess.PIPE, text=True, start_new_session=True)


def slow_sbatch(project, monkeypatch, shell):
    """Returns a function that waits until sbatch is at its slow part."""
    sign = project.dir.parent / "in-sbatch"
    slow = shell.replace("SLOW", f"touch {sign}; sleep 3")
    project.wrap(monkeypatch, "sbatch", f'[[ "$*" == *--test-only* ]] && exec $real "$@"\n{slow}')
    return lambda: until(sign.exists)


@contextlib.contextmanager
def small_home(monkeypatch, tmp_path):
    """Returns a function that fills it. The cluster's nodes do not see a new mount."""
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m,nr_inodes=300", "tmpfs", disk], check=True)
    monkeypatch.setenv("JOBCTL_HOME", str(disk / "home"))

    def fill():
        with contextlib.suppress(OSError):
            (disk / "blocks").write_bytes(b"x" * 21_000_000)
        with contextlib.suppress(OSError):
            for number in range(300):
                (disk / str(number)).touch()

    try:
        yield fill
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_pipeline_goes_on_after_its_supervisor_is_killed(slurm, project):
    project.script(WAITS, TWO_STAGES)
    first, second = jobctl.submit("exp.yaml")
    await_start(first)
    os.kill(project.process_of(first, "supervise"), signal.SIGKILL)
    until(Path(first.dir, "attempts/2").exists)
    (project.dir / "go").touch()
    await_outcome(second)
    assert [member.state for member in jobctl.wait_all("exp")] == ["completed"] * 2


@pytest.mark.full
def test_a_pipeline_and_a_sweep_go_on_after_the_controller_was_down_when_their_jobs_ended(slurm, project):
    project.script(WAITS, TWO_STAGES)
    project.write("sweep.yaml", "script: main.py\nresources: {qos: two-jobs}\nsweep: {grid: {args.n: [1, 2, 3]}}")
    stages = jobctl.submit("exp.yaml")
    members = jobctl.submit("sweep.yaml")
    for run in (stages[0], *members[:2]):
        await_start(run)
    threading.Timer(3, (project.dir / "go").touch).start()
    slurm.outage(75)
    for run in (stages[1], members[2]):
        await_outcome(run, 180)
    runs = [*jobctl.wait_all("exp"), *jobctl.wait_all("sweep")]
    assert {run.state for run in runs} == {"completed"}


def test_two_submissions_of_one_sweep_at_once_make_one(slurm, project, monkeypatch):
    project.script("", HELD + "sweep: {grid: {args.n: [1, 2, 3]}}")
    slow_sbatch(project, monkeypatch, 'SLOW; $real "$@"')
    assert [each.wait() for each in [submitting(project), submitting(project)]] == [0, 0]
    assert len(jobctl.status()) == len(slurm.jobs_named(jobctl.group("exp").id)) == 3


@pytest.mark.parametrize("several", ["", "sweep: {variants: [{resources.nodes: 1}, {resources.nodes: 2}]}"])
def test_cancel_during_a_submission_leaves_nothing_queued(slurm, project, monkeypatch, several):
    project.script("", HELD + several)
    await_sbatch = slow_sbatch(project, monkeypatch, 'SLOW; $real "$@"')
    with submitting(project):
        await_sbatch()
        project.cli("cancel", "exp")
    runs = jobctl.status()
    assert {run.state for run in runs} == {"cancelled"}
    assert slurm.jobs_named(runs[0].id, runs[0].group) == []


@pytest.mark.parametrize("several", ["", "sweep: {seeds: 2}"])
def test_ctrl_c_says_which_job_slurm_has_taken(slurm, project, monkeypatch, several):
    project.script("", HELD + several)
    await_sbatch = slow_sbatch(project, monkeypatch, '$real "$@"; SLOW')
    with submitting(project) as command:
        await_sbatch()
        os.killpg(command.pid, signal.SIGINT)
        message = command.stderr.read()
    run = jobctl.status()[0]
    job_id = slurm.jobs_named(run.id, run.group)[0].partition("_")[0]
    assert f"SLURM has taken job {job_id}" in message
    suggested_command = message.split("`")[3]
    project.cli(*suggested_command.split()[1:])
    assert slurm.jobs_named(run.id, run.group) == []


def test_cancel_works_on_a_full_home(slurm, project, monkeypatch, tmp_path):
    project.script("", HELD)
    with small_home(monkeypatch, tmp_path) as fill:
        run = project.submit(check=False)
        fill()
        assert "Cancelled" in project.cli("cancel", run.id).stdout
        assert slurm.jobs_named(run.id) == []


def test_a_full_home_is_disk_full(slurm, project, monkeypatch, tmp_path):
    """Local. `slurm` is asked for only as a sign of root."""
    project.script("")
    with small_home(monkeypatch, tmp_path) as fill:
        (run,), start = project.held()
        fill()
        start()
        assert project.finish(run, "failed").cause == "disk_full"


def test_stages_behind_a_job_that_was_cancelled_in_slurm_are_cancelled_and_free_the_grant(slurm, project, account):
    project.write("site.yaml", f"device: cpu\nresources: {{account: {account}}}\ngrant: {{gpu_hours: 1}}")
    project.script("", HELD + "budget: {gpu_hours: 0.4}\n" + TWO_STAGES)
    first, second = jobctl.submit("exp.yaml", cluster="site.yaml")
    slurm("scancel", first.job_id)
    until(lambda: jobctl.show(second.id).state == "cancelled")
    assert jobctl.why(second.id).summary == "the stage before it, a, was cancelled"
    assert jobctl.submit("exp.yaml", cluster="site.yaml").notes == []


@pytest.mark.parametrize("by", ["scancel", "jobctl"])
def test_a_sweep_with_a_cancelled_run_still_notifies(slurm, project, tmp_path, by):
    told = tmp_path / "told"
    variants = "sweep: {variants: [{args.n: 1}, {resources.sbatch.hold: true}]}"
    project.script(WAITS, f"notify: {{command: 'echo $JOBCTL_MESSAGE >>{told}'}}\n{variants}")
    running, held = jobctl.submit("exp.yaml")
    if by == "scancel":
        slurm("scancel", held.job_id)
        array_id = held.job_id.partition("_")[0]
        # In 22.05 squeue forgets the task at once, and sacct takes some seconds to learn its name.
        until(lambda: ".array-" in slurm("sacct", "-P", "--jobs", array_id, "--format", "JobName"))
    (project.dir / "go").touch()
    project.finish(running)
    if by == "jobctl":  # the last to end has no job to tell of it
        jobctl.cancel(held.id)
    assert told.read_text().endswith("has ended: 1 cancelled, 1 completed\n")


def test_a_run_stays_in_the_backlog_until_sbatch_has_taken_it(slurm, project, monkeypatch):
    project.script("", "resources: {qos: two-jobs, sbatch: {hold: true}}\nsweep: {seeds: 3}")
    first, second, third = jobctl.submit("exp.yaml")
    waiting = Run.open(Path(third.dir))
    seen = project.dir / "backlog-during-sbatch"
    project.wrap(monkeypatch, "sbatch", f'ls {project.home}/backlog/* >> {seen}; exec $real "$@"')
    slurm("scancel", first.job_id, second.job_id)
    until(lambda: not slurm("squeue", "-h", "--qos", "two-jobs"))
    assert reconcile(waiting).live_jobs
    assert seen.read_text().split() == [third.id]
    assert not list(project.home.glob("backlog/*/*"))


@pytest.mark.full
def test_an_evaluation_stays_in_the_backlog_while_another_process_tries_it(slurm, project, monkeypatch):
    full = project.dir / "queue-is-full"
    project.wrap(monkeypatch, "sbatch", f'[[ -e {full} ]] || exec $real "$@"\n{NO_ROOM}')
    project.countdown(HELD + "args: {steps: 100, step-seconds: 0}\nevaluation: {commands: {n: echo}}")
    run = project.submit()
    full.touch()
    slurm("scontrol", "release", run.job_id)
    slurm.await_end(run.job_id)
    waiting = Run.open(Path(run.dir))
    await_sbatch = slow_sbatch(project, monkeypatch, f"SLOW; {NO_ROOM}")
    trying = threading.Thread(target=reconcile, args=[waiting])
    trying.start()
    await_sbatch()
    reconcile(waiting)
    in_backlog = [path.name for path in project.home.glob("backlog/*/*")]
    trying.join()
    assert in_backlog == [run.id]


@pytest.mark.full
def test_a_job_does_not_leave_a_waiting_run_to_another_that_is_giving_up(slurm, project, monkeypatch):
    first_waits = "import os, sys, time\nwhile sys.argv[-1] == '0' and not os.path.exists('go'):\n    time.sleep(0.1)"
    project.script(first_waits, "resources: {qos: two-jobs}\nsweep: {seeds: 3}")
    # As if each of the second job's tries came just before the first had left.
    is_the_second = "grep -qzx SLURM_ARRAY_TASK_ID=1 /proc/$PPID/environ"
    project.wrap(monkeypatch, "sbatch", f'{is_the_second} || exec $real "$@"\n{NO_ROOM}')
    runs = jobctl.submit("exp.yaml")
    until(lambda: list(project.home.glob("groups/*/last-tries/*")))
    (project.dir / "go").touch()
    await_outcome(runs[2], 60)
    assert [run.state for run in jobctl.wait_all("exp")] == ["completed"] * 3


@pytest.mark.full
def test_a_preempted_run_that_finds_the_queue_full_goes_on_when_another_job_ends(slurm, project, monkeypatch):
    full = project.dir / "queue-is-full"
    project.wrap(monkeypatch, "sbatch", f'[[ -e {full} && $* != *urgent* ]] || exec $real "$@"\n{NO_ROOM}')
    project.countdown("args: {steps: 100, step-seconds: 0.1}\nresources: {partition: killgrace}")
    run = project.submit()
    project.reach_step(run, 1)
    full.touch()
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[0])
    slurm.await_end(run.job_id)
    assert not Path(run.dir, "jobs/train-2.json").exists()
    full.unlink()
    project.script("")
    project.submit()
    await_outcome(run)
    assert [attempt.cause for attempt in project.finish(run).attempts] == ["preempted", None]


def test_why_says_that_nothing_is_left_to_queue_a_run(slurm, project):
    project.write("site.yaml", "device: cpu\nsubmit_from_job: false")
    project.script("", "resources: {qos: two-jobs}\nsweep: {seeds: 3}")
    runs = jobctl.submit("exp.yaml", cluster="site.yaml")
    until(lambda: not slurm.jobs_named(runs.group.id))
    why = jobctl.why(runs[2].id)
    assert why.cause == "not_queued"
    suggested_command = why.advice.split("`")[1]
    project.cli(*suggested_command.split()[1:])


@pytest.mark.full
@pytest.mark.parametrize("strike", ["preempt", "kill its rank", "kill its supervisor"])
def test_an_evaluation_that_is_struck_as_it_starts_is_tried_again(slurm, project, strike):
    tried = project.dir / "tried"
    # Only a second try gives a score.
    project.write("score.sh", f"""if mkdir {tried}; then sleep 90; else echo '{{"n": 1}}'; fi""")
    scored = "evaluation: {resources: {partition: scavenger}, commands: {n: bash score.sh}}"
    project.countdown("args: {steps: 100, step-seconds: 0}\n" + scored)
    run = project.submit()
    until(tried.exists)
    if strike == "preempt":
        slurm.preempt(slurm.field(jobctl.show(run.id).evaluations[0].job_id, "NodeList"))
    elif strike == "kill its rank":
        os.kill(until(lambda: project.rank_process(run, 0, evaluating=True)), signal.SIGKILL)
    else:
        os.kill(project.process_of(run, "supervise", "eval-100-1"), signal.SIGKILL)
    until(Path(run.dir, "evals/100/result.json").exists)
    assert [evaluation.state for evaluation in project.finish(run).evaluations] == ["completed"]


OWN_CHECKPOINTS = """
    import os, pathlib, sys, time
    folder = pathlib.Path(os.environ["JOBCTL_CHECKPOINT_DIR"])
    name, resumes = sys.argv[1], sys.argv[2] == "resumes"
    step = max([0, *(int(path.read_text()) for path in folder.iterdir() if resumes)])
    while step < 70:
        time.sleep(1 if os.environ["JOBCTL_ATTEMPT"] == "1" or resumes else 2)
        step += 1
        (folder / name.replace("N", str(step))).write_text(str(step))
"""


@pytest.mark.full
def test_a_script_that_never_resumes_is_stopped_at_its_second_time_limit(slurm, project):
    project.script(OWN_CHECKPOINTS, "resources: {time: 1m}")
    runs = {}
    for name in ("last.pt", "step-N.pt"):
        for way in ("resumes", "never"):
            runs[name, way] = project.submit(f"args=[{name}, {way}]")
    project.countdown("resources: {time: 1m}\nargs: {steps: 900, step-seconds: 0.1}")
    project.write("main.py", (project.dir / "main.py").read_text().replace("job.step + 1", "1"))
    runs["joined", "never"] = project.submit()
    for (name, way), run in runs.items():
        state = "completed" if way == "resumes" else "failed"
        details = project.finish(run, state)
        assert len(details.attempts) == 2
        assert (details.gpu_hours_breakdown.redone > 0) == (way == "never")
        if way == "resumes":
            assert not Path(run.dir, "superseded").exists()
        elif name != "joined":
            assert "started again from the beginning" in details.reason
            assert max(int(path.read_text()) for path in Path(run.dir).rglob("*.pt")) > 45


@pytest.mark.full
def test_a_shell_script_without_exec_and_its_service_last_until_the_save_on_preemption(slurm, project):
    project.countdown()
    asking = "import os, urllib.request\n" + (project.dir / "main.py").read_text().replace(
        "time.sleep(args.step_seconds)", "time.sleep(0.5); urllib.request.urlopen(os.environ['JOBCTL_SERVICE_S_URL'])"
    )
    project.write("main.py", asking)
    project.write("run.sh", "python main.py --steps 30\ntrue")
    service = "services: {s: {command: 'python -m http.server --bind 127.0.0.1 {port}; true', health: port}}"
    project.write("exp.yaml", "script: run.sh\nresources: {partition: scavenger}\n" + service)
    run = project.submit()
    project.reach_step(run, 3)
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[0])
    details = project.finish(run)
    assert details.attempts[0].cause == "preempted"
    assert details.attempts[1].resumed_from_step >= 3
