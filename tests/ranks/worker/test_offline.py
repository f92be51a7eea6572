import json
import shutil
from pathlib import Path

import pytest

import jobctl

PUSHING = "training: {max_steps: 2, push_to_hub: true, hub_model_id: me/tuned}"


@pytest.fixture
def stocked(hub, tiny_model):
    hub.add("lab/tiny", {path.name: path.read_bytes() for path in tiny_model.iterdir()} | {"model.onnx": "unwanted"})
    hub.add("lab/colours", {"train.jsonl": "\n".join([json.dumps({"text": "The sky is blue."})] * 24)})
    return hub


def test_a_prefetched_run_needs_no_hub_keeps_its_commits_and_is_published_later(
    project, train, stocked, tmp_path, monkeypatch
):
    hub = stocked
    commit = stocked.commit
    project.sft("lab/tiny", f"data: {{train: lab/colours, eval: null}}\n{PUSHING}")
    project.write("cpu.yaml", "device: cpu\noffline: true")
    pins = project.json("prefetch", "exp.yaml")["prefetched"]
    assert [(pin["name"], pin["revision"]) for pin in pins] == [("lab/tiny", commit), ("lab/colours", commit)]
    assert not any(path.endswith(".onnx") for path in hub.requests)
    hub.commit = "b" * 40
    hub.requests.clear()
    assert "HF_HUB_OFFLINE" in project.plan().script
    run = train()
    assert [path for path in hub.requests if not path.endswith("README.md")] == []  # which the estimate reads
    assert (run.model_revision, run.experiment["data"]["train"]["revision"]) == (commit, commit)
    assert "jobctl publish" in run.warnings[0]
    (project.home / "runs" / run.id / "wandb/offline-run-1").mkdir(parents=True)
    project.write(
        "stand-in/wandb.py", f"import sys; open({str(tmp_path / 'synced')!r}, 'w').write(' '.join(sys.argv[1:]))"
    )
    monkeypatch.setenv("PYTHONPATH", str(project.dir / "stand-in"))
    assert project.json("publish") == {"repository": "me/tuned", "commit": hub.commit, "wandb_runs": 1}
    assert hub.repositories["me/tuned"]["model.safetensors"] == Path(run.model, "model.safetensors").read_bytes()
    assert (tmp_path / "synced").read_text() == f"sync {run.dir}/wandb/offline-run-1"
    assert jobctl.show().warnings == []


@pytest.mark.full
def test_a_job_with_internet_pushes_the_model_itself(project, train, hub, tiny_model):
    project.sft(tiny_model, PUSHING.replace("}", ", hub_token: the-right-one}") + "\ndata: {eval: null}")
    hub.tokens["me/tuned"] = "the-right-one"
    assert train().published["repository"] == "me/tuned"
    assert {"config.json", "model.safetensors"} <= hub.repositories["me/tuned"].keys()
    assert not any(name.startswith("optimizer") for name in hub.repositories["me/tuned"])


@pytest.mark.full
def test_publish_uses_the_runs_hub_token(project, train, hub, tiny_model, monkeypatch):
    monkeypatch.setenv("MY_HUB_KEY", "the-right-one")
    project.sft(tiny_model, "training: {max_steps: 1, hub_token: '${env:MY_HUB_KEY}'}\ndata: {eval: null}")
    hub.tokens["me/tuned"] = "the-right-one"
    train()
    assert project.json("publish", "--to", "me/tuned")["repository"] == "me/tuned"


@pytest.mark.full
def test_one_rank_downloads_the_model(project, train, stocked):
    project.sft("lab/tiny", "training: {max_steps: 1}\ndata: {eval: null}\nresources: {gpus: 2}")
    train()
    asked = [path for path in stocked.requests if path.endswith("/model.safetensors")]
    assert 1 <= len(asked) <= 2  # for its size, and for its bytes


@pytest.mark.full
def test_smoke_names_the_weights_that_did_not_load_and_saves_resumes_and_evaluates(project, train, tiny_model):
    from safetensors.numpy import load_file, save_file

    model = shutil.copytree(tiny_model, project.dir / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.last_norm.weight"] = weights.pop("model.norm.weight")
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    settings = "training: {learning_rate: 1e-3, warmup_ratio: 0.5, max_steps: 9000, save_steps: 1}"
    settings += "\nresources: {nodes: 4, gpus_per_node: 4}"
    project.sft(model, settings + "\ndeepspeed: {train_batch_size: 64, train_micro_batch_size_per_gpu: 2}")
    tried = project.json("smoke", "exp.yaml")
    assert tried["weights"] == {
        "missing": ["model.norm.weight"],
        "unused": ["model.last_norm.weight"],
        "mismatched": [],
    }
    assert tried["loss_after"] < tried["loss_before"]
    assert (tried["resumed_from_step"], tried["run"]["step"]) == (2, 4)
    assert tried["metrics"]["loss"] < tried["loss_before"]
