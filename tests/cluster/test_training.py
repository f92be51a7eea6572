import json
import os
import stat
from datetime import datetime
from pathlib import Path

import pytest
from project import until
from weights import completion_loss

import jobctl

TWO_NODES = """
    training: {learning_rate: 3e-3, max_steps: 12, save_steps: 6, per_device_train_batch_size: 4}
    resources: {nodes: 2, gpus_per_node: 1, gpu_type: a100, time: 20m}
"""


def check_evaluated_and_charged(slurm, details, steps):
    assert [(evaluation.step, evaluation.state) for evaluation in details.evaluations] == [
        (step, "completed") for step in steps
    ]
    assert [checkpoint.step for checkpoint in details.checkpoints] == steps
    job_ids = [details.job_id, *(evaluation.job_id for evaluation in details.evaluations)]
    assert len(set(job_ids)) == len(steps) + 1
    losses = [evaluation.metrics["loss"] for evaluation in details.evaluations]
    assert losses[-1] < losses[0]
    assert details.best.step == steps[losses.index(min(losses))]
    assert len(details.attempts[0].nodes) == 2
    assert details.gpu_hours.total == pytest.approx(slurm.gpu_hours(slurm.rows(job_ids)), abs=1e-12)
    assert details.gpu_hours.train == pytest.approx(slurm.gpu_hours(slurm.rows(job_ids[:1])), abs=1e-12)
    assert sum(vars(details.gpu_hours_breakdown).values()) == pytest.approx(details.gpu_hours.total)


@pytest.mark.parametrize(
    ("preset", "backend"),
    [
        ("zero3", "sbatch"),
        pytest.param("zero1", "submitit", marks=pytest.mark.full),
        pytest.param("zero1", "sbatch", marks=pytest.mark.full),
        pytest.param("zero2", "sbatch", marks=pytest.mark.full),
        pytest.param("zero2", "submitit", marks=pytest.mark.full),
        pytest.param("zero3", "submitit", marks=pytest.mark.full),
    ],
)
def test_two_nodes_train_and_each_checkpoint_gets_its_own_job(slurm, project, tiny_model, preset, backend):
    project.sft(tiny_model, TWO_NODES)
    previous = os.umask(0o027)
    try:
        run = project.submit(f"deepspeed={preset}", f"backend={backend}")
    finally:
        os.umask(previous)
    details = project.finish(run)

    check_evaluated_and_charged(slurm, details, [6, 12])
    assert len(list(Path(details.checkpoints[0].path).glob("global_step6/*optim_states.pt"))) == 2
    assert details.evaluations[-1].metrics["loss"] == pytest.approx(
        completion_loss(details.model, "data/valid.jsonl"), abs=1e-5
    )
    assert {stat.S_IMODE(file.stat().st_mode) for file in Path(details.model).iterdir()} == {0o640}
    for checkpoint, evaluation in zip(details.checkpoints, details.evaluations, strict=True):
        submitted_at = next(row["submitted_at"] for row in details.allocations if row["job_id"] == evaluation.job_id)
        assert (datetime.fromisoformat(submitted_at) - datetime.fromisoformat(checkpoint.saved_at)).seconds <= 10


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sbatch", "submitit"])
def test_a_pretrained_model_learns_on_two_nodes(slurm, project, monkeypatch, backend):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    project.sft("distilbert/distilgpt2", TWO_NODES)
    changes = ["training.learning_rate=5e-5", "training.max_steps=4", "training.save_steps=2", "model.revision=main"]
    details = project.finish(project.submit("deepspeed=zero2", f"backend={backend}", *changes))

    check_evaluated_and_charged(slurm, details, [2, 4])
    assert details.evaluations[0].metrics["loss"] < completion_loss("distilbert/distilgpt2", "data/valid.jsonl")
    assert len(details.model_revision) == 40


@pytest.mark.full
def test_a_refused_evaluation_does_not_harm_training_and_eval_fills_the_gap(slurm, project, tiny_model):
    project.sft(tiny_model, "training: {max_steps: 2}\nevaluation: {resources: {qos: later}}")
    run = project.submit(check=False)
    details = project.finish(run)
    (evaluation,) = details.evaluations
    assert (evaluation.state, evaluation.job_id) == ("failed", None)
    assert "qos" in evaluation.reason.lower()
    assert details.model

    slurm("sacctmgr", "-i", "add", "qos", "later")
    try:
        slurm("sacctmgr", "-i", "modify", "user", "root", "set", "qos+=later")
        assert project.json("eval", run.id)["evaluations"][0]["job_id"]
        assert project.finish(run).evaluations[0].state == "completed"
    finally:
        slurm("sacctmgr", "-i", "delete", "qos", "later")


@pytest.mark.full
def test_evaluations_beyond_a_submit_limit_go_in_after_training_has_ended(slurm, project, tiny_model):
    project.sft(tiny_model, "training: {max_steps: 4, save_steps: 1}\nresources: {qos: two-jobs}")
    run = project.submit()
    results = [Path(run.dir, "evals", str(step), "result.json") for step in (1, 2, 3, 4)]

    # No jobctl command runs meanwhile, so the jobs must manage by themselves.
    until(lambda: all(result.exists() for result in results), 400)
    details = project.finish(run)
    assert len({evaluation.job_id for evaluation in details.evaluations}) == 4
    assert max(json.loads(result.read_text())["at"] for result in results) > (
        datetime.fromisoformat(details.attempts[0].ended_at).timestamp()
    )


@pytest.mark.full
def test_an_evaluation_held_back_by_another_runs_job_goes_in_when_that_ends(slurm, project, tiny_model):
    project.script("import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.1)")
    project.submit("resources.qos=two-jobs")
    project.sft(tiny_model, "training: {max_steps: 1}\nresources: {qos: two-jobs}")
    run = project.submit()
    slurm.await_end(run.job_id)
    (status,) = jobctl.status(run.id)
    assert (status.state, status.settled, len(status.warnings)) == ("completed", False, 1)
    project.write("go", "")
    until(Path(run.dir, "evals/1/result.json").exists)


@pytest.mark.full
def test_an_evaluation_that_crashes_is_reported_and_training_completes(slurm, project, tiny_model):
    project.sft(tiny_model, "training: {max_steps: 2, save_steps: 1}\ndata: {eval: broken.jsonl}")
    project.write("broken.jsonl", "{")
    details = project.finish(project.submit(check=False))
    assert [evaluation.state for evaluation in details.evaluations] == ["failed", "failed"]
    assert "broken.jsonl:1" in details.evaluations[0].reason
    assert "broken.jsonl:1" in project.output(details, eval_step=1)
    assert details.best is None
    assert details.model


@pytest.mark.full
def test_a_job_fails_at_once_if_torch_sees_none_of_its_gpus(slurm, project, tiny_model, monkeypatch):
    monkeypatch.delenv("JOBCTL_CLUSTER")
    project.sft(tiny_model, "env: {CUDA_VISIBLE_DEVICES: ''}")
    details = project.finish(project.submit(), "failed")
    assert (details.cause, len(details.attempts)) == ("cuda_mismatch", 1)
    assert "device: cpu" in jobctl.why(details.id).summary
