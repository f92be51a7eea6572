import json
import os
import sys

import pytest
import yaml
from project import REPOSITORY

from jobctl.core.hub import Hub
from jobctl.core.store.spec import Code
from jobctl.login.checks.job_python import JobPython
from jobctl.login.checks.tracing import CachedTracer
from jobctl.login.config.load import load
from jobctl.login.estimate import run
from jobctl.login.jobspec.build import PinnedInputs, Surroundings, build
from jobctl.login.jobspec.complete import completed


@pytest.fixture(scope="session")
def models():
    return yaml.safe_load((REPOSITORY / "benchmarks/estimates.yaml").read_text())["models"]


@pytest.fixture
def estimate(project, models):
    """The estimate's JSON for 1,000 rows of 500 tokens, once through, on 8 A100s; and then the overrides."""
    project.write("rows.jsonl", (json.dumps({"input_ids": [1] * 500}) + "\n") * 1000)
    project.write(
        "exp.yaml",
        """
        model: {name: org/model}
        data: {train: rows.jsonl}
        training: {max_length: 512, num_train_epochs: 1, per_device_train_batch_size: 4}
        resources: {gpus: 8, gpu_type: a100-80}
        """,
    )

    def estimate_json(*overrides, model="llama-2-7b", profile=None):
        cluster = None
        if profile:
            cluster = str(project.write("site.yaml", profile))
        loaded = completed(load("exp.yaml", overrides, cluster), None)
        pinned = PinnedInputs(Code(".", None, []), None, {}, [], 0o666, are_prefetched=False)
        spec = build(loaded, Surroundings("python", "runtime", ".", 0, None), pinned)
        loaded.findings.raise_if_any()
        config = models[model] if isinstance(model, str) else model
        lookups = run.Lookups(
            project.home, Hub(os.environ), CachedTracer(JobPython(sys.executable, None), project.home)
        )
        fields = run.estimate_run(loaded, spec, config, lookups).to_json()
        return json.loads(json.dumps(fields, allow_nan=False))

    return estimate_json
