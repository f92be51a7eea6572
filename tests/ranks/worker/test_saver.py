"""Saves without a gathered model, and by way of the nodes' own disks."""

import json
import shutil
from pathlib import Path

import pytest
from project import REPOSITORY
from weights import largest_difference

import jobctl

pytestmark = pytest.mark.full
FAULTS = """
    import os, signal, time
    from transformers import TrainerCallback
    from jobctl.core.store import checkpoints

    class Crash(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            time.sleep(1.1)  # so that a save by the clock is due at each step
            if state.global_step == 5 and os.environ["JOBCTL_ATTEMPT"] == "1":
                raise RuntimeError("a bug")

    class OneCopyNeverEnds(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if os.environ["JOBCTL_ATTEMPT"] != "1" or os.environ["RANK"] != "1":
                return
            if state.global_step == 7:
                checkpoints.copy_part = lambda *_: time.sleep(999)
            if state.global_step == 11:
                time.sleep(2)  # for the other node's copy
                os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("sharding", ["deepspeed=zero3", f"accelerate={REPOSITORY}/jobs/samples/accelerate-fsdp.yaml"])
def test_a_save_for_recovery_has_no_model_and_resumes_exactly(project, train, tiny_model, sharding):
    project.write("faults.py", FAULTS)
    project.sft(tiny_model, "training: {max_steps: 7, learning_rate: 3e-3}\nresources: {gpus: 2}")
    settings = [sharding, "evaluation.slurm_eval=false"]
    failed = train(*settings, "trainer.callbacks=faults.py:Crash", "recovery.save_every=1s", state="failed")
    first, latest = failed.checkpoints
    assert (first.has_model, latest.has_model, latest.step) == (True, False, 5)
    assert not list(Path(latest.path).glob("*.safetensors"))
    assert failed.latest.step == first.step
    assert Path(failed.dir, "latest/model.safetensors").exists()
    assert "has no checkpoint of step 5 with a model" in project.cli("eval", failed.id, "--step", 5, code=2).stderr

    jobctl.clean(yes=True)
    resumed = project.finish(jobctl.resume(failed.id)[0])
    assert resumed.attempts[-1].resumed_from_step == 5
    assert largest_difference(resumed.model, train(*settings).model) == 0


def test_a_save_by_way_of_the_nodes_disks_counts_only_once_every_copy_is_whole(slurm, project, tiny_model, tmp_path):
    project.write("faults.py", FAULTS)
    project.write("site.yaml", json.dumps({"device": "cpu", "local_dir": str(tmp_path / "node")}))
    settings = """
        training: {max_steps: 14, save_steps: 4, learning_rate: 3e-3}
        deepspeed: zero2
        resources: {nodes: 2}
        trainer: {callbacks: faults.py:OneCopyNeverEnds}
    """
    project.sft(tiny_model, settings)
    details = project.finish(project.submit(cluster="site.yaml"))
    assert [attempt.resumed_from_step for attempt in details.attempts] == [None, 4]
    assert [(each.step, each.state) for each in details.evaluations] == [(step, "completed") for step in (4, 8, 12, 14)]
    assert not list(tmp_path.glob("node/**/checkpoint-*"))

    shutil.copytree(details.model, "staged")
    straight = project.finish(project.submit("trainer.callbacks=[]", "data.eval=null"))
    assert largest_difference("staged", straight.model) == 0
    names = [{path.name for path in Path(run.checkpoints[0].path).rglob("*")} for run in (details, straight)]
    assert names[0] == names[1]
