import json
import shutil

import pytest


@pytest.fixture
def train(isolated, project, monkeypatch):
    """Runs exp.yaml to its end on the local backend."""
    monkeypatch.setenv("JOBCTL_CLUSTER", str(project.write("cpu.yaml", "device: cpu")))
    return lambda *overrides, state="completed": project.finish(project.submit(*overrides, local=True), state)


@pytest.fixture
def steady_model(tiny_model, tmp_path):
    """Without dropout, whose draws depend on the number of ranks."""
    folder = shutil.copytree(tiny_model, tmp_path / "steady")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.0}))
    return folder
