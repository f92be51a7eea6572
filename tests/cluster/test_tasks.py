"""The examples in jobs/, on two nodes."""

import json
import shutil
from pathlib import Path

import pytest
from project import REPOSITORY
from weights import largest_difference

import jobctl

pytestmark = pytest.mark.full


@pytest.fixture
def examples(slurm, project, tiny_model):
    shutil.copytree(REPOSITORY / "jobs", project.dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tiny-model"))
    shutil.copytree(tiny_model, project.dir / "tiny-model")
    return project


SHARDED = """
    from torch.distributed.tensor import DTensor
    from transformers import TrainerCallback

    class Shards(TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            weights = list(model.parameters())
            own = sum(each.to_local().numel() for each in weights if isinstance(each, DTensor))
            print(f"this rank holds {own / sum(each.numel() for each in weights):.0%} of the weights")
"""


@pytest.mark.parametrize(
    ("name", "metric", "gain", "middle"),
    [
        ("sft", "accuracy", 0.5, 17),
        ("dpo", "reward_accuracy", 0.9, 13),
        ("grpo", "reward", 0.2, 16),
        ("pretrain", "loss", -2, 17),
        ("seq2seq", "rougeL", 0.4, 21),
        ("classification", "f1", 0.5, 31),
        ("iterative_sft", "reward", 0.05, 21),
        ("fsdp", "loss", -1, 11),
    ],
)
def test_each_task_learns_and_goes_on_exactly_from_a_checkpoint(examples, name, metric, gain, middle):
    examples.write("shards.py", SHARDED)
    changes = {
        "fsdp": ["trainer.callbacks=shards.py:Shards"],
        "grpo": ["training.beta=0.01", "data.train={name: data/train.jsonl, fraction: 0.25}"],  # into a third epoch
    }
    overrides = [f"training.save_steps={middle}", "training.eval_steps=1000", *changes.get(name, [])]
    first = examples.finish(jobctl.submit(f"{name}.yaml", overrides)[0])

    baseline, last = first.evaluations
    assert (baseline.step, last.step, len(first.attempts[0].nodes)) == (0, first.max_steps, 2)
    assert first.job_id not in (baseline.job_id, last.job_id)
    assert (last.metrics[metric] - baseline.metrics[metric]) / gain > 1
    assert first.warnings == []
    if "loss" in baseline.metrics:  # a loss that was scaled by the ranks would be twice that
        history = json.loads(Path(first.latest.path, "trainer_state.json").read_text())["log_history"]
        assert history[0]["loss"] < 1.1 * baseline.metrics["loss"]
    assert first.performance.tokens_per_s > 0
    assert Path(first.dir, "best").resolve() == Path(first.best.path)
    assert ("holds 50% of the weights" in examples.output(first)) == (name == "fsdp")

    uninterrupted = shutil.copytree(first.model, examples.home / "uninterrupted")
    prepared = {path: path.stat().st_mtime_ns for path in Path(first.dir, "data").iterdir()}
    second = examples.finish(jobctl.resume(first.id, from_step=middle)[0])
    tolerance = 1e-6 if name == "seq2seq" else 0
    assert largest_difference(second.model, uninterrupted) <= tolerance
    assert second.evaluations[-1].metrics == pytest.approx(last.metrics, rel=1e-4)
    assert {path: path.stat().st_mtime_ns for path in Path(first.dir, "data").iterdir()} == prepared


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param([], id="torchrun"),
        pytest.param(["launcher=accelerate", f"args.deepspeed={REPOSITORY}/deepspeed_configs/zero3.json"], id="zero3"),
        pytest.param(["launcher=none", f"args.deepspeed={REPOSITORY}/deepspeed_configs/zero2.json"], id="zero2"),
    ],
)
def test_one_line_gives_a_trainer_script_progress_evaluation_jobs_and_save_and_continue(examples, overrides):
    pause = (
        "import os, time\npause_s = 0.5 * (os.environ.get('JOBCTL_ATTEMPT') == '1')\n"
        "trainer.model.model.embed_tokens.register_forward_pre_hook(lambda *_: time.sleep(pause_s))\n"
    )
    script = examples.dir / "own_trainer.py"
    script.write_text(script.read_text().replace("jobctl.attach", pause + "jobctl.attach"))
    (run,) = jobctl.submit("own_trainer.yaml", [*overrides, f"env.HF_HOME={examples.home}/hf"])
    examples.reach_step(run, 1)
    jobctl.save(run.id, stop=True)
    stopped = examples.finish(run, "stopped")
    assert 0 < stopped.step < 20
    assert not Path(run.dir, "model/model.safetensors").exists()

    details = examples.finish(jobctl.resume(run.id)[0])
    assert (details.attempts[1].resumed_from_step, details.step) == (stopped.step, 20)
    assert [(evaluation.step, evaluation.state) for evaluation in details.evaluations] == [
        (10, "completed"),
        (20, "completed"),
    ]
    assert details.evaluations[1].metrics["loss"] < details.evaluations[0].metrics["loss"] < 5
    assert largest_difference(details.model, details.latest.path) == 0


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_ranks_under_a_launcher_save_on_preemption(slurm, project, launcher):
    project.dawdling_countdown(f"launcher: {launcher}\nresources: {{nodes: 2, gpus_per_node: 2, partition: scavenger}}")
    run = project.submit()
    project.reach_step(run, 103)
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[0])
    details = project.finish(run)
    assert [attempt.cause for attempt in details.attempts] == ["preempted", None]
    assert details.attempts[1].resumed_from_step >= 103
    assert (details.attempts[0].gpus, len(details.attempts[0].ranks)) == (4, 2)


def test_one_job_takes_the_checkpoints_that_wait(slurm, project, tiny_model):
    evaluation = "{checkpoints_per_job: 2, resources: {sbatch: {begin: now+20}}}"
    project.sft(tiny_model, f"training: {{max_steps: 3, save_steps: 1}}\nevaluation: {evaluation}")
    details = project.finish(project.submit())
    assert [evaluation.state for evaluation in details.evaluations] == ["completed"] * 3
    assert len({evaluation.job_id for evaluation in details.evaluations}) == 2 == len(details.allocations) - 1
