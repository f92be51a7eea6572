"""`jobctl submit job.sbatch`, against plain sbatch."""

import re
from pathlib import Path

import pytest
from project import until

import jobctl

COMPARED = (
    "Partition", "TimeLimit", "NumNodes", "NumCPUs", "NumTasks", "CPUs/Task", "ReqTRES", "MinMemoryNode",
    "MinMemoryCPU", "Features", "Comment", "TresPerNode", "TresPerJob", "TresPerTask", "Requeue", "OverSubscribe",
    "Nice", "TRES", "NtasksPerN:B:S:C", "ExcNodeList",
)  # fmt: skip
KILLS_ITS_SERVER = "srun -n1 python one.py serves &\nuntil test -s pid; do sleep 1; done\nxargs kill <pid; wait"


def request_of(slurm, job_id):
    fields = dict(re.findall(r"(\S+?)=(\S*)", slurm("scontrol", "show", "job", job_id)))
    return {name: fields.get(name) for name in COMPARED}


@pytest.mark.parametrize(
    "header",
    [
        "",
        "#SBATCH -N2 -n 4 -c3 -t 90 -p scavenger # a comment\n#SBATCH --gres gpu:a100:2,nvme:10 --mem=3G",
        "#SBATCH --part=gpu --gpus-per-task=1 --ntasks=3 --comment='two words'\n\n#SBATCH --mem-per-cpu=100 --nice",
        "#SBATCH --time=1:00 --time=0-2 --exclusive -G 3 -C fast --no-requeue -x gpu01\n# #SBATCH -N3\n##SBATCH -N3",
        "#SBATCH --nodes=1-2 --tasks-per-node=2\necho\n#SBATCH --time=5",
    ],
)
def test_slurm_gets_the_same_request_as_from_sbatch(slurm, project, header):
    project.write("job.sbatch", f"#!/bin/bash\n#SBATCH --hold\n{header}\ntrue\n")
    theirs = slurm("sbatch", "--parsable", "job.sbatch")
    try:
        (run,) = jobctl.submit("job.sbatch")
        assert request_of(slurm, run.job_id) == request_of(slurm, theirs)
    finally:
        slurm("scancel", theirs)


def test_the_command_line_beats_the_shells_variables_which_beat_the_script(slurm, project, monkeypatch):
    project.write("job.sbatch", "#!/bin/bash\n#SBATCH -H -p gpu -t 5 -N1 --gpus=1\n")
    monkeypatch.setenv("SBATCH_PARTITION", "scavenger")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "7")
    (run,) = project.json("submit", "job.sbatch", "--time", "9m", "--nodes", "2", "--gpus", "4")["runs"]
    request = request_of(slurm, run["job_id"])
    assert (request["Partition"], request["TimeLimit"], request["NumNodes"]) == ("scavenger", "00:09:00", "2-2")
    assert "gres/gpu=4" in (request["ReqTRES"] or request["TRES"])  # the second in SLURM 22.05


def test_a_script_is_a_full_run_with_its_own_logs_and_arguments(slurm, project):
    script = """
        #!/bin/bash
        #SBATCH --job-name=lab -N2 --gres=gpu:1 --ntasks-per-node=1
        #SBATCH -o logs/%x-%j.out -e logs/%x.err
        cd "$SLURM_SUBMIT_DIR"
        printf '<%s>\\n' "$@" "$SLURM_JOB_NAME"
        srun printenv SLURMD_NODENAME > nodes.txt
        python -c 'import no_such_module' 2>/dev/null
        srun false || echo handled >&2
        srun true
    """
    project.write("job.sbatch", script)
    project.cli("submit", "job.sbatch", "--wait", "--", "a b", "${HOME}", "--gpus")
    run = jobctl.show(None)
    assert (run.name, run.state) == ("lab", "completed")
    assert (project.dir / f"logs/lab-{run.job_id}.out").read_text() == "<a b>\n<${HOME}>\n<--gpus>\n<lab>\n"
    assert (project.dir / "logs/lab.err").read_text().endswith("handled\n")
    assert len(set((project.dir / "nodes.txt").read_text().split())) == 2
    assert "<a b>" in project.output(run)
    assert run.allocations[0]["gpus"] == 2
    assert "not attached: the program ran no Trainer" in " ".join(project.cli("status").stdout.split())

    project.write("job.sbatch", "#!/bin/bash\n#SBATCH -N3\nexit 1\n")
    jobctl.resume(run.id)
    assert project.finish(run).attempts[-1].gpus == 2
    again = project.json("rerun", run.id)["runs"][0]
    assert jobctl.wait(again["id"]).state == "completed"
    assert "<a b>" in project.cli("logs", again["id"]).stdout


def test_the_advice_for_a_script_is_to_change_the_script_and_it_works(slurm, project):
    project.write("train.py", "import sys\nif sys.argv[1] == '64':\n    raise RuntimeError('CUDA out of memory.')")
    project.write("job.sbatch", "#!/bin/bash\nsrun python train.py 64\n")
    (run,) = jobctl.submit("job.sbatch")
    project.finish(run, "failed")
    advice = jobctl.why(run.id).advice
    assert advice.startswith("lower the batch size")
    assert advice.endswith("`jobctl resume RUN --new-code`")
    project.write("job.sbatch", "#!/bin/bash\nsrun python train.py 8\n")
    project.cli("resume", run.id, "--new-code")
    project.finish(run)


@pytest.mark.parametrize("line", ["srun python bad.py", "python bad.py", "srun python bad.py | tee train.log"])
def test_a_failed_step_followed_by_echo_done_is_a_failed_run(slurm, project, line):
    project.write("bad.py", "raise ValueError('no such column')")
    project.write("job.sbatch", f"#!/bin/bash\n{line}\necho done\n")
    (run,) = jobctl.submit("job.sbatch")
    assert "no such column" in project.finish(run, "failed").reason
    assert (project.dir / f"slurm-{run.job_id}.out").read_text().endswith("done\n")


@pytest.mark.parametrize(
    ("lines", "state"),
    [
        ("srun -K python one.py fails 2>&1 | tee train.log", "failed"),
        ("srun -K python one.py SIGKILL | tee train.log", "failed"),
        ("srun --overlap python one.py serves &\nsrun --overlap sleep 1", "completed"),
        pytest.param("srun -K python one.py SIGSEGV | tee train.log", "failed", marks=pytest.mark.full),
        pytest.param("srun -K python one.py fails >train.log 2>&1 &\nwait", "failed", marks=pytest.mark.full),
        pytest.param("srun -n1 python one.py SIGKILL | tee train.log", "failed", marks=pytest.mark.full),
        pytest.param("srun python one.py serves &\nsleep 3; kill $!", "completed", marks=pytest.mark.full),
        pytest.param("srun -n1 -J lab-trainer python one.py SIGKILL | tee train.log", "failed", marks=pytest.mark.full),
        pytest.param("srun --overlap sleep 500 &\nsrun --overlap sleep 1", "completed", marks=pytest.mark.full),
        pytest.param(KILLS_ITS_SERVER, "completed", marks=pytest.mark.full),
        pytest.param("pgrep stale\nsrun -n1 python one.py SIGKILL | tee train.log", "failed", marks=pytest.mark.full),
    ],
)
def test_a_step_that_slurm_calls_cancelled_has_failed_only_if_a_task_has(slurm, project, lines, state):
    code = """
        import os, signal, sys, time
        fate = sys.argv[1]
        with open("pid", "w") as file:
            file.write(str(os.getpid()))
        is_last_task = int(os.environ["SLURM_PROCID"]) + 1 == int(os.environ["SLURM_NTASKS"])
        time.sleep(1 if is_last_task and fate != "serves" else 500)
        if fate == "fails":
            sys.exit(3)
        os.kill(os.getpid(), signal.Signals[fate])
    """
    project.write("one.py", code)
    project.write("job.sbatch", f"#!/bin/bash\n#SBATCH --ntasks=2\n{lines}\necho done\n")
    project.finish(jobctl.submit("job.sbatch", ["recovery.max_restarts=0"])[0], state)


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("srun ./lab-trainer | tee train.log", "failed"),
        ("srun df /no/such/folder || true", "completed"),
        ("srun cp -r no-such-data copy | tee copy.log", "failed"),
        ("srun rm no-such-file || true", "completed"),
        pytest.param("srun tar xf no-such-data.tar &\nwait", "failed", marks=pytest.mark.full),
    ],
)
def test_a_later_step_makes_up_only_for_a_failure_that_does_no_harm(slurm, project, line, state):
    project.write("lab-trainer", "#!/bin/sh\nexit 3\n").chmod(0o755)
    project.write("job.sbatch", f"#!/bin/bash\n{line}\nsrun echo done\n")
    project.finish(jobctl.submit("job.sbatch", ["recovery.max_restarts=0"])[0], state)


def test_an_array_becomes_a_group(slurm, project):
    project.write(
        "job.sbatch", "#!/bin/bash\n#SBATCH --array=3-7:4,12%2\nsrun printenv SLURM_ARRAY_TASK_ID SLURM_ARRAY_TASK_MAX"
    )
    runs = jobctl.submit("job.sbatch")
    assert runs.group.kind == "sweep"
    for run, task in zip(runs, (3, 7, 12), strict=True):
        project.finish(run)
        (log,) = project.dir.glob(f"slurm-*_{task}.out")
        assert log.read_text() == f"{task}\n12\n"


def test_cancel_leaves_no_step_and_runs_no_further_line(slurm, project):
    project.write("job.sbatch", f"#!/bin/bash\nsrun sh -c 'echo up; sleep 500'\ntouch {project.dir}/went-on\n")
    (run,) = jobctl.submit("job.sbatch")
    until(lambda: "up" in project.output(run))
    jobctl.cancel(run.id)
    project.finish(run, "cancelled")
    slurm.await_end(run.job_id)
    assert not (project.dir / "went-on").exists()


def test_the_hook_reaches_tasks_that_are_given_only_some_variables(slurm, project):
    project.write("job.sbatch", "#!/bin/bash\n#SBATCH --export=PATH,SLURM_CONF\nsrun /usr/bin/printenv PYTHONPATH\n")
    (run,) = jobctl.submit("job.sbatch")
    project.finish(run)
    assert Path(project.output(run).strip().split(":")[0]).name == "jobctl-hook"


def test_the_scripts_own_signal_reaches_its_trap(slurm, project):
    lines = "#SBATCH -t 1 --signal=B:USR1@55\ntrap 'echo trapped; exit' USR1\nsleep 100 &\nwait"
    project.write("job.sbatch", f"#!/bin/bash\n{lines}\n")
    (run,) = jobctl.submit("job.sbatch")
    assert project.finish(run, "failed").cause == "time_limit"
    assert "trapped" in project.output(run)


def test_an_option_that_sbatch_lacks_is_refused_with_its_line(slurm, project):
    project.write("job.sbatch", "#!/bin/bash\n#SBATCH --partiton=gpu\n#SBATCH --frobnicate\n#SBATCH -p gpuu\n")
    message = project.cli("submit", "job.sbatch", code=2).stderr
    assert "job.sbatch:2: sbatch has no option --partiton\n  did you mean --partition?" in message
    assert "job.sbatch:3: sbatch has no option --frobnicate" in message
    assert not jobctl.status()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--cpus-per-task=500", "sbatch would refuse this script"),
        ("--nodes=$NODES", "job.sbatch:3: --nodes is $NODES, and sbatch expands no variable"),
        ("--gres=gpu:9", "job.sbatch:3: resources.gpus_per_node is 9"),
    ],
)
def test_plan_refuses_what_sbatch_would(slurm, project, line, expected):
    project.write("job.sbatch", f"#!/bin/bash\n#SBATCH -t 5\n#SBATCH {line}\n")
    assert expected in project.cli("plan", "job.sbatch", code=2).stderr


def test_run_takes_a_command_inside_the_users_own_script(slurm, project):
    project.write("job.sbatch", "#!/bin/bash\n#SBATCH --gres=gpu:2\njobctl run -- printenv RANK\n")
    slurm("sbatch", "--wait", "job.sbatch")
    run = jobctl.show(None)
    assert [project.output(run, rank=rank) for rank in (0, 1)] == ["0\n", "1\n"]
