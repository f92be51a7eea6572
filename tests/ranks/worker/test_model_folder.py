"""model/ is the model."""

import json
import shutil
from pathlib import Path

import pytest
from project import REPOSITORY
from weights import completion_loss, largest_difference

import jobctl

ONLY_WORSE = json.dumps({"prompt": "7", "completion": "#~#~#~#~#~#~#~#~#~#~#~#~"})


@pytest.mark.full
def test_resume_merges_a_finished_runs_best_adapter_on_one_rank(project, train, tiny_model):
    project.write("other.jsonl", ONLY_WORSE)
    settings = """
        model: {lora: {r: 4, target_modules: all-linear}}
        data: {eval: other.jsonl}
        training: {learning_rate: 1e-2, max_steps: 8, save_steps: 4, load_best_model_at_end: true}
        resources: {gpus: 2}
        deepspeed: zero2
    """
    project.sft(tiny_model, settings)
    first = train()
    model = Path(first.dir, "model")
    assert first.best.step == 4
    assert largest_difference(model, first.best.path) == 0
    assert largest_difference(model, first.latest.path) > 0

    merged = project.finish(jobctl.resume(first.id, ["model.merge_lora=true"])[0])
    assert (merged.step, merged.evaluations, [attempt.gpus for attempt in merged.attempts]) == (
        8,
        first.evaluations,
        [2, 1],
    )
    assert (merged.max_steps, merged.loss, merged.warnings) == (8, first.loss, first.warnings)
    assert not (model / "adapter_config.json").exists()
    assert largest_difference(model / "adapter", first.best.path) == 0
    assert completion_loss(model, "other.jsonl") == pytest.approx(first.evaluations[0].metrics["loss"], abs=1e-4)

    longer = project.finish(jobctl.resume(first.id, ["training.max_steps=9"])[0])
    assert (longer.step, longer.attempts[-1].gpus) == (9, 2)


@pytest.fixture
def attached(project, tiny_model):
    shutil.copytree(REPOSITORY / "jobs/data", project.dir / "data")
    project.write("other.jsonl", ONLY_WORSE)
    script = f"""
        import json, sys
        import datasets, jobctl, trl

        rows = [datasets.Dataset.from_json(name, cache_dir=sys.argv[2]) for name in ("data/train.jsonl", "other.jsonl")]
        options = dict(use_cpu=True, bf16=False, learning_rate=3e-3, save_steps=4, report_to="none")
        config = trl.SFTConfig("out", **options | json.loads(sys.argv[1]))
        trainer = trl.SFTTrainer("{tiny_model}", config, None, *rows)
        jobctl.attach(trainer).train()
    """
    project.script(script)
    return lambda **arguments: f"args={json.dumps([json.dumps(arguments), str(project.home / 'datasets')])}"


@pytest.mark.full
def test_a_resumed_script_gets_its_new_weights(project, train, attached):
    first = train(attached(max_steps=4))
    second = project.finish(jobctl.resume(first.id, [attached(max_steps=8)])[0])
    assert [checkpoint.step for checkpoint in second.checkpoints] == [4, 8]
    assert largest_difference(second.model, second.latest.path) == 0
    assert largest_difference(second.model, first.latest.path) > 0
    again = project.finish(jobctl.resume(first.id)[0])  # which has nothing left to train
    assert largest_difference(again.model, second.latest.path) == 0


@pytest.mark.full
@pytest.mark.parametrize("slurm_eval", ["false", "true"])
def test_a_script_that_asks_for_its_best_weights_gets_them(project, train, attached, slurm_eval):
    arguments = attached(max_steps=24, save_steps=12, eval_strategy="steps", eval_steps=12, load_best_model_at_end=True)
    details = train(arguments, f"evaluation.slurm_eval={slurm_eval}")
    first, last = (checkpoint.path for checkpoint in details.checkpoints)
    assert largest_difference(details.model, first) == 0
    assert largest_difference(details.model, last) > 0
