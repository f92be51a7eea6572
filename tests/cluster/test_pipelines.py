import shutil
from pathlib import Path

import pytest
from project import REPOSITORY, until

import jobctl

STAGE = """
import os, pathlib, sys
assert not os.path.exists(f"broken-{sys.argv[1]}")
before = pathlib.Path(sys.argv[2], "trail").read_text() if sys.argv[2:] else ""
pathlib.Path(os.environ["JOBCTL_RUN_DIR"], "trail").write_text(before + sys.argv[1])
"""
STAGES = """
stages:
  a: {args: [a]}
  b: {args: [b, "${stages.a.dir}"]}
  c: {after: b, args: [c, "${stages.b.dir}"]}
  aside: {after: a, args: [aside]}
"""


def states(slurm, group):
    """Each stage's state, once SLURM has nothing of the pipeline left. The jobs get no help from jobctl."""
    until(lambda: all(member.settled for member in jobctl.status(group.id)), 300)
    return {run.name.removeprefix("exp-"): run.state for run in jobctl.status(group.id)}


def test_a_failed_stage_cancels_what_depends_on_it_and_resume_carries_on(project, slurm):
    project.script(STAGE, STAGES)
    project.write("broken-b", "")
    runs = jobctl.submit("exp.yaml")
    assert [run.job_id is not None for run in runs] == [True, False, False, False]
    assert states(slurm, runs.group) == {"a": "completed", "b": "failed", "aside": "completed", "c": "cancelled"}
    assert jobctl.show("exp-c").reason == "the stage before it, b, failed"
    assert "has not completed" in project.cli("resume", "exp-c", code=2).stderr
    (project.dir / "broken-b").unlink()
    assert [run.name for run in jobctl.resume("exp")] == ["exp-b"]
    assert set(states(slurm, runs.group).values()) == {"completed"}
    assert Path(jobctl.show("exp-c").dir, "trail").read_text() == "abc"
    assert len(jobctl.show("exp-a").attempts) == 1


def test_where_jobs_may_not_submit_the_stages_are_queued_ahead(project, slurm):
    project.write("site.yaml", "device: cpu\nsubmit_from_job: false")
    project.script(STAGE, STAGES)
    project.write("broken-aside", "")
    runs = jobctl.submit("exp.yaml", ["stages.c.after=[b, aside]"], cluster="site.yaml")
    assert all(run.job_id for run in runs)
    assert states(slurm, runs.group) == {"a": "completed", "b": "completed", "aside": "failed", "c": "cancelled"}


@pytest.mark.full
def test_an_sft_dpo_pipeline_survives_a_preemption_in_its_first_training_stage(project, slurm, tiny_model):
    jobs = shutil.copytree(REPOSITORY / "jobs", project.dir / "jobs", ignore=shutil.ignore_patterns("tiny-model"))
    (jobs / "tiny-model").symlink_to(tiny_model)
    longer = [
        "stages.sft.training.max_steps=300",
        "stages.sft.training.save_steps=150",
        "stages.sft.resources.partition=scavenger",
    ]
    runs = jobctl.submit(jobs / "pipeline.yaml", longer)
    project.reach_step(runs[1], 1)
    slurm.preempt(jobctl.show(runs[1].id).attempts[0].nodes[0])
    assert set(states(slurm, runs.group).values()) == {"completed"}
    _, sft, dpo, final = (jobctl.show(run.id) for run in runs)
    assert [attempt.cause for attempt in sft.attempts] == ["preempted", None]
    assert sft.data[0]["size_bytes"] > 0
    assert dpo.origin["model"] == {"run": sft.id, "step": sft.best.step}
    last_result = max(path.stat().st_mtime for path in Path(sft.dir).glob("evals/*/result.json"))
    assert Path(dpo.dir, "jobs/train-1.json").stat().st_mtime >= last_result
    assert final.evaluations[0].metrics["loss"] < 2
    assert final.evaluations[0].metrics.keys() == {"loss", "f1"}


SERVER = """
import http.server, os, sys, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if time.time() > ready else 503)
        self.end_headers()
        self.wfile.write(f"{os.environ['SLURMD_NODENAME']} {os.getpid()}".encode())
ready = time.time() + 1
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
CLIENT = """
import os, sys, time, urllib.request
if os.environ["RANK"] != "0":
    sys.exit()
assert os.environ["SERVER"] == sys.argv[1] == os.environ["JOBCTL_SERVICE_MODEL_URL"]
node, pid = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1]).read().decode().split()
print(node, pid)
if os.environ["JOBCTL_ATTEMPT"] == "1":
    os.kill(int(pid), 9)
    time.sleep(60)
"""
SERVED = """
args: ["${services.model.url}"]
env: {SERVER: "${services.model.url}"}
resources: {nodes: 1, gpus_per_node: 2}
services: {model: {command: "python server.py {port}"}}
"""


def test_a_service_starts_first_on_its_own_node_is_restarted_ends_with_the_job_and_is_charged(project, slurm):
    project.write("server.py", SERVER)
    project.script(CLIENT, SERVED)
    run = project.submit()
    (project.dir / "server.py").unlink()
    done = project.finish(run)
    assert [attempt.reason for attempt in done.attempts] == ["the service model has ended", None]
    (node, first), (_, second) = map(str.split, project.output(run).splitlines())
    assert node not in done.attempts[0].nodes
    assert first != second
    assert not Path(f"/proc/{second}").exists()
    assert done.allocations[0]["gpus"] == 4


@pytest.mark.parametrize(
    ("command", "words"), [("exit 3", "ended before it was healthy"), ("sleep 60", "not healthy within 2s")]
)
def test_a_service_that_does_not_come_up_fails_the_run_once(project, slurm, command, words):
    project.script("print('trained')", f"services: {{model: {{command: {command}, timeout: 2s}}}}")
    run = project.submit()
    done = project.finish(run, "failed")
    assert words in done.reason
    assert len(done.attempts) == 1
    assert project.output(run) == ""
