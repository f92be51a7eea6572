import itertools
import json
import shlex
import shutil
from pathlib import Path

import pytest

import jobctl
from jobctl.cli import estimates
from jobctl.core.store import attempts, files
from jobctl.core.store.run import FORMAT_VERSION, Identity, Run

ZERO3 = "deepspeed=zero3"


@pytest.fixture
def finish(project):
    """Records a run that had this estimate, as its job would."""
    ids = (f"run{number:05}" for number in itertools.count())

    def record(estimate, slower=1.0, state="completed", cause=None, **usage):
        name = next(ids)
        run = Run(project.home / "runs" / name, Identity(FORMAT_VERSION, name, "exp", "me", 0))
        files.write_json(run.launch_dir(1) / "estimate.json", estimate)
        attempts.write(run, attempts.Attempt(1, 1, "train-1", 0, "1", ["node"], 8, 0, None))
        step_s = slower * (estimate["basis"]["step_s"] if estimate else 1)
        files.write_json(run.attempt_dir(1) / attempts.PROGRESS, attempts.Progress(step=100, at=0))
        files.write_json(run.attempt_dir(1) / attempts.USAGE, attempts.Usage(0, 100 * step_s, 1, **usage))
        if state != "running":
            attempts.write_outcome(run, 1, attempts.Outcome(state, 0, cause and attempts.Diagnosis(cause, "", "")))
        return run

    return record


def test_finished_runs_correct_the_speed_and_narrow_the_range(estimate, finish):
    first = estimate(ZERO3)
    finish(first, slower=2)
    finish(estimate(ZERO3), slower=2)  # whose own estimate was corrected already
    corrected = estimate(ZERO3)
    assert corrected["step_s"] == pytest.approx(2 * first["step_s"])
    assert corrected["gpu_hours"]["high"] / corrected["gpu_hours"]["low"] < 2
    assert any("from 2 finished runs" in line for line in estimates.lines(corrected))


def test_only_finished_runs_of_a_similar_size_on_the_same_gpus_count(estimate, finish):
    finish(estimate(ZERO3), slower=5, state="running")
    finish(estimate(ZERO3), slower=5, state="failed")
    finish(estimate(ZERO3, "resources.gpu_type=h100"), slower=5)
    finish(estimate(ZERO3, profile="setup: []"), slower=5)
    finish(estimate(ZERO3, model="llama-2-70b"), slower=5)
    finish(None)
    plain = estimate(ZERO3)
    assert plain["corrected_from_runs"] == 0
    finish(estimate(ZERO3, model="llama-2-13b"), slower=1.5)
    assert estimate(ZERO3)["step_s"] == pytest.approx(1.5 * plain["step_s"])


def test_finished_run_tells_what_an_unnamed_gpu_is(estimate, finish):
    unnamed = (ZERO3, "resources.gpu_type=null")
    first = estimate(*unnamed)
    finish(first, gpu_name="NVIDIA L40S", gpu_memory_gib=44.4, peak_reserved_gib=first["gpu_memory_gib"] + 2)
    result = estimate(*unnamed)
    assert (first["gpu_hours"], result["gpu"], result["fits"]) == (None, "NVIDIA L40S", True)
    assert result["gpu_hours"]
    assert result["gpu_memory_gib"] > first["gpu_memory_gib"] + 2


def test_high_peak_alone_does_not_make_a_run_not_fit(estimate, finish):
    finish(estimate(ZERO3), peak_reserved_gib=78.5)
    assert estimate(ZERO3, "training.per_device_train_batch_size=16")["fits"]


def test_what_ran_out_of_memory_is_not_said_to_fit_again(estimate, finish):
    large = (ZERO3, "training.per_device_train_batch_size=32")
    first = estimate(*large)
    finish(first, state="failed", cause="gpu_oom")
    result = estimate(*large)
    assert (first["fits"], result["fits"]) == (True, False)
    assert estimate(*large, *result["remedy"]["overrides"])["fits"]


def test_why_names_a_change_that_needs_less_than_the_last_attempt_had(estimate, project, models):
    project.write("model/config.json", json.dumps(models["llama-2-7b"]))
    project.write("waits.yaml", "setup: [sleep 60]")
    settings = ["model.name=./model", "deepspeed=zero2", "resources.gpu_type=a100-80"]
    submitted = project.submit(*settings, local=True, cluster="waits.yaml", check=False)
    jobctl.cancel(submitted.id)
    project.finish(submitted, "cancelled")
    run = Run.open(Path(submitted.dir))
    attempts.write(run, attempts.Attempt(1, 1, "train-1", 0, None, ["node"], 8, 0, None, micro_batch=1))
    attempts.write_outcome(run, 1, attempts.Outcome("failed", 0, attempts.Diagnosis("gpu_oom", "", "")))
    (run.dir / "requests/cancel-1").unlink()

    overrides = shlex.split(jobctl.why(run.id).advice.partition("submit it with: ")[2])
    assert "deepspeed=zero3" in overrides
    failed_gib = estimate(*settings, "training.per_device_train_batch_size=1")["gpu_memory_gib"]
    assert estimate(*settings, *overrides)["gpu_memory_gib"] < failed_gib


def test_only_the_newest_runs_are_read_and_the_cache_remembers_them(estimate, finish, project):
    run = finish(estimate(ZERO3), slower=2)
    assert estimate(ZERO3)["corrected_from_runs"] == 1
    for number in range(100):
        (run.dir.parent / f"z{number}").mkdir()
    assert estimate(ZERO3)["corrected_from_runs"] == 1
    (index,) = project.home.glob("cache/estimates-*")
    index.write_text('{"torn": [1]}')
    assert estimate(ZERO3)["corrected_from_runs"] == 0


@pytest.mark.full
@pytest.mark.parametrize("method", ["deepspeed=none", "deepspeed=zero2", "deepspeed=zero3", "model.lora.r=64"])
def test_real_run_has_the_estimated_steps_and_checkpoint_and_corrects_the_next(project, tiny_model, method):
    shutil.copytree(tiny_model, project.dir / "model")
    project.write("cpu.yaml", "device: cpu")
    project.sft("./model", "training: {num_train_epochs: 1}\nresources: {gpus: 2}\ncluster: ./cpu.yaml\nbackend: local")
    first = project.plan(method).estimate
    details = project.finish(project.submit(method))
    sizes = files.read_json(project.home / details.checkpoints[-1].path / "jobctl-checkpoint.json")["sizes"]
    tensors = sum(size for name, size in sizes.items() if name.endswith((".pt", ".safetensors")))
    assert first["checkpoint_gib"] * 2**30 == pytest.approx(tensors, rel=0.1)
    assert (first["steps"], first["wall_time_s"]) == (details.max_steps, None)
    second = project.plan(method).estimate
    assert second["corrected_from_runs"] == 1
    assert second["wall_time_s"]
    shown = estimates.beside(second, jobctl.show(details.id))
    assert ["steps", str(first["steps"]), str(details.max_steps)] in [line.split() for line in shown]
