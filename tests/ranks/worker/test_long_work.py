"""Work that takes a large model longer than the time-outs. Short time-outs and pauses stand in for its size."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from weights import largest_difference

import jobctl

full = pytest.mark.full
SLOW = """
    import time
    from transformers import TrainerCallback

    class Slow(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 1:
                model.model.norm.register_forward_hook(lambda *_: time.sleep(0.5))
"""
KILLED_WHILE_MERGING = """
    import os, peft
    from transformers import TrainerCallback

    class Kill(TrainerCallback):
        def on_train_begin(self, *_, **__):
            peft.LoraModel.merge_and_unload = lambda *_, **__: os.kill(os.getpid(), 9)
"""
SLOW_MERGE_THAT_FAILS = """
    import time, peft
    from transformers import TrainerCallback

    def merge(*_, **__):
        ends_at = time.monotonic() + 12
        while time.monotonic() < ends_at:
            pass
        raise ValueError("the merge has failed")

    class Slow(TrainerCallback):
        def on_train_begin(self, *_, **__):
            peft.LoraModel.merge_and_unload = merge
"""
KILLED_AFTER_CONVERTING = """
    import os
    from transformers import TrainerCallback

    class Kill(TrainerCallback):
        def on_train_begin(self, *_, **__):
            if os.environ["JOBCTL_ATTEMPT"] == "2":
                os.kill(os.getpid(), 9)
"""


def log_of(run, attempt):
    return Path(run.dir, "attempts", str(attempt), "rank-0.log").read_text()


@full
@pytest.mark.parametrize(
    "settings",
    [
        "training: {max_steps: 2, per_device_train_batch_size: 1, gradient_accumulation_steps: 20}",
        "task: grpo\nrewards: [exact_match]\n"
        "training: {max_steps: 2, max_completion_length: 20, num_generations: 2, per_device_train_batch_size: 4}",
    ],
    ids=["micro-batches", "generation"],
)
def test_a_step_longer_than_the_hang_timeout_is_no_hang(project, train, tiny_model, settings):
    project.write("slow.py", SLOW)
    project.sft(tiny_model, settings)
    details = train("trainer.callbacks=slow.py:Slow", "data.eval=null", "recovery.hang_timeout=5s")
    assert len(details.attempts) == 1


def test_a_child_that_computes_beats_and_one_that_waits_does_not():
    from jobctl.ranks.worker import heartbeats

    has_beaten = threading.Event()
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()\nwhile 1: pass"], stdin=-1, stdout=-1
    ) as child:
        try:
            child.stdout.readline()
            with heartbeats.while_busy(has_beaten.set, look_every_s=1):
                assert not has_beaten.wait(2.5)
                child.stdin.write(b"\n")
                child.stdin.flush()
                assert has_beaten.wait(60)
        finally:
            child.kill()


@full
def test_a_merge_that_is_killed_is_done_again_without_training(project, train, tiny_model):
    project.write("kill.py", KILLED_WHILE_MERGING)
    settings = """
        model: {lora: {r: 4}, merge_lora: true}
        training: {learning_rate: 1e-2, max_steps: 3, save_only_model: true}
        trainer: {callbacks: kill.py:Kill}
        data: {eval: null}
        resources: {gpus: 2}
    """
    project.sft(tiny_model, settings)
    details = train()
    assert len(details.attempts) == 2
    assert "merged the adapter of step 3" in log_of(details, 2)
    assert "training from" not in log_of(details, 2)
    assert largest_difference(details.model, tiny_model) > 1e-3


@full
def test_a_slow_merge_is_no_hang_and_resume_repeats_one_that_failed(project, train, tiny_model):
    project.write("slow.py", SLOW_MERGE_THAT_FAILS)
    settings = """
        model: {lora: {r: 4}, merge_lora: true}
        training: {learning_rate: 1e-2, max_steps: 3}
        trainer: {callbacks: slow.py:Slow}
        data: {eval: null}
        recovery: {save_timeout: 7s}
    """
    project.sft(tiny_model, settings)
    failed = train(state="failed")
    assert ["the merge has failed" in attempt.reason for attempt in failed.attempts] == [True]
    merged = project.finish(jobctl.resume(failed.id, ["resources.memory=200G"])[0])
    assert "training from" not in log_of(merged, 2)
    assert largest_difference(merged.model, tiny_model) > 1e-3


@full
def test_a_checkpoint_is_converted_once_for_all_retries(project, train, steady_model):
    project.write("kill.py", KILLED_AFTER_CONVERTING)
    settings = """
        deepspeed: zero2
        training: {learning_rate: 3e-3, max_steps: 4, save_steps: 2, global_batch_size: 8}
        trainer: {callbacks: kill.py:Kill}
        data: {eval: null}
    """
    project.sft(steady_model, settings)
    first = train("training.per_device_train_batch_size=4")
    uninterrupted = shutil.copytree(first.model, project.home / "uninterrupted")
    resumed = project.finish(jobctl.resume(first.id, ["resources.gpus=2"], from_step=2)[0])
    assert ["converting" in log_of(resumed, attempt) for attempt in (2, 3)] == [True, False]
    assert largest_difference(resumed.model, uninterrupted) < 1e-5
    assert not list(Path(resumed.dir).glob("checkpoints/*/*universal*"))
