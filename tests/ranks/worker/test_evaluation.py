"""Metrics, benchmarks, amendments and early stopping, on the local backend."""

import json
import sys
from pathlib import Path

import pytest
from weights import completion_loss, largest_difference

import jobctl

LM_EVAL_TASK = """
    task: colours
    dataset_path: json
    dataset_kwargs: {{data_files: {{test: {folder}/data/valid.jsonl}}, cache_dir: {cache}}}
    test_split: test
    output_type: multiple_choice
    doc_to_text: "{{{{prompt}}}}"
    doc_to_choice: "{{{{[completion, ' zqx zqx zqx zqx']}}}}"
    target_delimiter: ""
    doc_to_target: 0
    metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""
SIZE = """
    import json, os, sys
    print("{busy")
    print(json.dumps({"files": {"n": len(os.listdir(sys.argv[1]))}, "mark": int(os.environ["MARK"])}, indent=1))
    print("done")
"""
SLOW = """
    import time, transformers

    class Slow(transformers.TrainerCallback):
        def __init__(self, after):
            self.after = after

        def on_step_begin(self, args, state, control, **_):
            time.sleep(5 * (state.global_step > self.after))
"""


def amended(project, run, *overrides, **options):
    jobctl.evaluate(run.id, overrides, **options)
    details = project.finish(run)
    assert {evaluation.state for evaluation in details.evaluations} == {"completed"}, details.evaluations
    return details


@pytest.mark.full
def test_eval_adds_metrics_and_sets_to_a_finished_run_and_keeps_the_earlier_scores(project, train, tiny_model):
    project.sft(tiny_model, "training: {learning_rate: 3e-3, max_steps: 12}\nevaluation: {slurm_eval: false}")
    run = train()
    project.write("own.py", "def shout(predictions, level): return {'letters': len(predictions[0]), 'level': level[0]}")
    project.write("hard.csv", "prompt;completion;level\nThe miner has a red boat.; The boat is red.;7")
    with pytest.raises(jobctl.InputError, match="did you mean bleu"):
        jobctl.evaluate(run.id, ["evaluation.metrics=[bleuu]"])
    with pytest.raises(jobctl.InputError, match=r"cannot change training\.learning_rate"):
        jobctl.evaluate(run.id, ["training.learning_rate=1"])

    details = amended(project, run, "data.eval=hard.csv", "evaluation.metrics=[loss, rouge1, own.py:shout]")
    metrics = details.evaluations[0].metrics
    assert run.evaluations[0].metrics.items() < metrics.items()
    assert list(metrics)[2:] == ["hard/loss", "hard/rouge1", "hard/letters", "hard/level"]
    (sample,) = map(json.loads, Path(run.dir, "evals/12/samples-1.jsonl").read_text().splitlines())
    assert (metrics["hard/level"], metrics["hard/letters"]) == (7, len(sample["prediction"]))
    assert details.amendments[0]["command"].startswith(f"jobctl eval {run.id} data.eval=hard.csv")
    assert details.gpu_hours.eval > 0 == run.gpu_hours.eval


@pytest.mark.full
def test_scores_do_not_depend_on_the_number_of_ranks(project, train, tiny_model):
    evaluation = (
        "{metrics: [loss, accuracy, bleu, f1], max_samples: 9, generation: {do_sample: true, max_new_tokens: 8}}"
    )
    project.sft(
        tiny_model,
        f"training: {{learning_rate: 3e-3, max_steps: 20, per_device_eval_batch_size: 2}}\nevaluation: {evaluation}",
    )
    run = train()
    metrics = amended(project, run, "evaluation.resources.gpus=3", "evaluation.max_samples=9").evaluations[0].metrics
    assert {name: metrics[f"eval1/{name}"] for name in run.evaluations[0].metrics} == run.evaluations[0].metrics
    assert min(metrics.values()) > 0
    assert len(Path(run.dir, "evals/20/samples.jsonl").read_text().splitlines()) == 9


@pytest.mark.full
def test_lm_eval_and_a_command_score_a_checkpoint_under_another_python(project, train, tiny_model, tmp_path):
    project.write("tasks/colours.yaml", LM_EVAL_TASK.format(folder=project.dir, cache=tmp_path / "cache"))
    project.write("size.py", SIZE)
    other = project.write("other python", f'#!/bin/bash\nMARK=5 exec {sys.executable} "$@"')
    other.chmod(0o755)
    settings = """
        training: {learning_rate: 3e-3, max_steps: 12}
        data: {eval: null}
        evaluation:
          python: ./other python
          lm_eval: {tasks: colours, include_path: tasks}
          commands:
            size: python size.py {checkpoint}
    """
    project.sft(tiny_model, settings)
    details = train()
    files = len(list(Path(details.best.path).iterdir()))
    assert details.evaluations[0].metrics == {"colours/acc": 1, "size/files/n": files, "size/mark": 5}


def test_a_command_scores_the_checkpoints_of_a_script_from_the_snapshot(project):
    project.countdown("args: {steps: 100, step-seconds: 0}\nevaluation: {commands: {bench: 'bash score.sh {step}'}}")
    project.write("score.sh", 'echo "{\\"error\\": $1}"')
    run = project.submit("evaluation.best=bench/error", local=True)
    project.write("score.sh", "exit 1")
    assert [evaluation.metrics for evaluation in project.finish(run).evaluations] == [{"bench/error": 100}]


@pytest.mark.parametrize("slurm_eval", ["false", pytest.param("true", marks=pytest.mark.full)])
def test_early_stopping_completes_the_run_with_the_best_as_its_model(project, train, tiny_model, slurm_eval):
    settings = """
        training: {learning_rate: 3e-3, max_steps: 100000, lr_scheduler_type: constant, eval_steps: 8, save_steps: 8,
                   logging_steps: 4, load_best_model_at_end: true}
        data: {eval: other.jsonl}
        evaluation: {early_stopping: 2}
        trainer: {callbacks: [{name: slow.py:Slow, after: 24}]}
    """
    project.sft(tiny_model, settings)
    project.write("slow.py", SLOW)
    project.write("other.jsonl", json.dumps({"prompt": "7", "completion": "#~#~#~#~#~#~#~#~#~#~#~#~"}))
    details = train(f"evaluation.slurm_eval={slurm_eval}")

    if slurm_eval == "false":
        assert details.step == 25
    else:
        assert 25 < details.step < 100
    assert (details.best.step, details.model) == (8, details.best.path)
    assert completion_loss(details.model, "other.jsonl") == pytest.approx(
        details.evaluations[0].metrics["loss"], abs=1e-5
    )
    assert largest_difference(Path(details.dir, "model"), details.best.path) == 0
    assert largest_difference(Path(details.dir, "model"), details.latest.path) > 0
    assert details.reason == "stopped early, since loss no longer improved"
    assert "the training loss falls, but loss has not improved" in details.warnings[0]
