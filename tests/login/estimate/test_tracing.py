"""The estimate for an architecture that has no formula."""

import json
import subprocess
import sys
from unittest import mock

import pytest
from login.estimate import any_config, in_torch

import jobctl
from jobctl.login.checks.job_python import JobPython
from jobctl.login.checks.tracing import CachedTracer
from jobctl.login.estimate import NoEstimate, adapters, architectures, memory, speed, traced
from jobctl.login.estimate.training import Batch, Training
from jobctl.ranks.worker import tracer

ALL_LINEAR = {"r": 8, "target_modules": "all-linear"}
REQUEST = traced.Request({"model_type": "cohere"}, "causal", None, eager=False, half=True)


def without_formula(config):
    with mock.patch.object(architectures, "has_formula", return_value=False):
        return in_torch.ours(config)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.full) for name in ("mixtral", "bart", "bert"))]
)
def test_trace_agrees_with_the_formula(name):
    config = in_torch.usual_config(name)
    models = (without_formula(config), in_torch.ours(config))
    batch = Batch(512, 512) if name == "bart" else Batch(512 if name == "bert" else 4096)
    assert [model.is_traced for model in models] == [True, False]
    assert models[0].parameters == models[1].parameters
    for way in ({"checkpointing": False}, {"checkpointing": False, "engine": "deepspeed", "stage": 3}, {}):
        by_trace, by_formula = (Training(model, batch_size=4, **way) for model in models)
        assert memory.on_gpu(by_trace, batch).total_gib == pytest.approx(
            memory.on_gpu(by_formula, batch).total_gib, rel=0.15
        )
    assert sum(speed.operations(by_trace, batch)) == pytest.approx(sum(speed.operations(by_formula, batch)), rel=0.1)


@pytest.mark.parametrize(
    "name",
    [
        "gpt_oss",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gemma4", "qwen3_5", "qwen3_vl", "deepseek_v3")),
    ],
)
def test_traced_adapter_and_activations_are_those_of_real_tensors(name):
    config = any_config.narrow(name)
    model = in_torch.ours(config)
    assert model.parameters == in_torch.count_parameters(config)
    adapter_parameters = in_torch.count_parameters(config, ALL_LINEAR)
    assert adapters.from_lora(model, ALL_LINEAR).parameters == pytest.approx(adapter_parameters, rel=0.05)
    ours, real = in_torch.Case(config, length=128).kept_bytes()
    assert ours == pytest.approx(real, rel=0.15)


@pytest.mark.full
def test_model_is_traced_once_in_the_jobs_python_and_never_in_the_commands_own(project):
    config = any_config.usual("gpt_oss") | {"quantization_config": {"quant_method": "mxfp4"}}
    project.write("model/config.json", json.dumps(config))
    project.write("torch.py", "raise SystemExit('a file of the project was imported')")
    code = "import jobctl, sys; print(jobctl.estimate_model('model')['parameters'], 'torch' in sys.modules)"
    parameters, has_torch = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert (int(parameters), has_torch) == (in_torch.count_parameters(any_config.usual("gpt_oss")), "False")

    project.sft("./model")
    project.write("site.yaml", "resources: {gpu_type: a100-80}")
    with mock.patch.object(CachedTracer, "_run", side_effect=AssertionError("traced again")):
        assert "stored as mxfp4" in jobctl.estimate_model("model", lora=4)["warnings"][0]
        plan = jobctl.plan("exp.yaml", cluster="site.yaml", check=False)[0]
    assert plan.estimate["fits"] is False
    assert plan.experiment["evaluation"]["resources"]["gpus_per_node"] == 2  # which loads them as they are stored


def test_run_without_checks_does_not_wait_for_a_trace(project):
    project.write("model/config.json", '{"model_type": "cohere"}')
    project.sft("./model")
    assert "checks, which are off" in jobctl.plan("exp.yaml", check=False)[0].no_estimate


@pytest.fixture
def with_library(project, monkeypatch):
    """A tracer for a Python whose torch is this code, since the real one cannot be made to fail."""

    def tracer(code):
        project.write("site/torch/__init__.py", code)
        monkeypatch.setenv("PYTHONPATH", str(project.dir / "site"))
        return CachedTracer(JobPython(sys.executable, None), project.home)

    return tracer


def test_python_that_fails_gives_its_reason_and_is_asked_again(with_library):
    for library in ("libcuda", "libnccl"):
        with pytest.raises(NoEstimate, match=f"cohere has no formula.*ImportError: no {library}"):
            with_library(f"raise ImportError('no {library}')")(REQUEST)


def test_python_that_is_missing_gives_no_estimate(project):
    with pytest.raises(NoEstimate, match="does not run on this machine"):
        CachedTracer(JobPython("/nowhere/python", None), project.home)(REQUEST)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "does not have it"),
        ({"model_type": "cohere", "hidden_size": "large"}, "tracing it failed.*hidden_size"),
    ],
)
def test_config_that_transformers_cannot_build_gives_no_estimate(config, reason):
    with pytest.raises(NoEstimate, match=reason):
        in_torch.ours(config)


@pytest.mark.full
def test_trace_stops_when_a_models_code_makes_real_tensors_past_the_limit(monkeypatch):
    """xLSTM makes its states with torch.zeros, so they are real. At its usual size they would take over 20 GB."""
    monkeypatch.setattr(tracer, "_MOST_REAL_MB", 20)
    config = {"model_type": "xlstm", "hidden_size": 1024, "num_heads": 1, "num_hidden_layers": 1}
    with pytest.raises(NoEstimate, match="more than 20 MB of real tensors"):
        in_torch.ours(config)


def test_images_count_as_tokens_and_leave_the_batches_alone(estimate, project):
    project.write("rows.jsonl", '{"prompt": "What is it?", "completion": "A cat.", "images": ["a.png", "b.png"]}\n')
    said = " ".join(estimate("training.max_length=4096", model=any_config.usual("gemma3"))["assumptions"])
    assert "an image is 256 tokens" in said
    assert "rows of about 51" in said
    assert "regrouped" not in said
