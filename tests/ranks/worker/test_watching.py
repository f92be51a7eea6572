"""Seeing that training is right."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
from project import until

import jobctl
from jobctl.core.store import attempts, checkpoints, files
from jobctl.core.store.run import Identity, Run
from jobctl.login.report import performance
from jobctl.ranks.worker import health

OWN = """
    import torch
    from trl import SFTTrainer

    class Loud(SFTTrainer):
        def log(self, logs, *args):
            super().log(logs | {"own_trainer": 1.0}, *args)

    class Collator:
        def __init__(self, tokenizer):
            self.tokenizer = tokenizer

        def __call__(self, examples):
            ids = torch.tensor([self.tokenizer("collated")["input_ids"]] * len(examples))
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    def no_loss(outputs, labels, num_items_in_batch):
        return 0 * outputs.logits.sum()
"""


def history(losses):
    return [{"step": 10 * (n + 1), "loss": loss} for n, loss in enumerate(losses)]


def test_a_loss_that_does_not_fall_is_told_from_one_that_does():
    draw = random.Random(0)
    for count in (5, 12, 40):
        assert health.loss_warning(history([2 + 1 / (n + 1) + draw.gauss(0, 0.03) for n in range(count)]), 0) is None
        assert "flat" in health.loss_warning(history([3 + draw.gauss(0, 0.02) for _ in range(count)]), 0)
    assert "too high" in health.loss_warning(history([2, 2, 3, 9, 9, 9]), 0)
    assert health.loss_warning(history([3] * 6), warmup_steps=100) is None
    assert health.loss_warning([{"step": 10, "loss": 0, "reward": 0.5, "reward_std": 0.1}] * 9, 0) is None
    assert "same reward" in health.loss_warning([{"step": 10, "loss": 0, "reward": 0, "reward_std": 0}] * 9, 0)


@pytest.mark.full
def test_own_trainer_collator_and_loss_are_used_and_their_faults_show_in_status(project, train, tiny_model):
    project.write("own.py", OWN)
    settings = """
        trainer: {class: own.py:Loud, collator: own.py:Collator, loss: own.py:no_loss}
        training: {max_steps: 2, max_length: 30, dataloader_num_workers: 1}
        data: {eval: null, show_samples: 2}
    """
    project.sft(tiny_model, settings)
    with open("data/train.jsonl", "a") as data:
        data.write('{"prompt": "' + "~#" * 40 + '", "completion": "never seen"}')
    output = project.output(train())
    assert "own_trainer 1" in output
    assert output.count("| ⟦collated⟧") == 2
    assert "global batch size 8, 1 data-loader worker in all" in output
    status = project.cli("status").stdout
    assert "1 of 193 rows are left out, since their labels are all masked" in status
    assert "the loss has been zero from the start" in status


@pytest.mark.full
def test_trackers_draw_one_curve_across_a_restart(project, train, tiny_model, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": project.home,
        "CONFIG_DIR": project.home,
        "DATA_DIR": project.home,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    project.sft(
        tiny_model,
        "name: curve\nevaluation: {slurm_eval: false}\n"
        "training: {max_steps: 6, save_steps: 3, logging_steps: 1, report_to: [tensorboard, wandb]}",
    )
    details = project.finish(jobctl.resume(train().id, from_step=3)[0])

    curves = EventAccumulator(f"{details.dir}/tensorboard/curve").Reload()
    assert [each.step for each in curves.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    scores = EventAccumulator(f"{details.dir}/tensorboard/curve/eval").Reload().Scalars("eval/loss")
    assert scores[0].value == pytest.approx(details.evaluations[0].metrics["loss"])
    logs = [path.read_bytes() for path in Path(details.dir).glob(f"wandb/offline-run-*/run-{details.id}.wandb")]
    assert [b"curve" in log and b"train/global_step" in log for log in logs] == [True, True]
    logs = [path.read_bytes() for path in Path(details.dir).glob(f"wandb/offline-run-*/run-{details.id}-eval.wandb")]
    assert len(logs) == 3  # steps 3 and 6, and 6 again
    assert all(b"curve/eval" in log and b"eval/loss" in log for log in logs)
    assert any(repr(details.evaluations[0].metrics["loss"]).encode() in log for log in logs)


@pytest.mark.full
def test_mlflow_has_one_run_across_a_restart(project, train, tiny_model, tmp_path, monkeypatch):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, "mlflow-skinny"], check=True)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "rest.pth").write_text(f"{Path(pytest.__file__).parent.parent}\n{site}\n")
    project.write("tracked.yaml", f"device: cpu\npython: {tmp_path}/env/bin/python")
    settings = (
        "cluster: tracked.yaml\ndata: {eval: null}\ntraining: {max_steps: 3, logging_steps: 1, report_to: mlflow}"
    )
    project.sft(tiny_model, settings)
    details = project.finish(jobctl.resume(train().id, ["training.max_steps=6"])[0])

    (losses,) = Path(details.dir).glob("mlruns/*/*/metrics/loss")
    assert sorted(int(line.split()[2]) for line in losses.read_text().splitlines()) == [1, 2, 3, 4, 5, 6]
    assert "Changing param values" not in project.output(details)


@pytest.mark.full
def test_the_report_names_the_inputs_and_shows_generations_unless_the_data_is_private(project, train, tiny_model):
    settings = """
        training: {max_steps: 1}
        evaluation: {slurm_eval: false, metrics: [f1], max_samples: 2, generation: {max_new_tokens: 2}}
    """
    project.sft(tiny_model, settings)
    project.write("data/valid.jsonl", '{"prompt": "Is <b>this</b> text?", "completion": " Yes."}')
    details = train()
    page = project.cli("report", "-o", "-").stdout
    header = page.partition("</header>")[0]
    assert tiny_model.name in header
    assert "data/train.jsonl" in header

    stored = Path(details.dir, "launches/1/spec.json")
    for mode, is_shown in ((0o666, True), (0o600, False)):  # pytest's own folders are private
        files.write_json(stored, files.read_json(stored) | {"data_mode": mode})
        page = project.cli("report", "-o", "-").stdout
        assert "Generations at step 1" in page
        assert ("Is &lt;b&gt;this&lt;/b&gt; text?" in page) == is_shown


def test_a_flushed_checkpoint_leaves_the_page_cache(tmp_path):
    def cached_bytes():
        return int(
            subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", tmp_path / "weights"])
        )

    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("files on tmpfs live in the page cache")
    (tmp_path / "weights").write_bytes(bytes(1 << 24))
    assert cached_bytes() > 1 << 23
    checkpoints.flush(tmp_path)
    assert cached_bytes() == 0


def test_performance_has_the_peak_of_all_attempts_and_speed_over_their_time(tmp_path):
    from jobctl.ranks.worker.meter import flops_utilisation

    run = Run(tmp_path, Identity(1, "id", "name", "user", 0))
    for number, usage in enumerate(
        [(100, 1, 3, "A100", 80, 20, 60, 0.9, 0.4), (500, 3, 2, "A100", 80, 20, 40, 0.5, 0.2)], 1
    ):
        files.write_json(run.attempt_dir(number) / attempts.USAGE, attempts.Usage(*usage))
    found = performance.measure(run, [(1, 10), (2, 20), (3, 5)])
    assert (found.run_time_s, found.tokens_per_s, found.peak_host_memory_gib) == (35, 150, 3)
    assert (found.start_reserved_share, found.peak_reserved_share, found.training_reserved_gib) == (0.25, 0.75, 40)
    assert (found.gpu_utilisation, found.model_flops_utilisation) == pytest.approx((0.6, 0.25))
    assert flops_utilisation("NVIDIA A100-SXM4-80GB", 2, 10**9, 10**9, 52_000) == 0.5
    assert flops_utilisation("NVIDIA A10", 1, 10**9, 0, 31_250) == 1
    assert flops_utilisation("NVIDIA RTX A4000", 1, 1, 1, 1) is None


@pytest.mark.full
def test_status_and_watch_say_what_start_up_is_doing(project, train, tiny_model):
    waits = """
        import os, time
        from transformers import TrainerCallback

        class Waits(TrainerCallback):
            def on_train_begin(self, *_, **__):
                while not os.path.exists(os.environ["GATE"]):
                    time.sleep(0.1)
    """
    project.write("waits.py", waits)
    project.sft(tiny_model, "data: {eval: null}\ntraining: {max_steps: 1}\ntrainer: {callbacks: waits.py:Waits}")
    run = project.submit(f"env.GATE={project.home}/gate", local=True)
    until(lambda: jobctl.show(run.id).starting == "importing the libraries")
    until(lambda: jobctl.show(run.id).starting == "setting up the optimizer")
    assert "setting up the optimizer" in project.cli("status").stdout
    assert "setting up the optimizer" in project.cli("watch", "--once").stdout
    (project.home / "gate").touch()
    assert project.finish(run).starting is None
